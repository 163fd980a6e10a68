"""Finds a nanobot instance from outside, as nanobot's own command line does. Changes nothing."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from nanobot.config.errors import ConfigLoadError
from nanobot.config.loader import load_config, resolve_env_refs
from nanobot.process_runtime import process_is_running
lazy from croniter import croniter

from nanobot_dreamguard.files import load_model
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.config import (
    LoadedConfig,
    get_modification_time,
    load_config_file,
)
from nanobot_dreamguard.storage.paths import StatePaths

_MIN_GRACE_SECONDS = 10


class InstanceError(Exception):
    """Its message is for the user."""


@dataclass(frozen=True)
class Instance:
    config_path: Path
    data_dir: Path
    workspace: Path
    configured_workspace: Path
    workspace_id: str
    dream: Any  # nanobot's settings for it
    time_zone: ZoneInfo
    max_tool_iterations: int
    presets: frozenset[str]
    options: tuple[str, ...]  # that chose it on the command line

    @property
    def paths(self) -> StatePaths:
        return StatePaths(self.workspace, self.data_dir, self.workspace_id)

    def load_config(self, pid: int | None = None) -> LoadedConfig:
        """Return the settings that gateway `pid` published if current, or else load the file."""
        published = load_model(self.paths.get_process_settings(pid or 0), LoadedConfig)
        if published and published.config_changed == get_modification_time(self.config_path):
            return published
        return load_config_file(self.config_path)

    def find_overdue_time(self, pid: int, now: float) -> float | None:
        """Return when a scheduled Dream was due, if it is a whole interval late."""
        marker_paths = (
            self.paths.last_tick,
            self.paths.processes / f"{pid}.lock",
        )  # or the gateway's start
        last = max((path.stat().st_mtime for path in marker_paths if path.exists()), default=now)
        if self.dream.cron:
            times: Any = croniter(self.dream.cron, datetime.fromtimestamp(last, self.time_zone))
            due = times.get_next(float)
            following = times.get_next(float)
        else:
            due = last + self.dream.interval_h * 3600
            following = due + self.dream.interval_h * 3600
        return (
            due if self.dream.enabled and now > max(following, due + _MIN_GRACE_SECONDS) else None
        )

    def find_gateway_pid(self) -> int | None:
        """Return the pid of this workspace's running gateway, from nanobot's `run/` directory."""
        for path in (self.data_dir / "run").glob("gateway*.json"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                record = json.loads(path.read_bytes())
                config = Path(record["config_path"] or self.data_dir / "config.json").resolve()
                if record["workspace"]:
                    is_match = Path(record["workspace"]).resolve() == self.workspace
                else:
                    is_match = config == self.config_path.resolve()
                    is_match &= self.workspace == self.configured_workspace
                if is_match and process_is_running(record["pid"]):
                    return int(record["pid"])
        return None


def locate_instance(
    config: Path | None = None, workspace: Path | None = None, home: Path | None = None
) -> Instance:
    paths_by_flag = {"--config": config, "--workspace": workspace, "--home": home}
    options = [
        (flag, str(path.expanduser().resolve())) for flag, path in paths_by_flag.items() if path
    ]
    if home:
        home = home.expanduser().resolve()
        config, workspace = _select_home(home, config, workspace)
    default = (home or Path.home() / ".nanobot") / "config.json"
    path = config.expanduser().resolve() if config else default
    if not path.is_file():
        raise InstanceError(
            f"No nanobot config at {path}. Run `nanobot onboard`, or pass --config."
        )
    try:
        loaded = load_config(path)
    except ConfigLoadError as error:
        misplaced = any(issue.path == ("dreamguard",) for issue in error.issues)
        hint = "\nThe guard's section belongs at channels.dreamguard." if misplaced else ""
        raise InstanceError(f"{error}{hint}") from error

    defaults = loaded.agents.defaults
    configured_name = resolve_env_refs(defaults.workspace)
    if not configured_name and not workspace:
        raise InstanceError("agents.defaults.workspace is empty or names an unset ${VAR}.")
    configured = Path(configured_name).expanduser().resolve()
    selected = workspace.expanduser().resolve() if workspace else configured
    if workspace and not selected.is_dir():
        raise InstanceError(f"No workspace at {selected}.")
    return Instance(
        config_path=path,
        data_dir=home or path.parent,
        workspace=selected,
        configured_workspace=configured,
        workspace_id=_read_workspace_id(selected),
        dream=defaults.dream,
        time_zone=ZoneInfo(defaults.timezone),
        max_tool_iterations=defaults.max_tool_iterations,
        presets=frozenset({"default", *loaded.model_presets}),
        options=tuple(word for option in options for word in option),
    )


def _select_home(
    home: Path, config: Path | None, workspace: Path | None
) -> tuple[Path | None, Path | None]:
    """A home stores the --config and --workspace that its gateway last ran with."""
    try:
        import_module("nanobot.config.home").set_home_path(home)
        selectors = import_module("nanobot.config.selectors")
        selection = selectors.resolve_home_selectors(home, config, workspace)
    except ImportError:
        raise InstanceError(f"nanobot {dialect.VERSION} has no --home; use --config.") from None
    except ValueError as error:
        raise InstanceError(str(error)) from error
    return selection[0] and Path(selection[0]), selection[1] and Path(selection[1])


def _read_workspace_id(workspace: Path) -> str:
    with suppress(OSError, ValueError):
        text = (workspace / ".nanobot" / "workspace-id").read_text(encoding="utf-8").strip()
        if re.fullmatch(r"\w+", text):
            return text
    return "unused"  # nanobot has never run here, so neither has the guard
