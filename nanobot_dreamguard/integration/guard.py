"""The guard of one workspace in this process."""

import os
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from filelock import BaseFileLock, Timeout

from nanobot_dreamguard import __version__
from nanobot_dreamguard.event_log import format_exception
from nanobot_dreamguard.events import Armed, Error
from nanobot_dreamguard.files import read_or_none, save_model
from nanobot_dreamguard.history.records import CURSOR
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.config import LoadedConfig, load_config_file
from nanobot_dreamguard.integration.internal_errors import write_log_line
from nanobot_dreamguard.integration.notifier import Notifier
from nanobot_dreamguard.integration.ping import Pinger
from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
lazy from nanobot_dreamguard.dream.run import DreamRun
lazy from nanobot_dreamguard.integration.job import Job
lazy from nanobot_dreamguard.storage.daily_budget import DailyBudget
lazy from nanobot_dreamguard.storage.job_history import JobRecord
lazy from nanobot_dreamguard.storage.transaction import recover_transaction
lazy from nanobot_dreamguard.storage.usage_ledger import UsageLedger

#: By resolved workspace. One process may build several agent loops.
GUARDS: dict[Path, Guard] = {}


class Supervisor(Protocol):
    """What the guard needs from the layers above it. `plugin.py` provides one."""

    def migrate_data(self) -> bool:
        """Return False if Dream must not run yet."""

    def is_healthy(self) -> bool: ...

    async def report_dream_run(self, run: DreamRun) -> None: ...

    async def report_job(self, job: Job, record: JobRecord) -> None: ...

    async def report_budget(self) -> None: ...

    async def answer_command(self, context: Any, words: list[str]) -> Any: ...


class Guard:
    def __init__(
        self, paths: StatePaths, config_path: Path, build_supervisor: Callable[[Guard], Supervisor]
    ) -> None:
        self.paths = paths
        self.workspace = paths.workspace
        self.config_path = config_path
        self.store = StateStore(paths, write_log_line)
        self.log = self.store.log
        self.notifier = Notifier()
        self.pinger = Pinger(self.log)
        self.time_zone: tzinfo = UTC
        self.runs: list[DreamRun] = []
        self.jobs_by_subagent: dict[str, Job] = {}  # by the task id of a running subagent
        self.loaded_config = LoadedConfig()
        self.supervisor = build_supervisor(self)
        self._config_content: bytes | None = None
        self._process_lock: BaseFileLock | None = None

    @property
    def settings(self) -> Settings:
        return self.loaded_config.settings

    @cached_property
    def ledger(self) -> UsageLedger:
        return UsageLedger(self.paths.spend)

    @property
    def budget(self) -> DailyBudget:
        return DailyBudget(self.ledger, self.settings)

    def refresh_settings(self) -> Settings:
        """Load the config again if it has changed, and log what is new."""
        try:
            content = read_or_none(self.config_path) or b""
            if content == self._config_content:
                return self.settings
            self._config_content = content
            config = load_config_file(self.config_path)
            save_model(self.paths.get_process_settings(os.getpid()), config)
        except (ValueError, OSError) as error:
            problem = (
                f"cannot read the config ({format_exception(error)}); the last good settings apply"
            )
            config = replace(self.loaded_config, problems=[problem])
        settings = config.settings
        for problem in config.problems:
            if problem not in self.loaded_config.problems:
                self.log(Error(message=problem))
        if settings.enabled and settings != self.settings:
            message = "guarding Dream" if settings.is_enforcing else "watching Dream, warnings only"
            self.log(
                Armed(
                    message=message,
                    mode=settings.mode,
                    version=__version__,
                    nanobot=dialect.VERSION,
                )
            )
        self.loaded_config = config
        return settings

    def start(self) -> None:
        self.recover_workspace()
        try:
            self._process_lock = self.paths.register_process()
        except OSError as error:
            self.log(Error(message=f"cannot use {self.paths.path} ({format_exception(error)})"))
        if self.refresh_settings().is_enforcing:
            self.supervisor.migrate_data()

    def stop(self) -> None:
        if self._process_lock:
            self._process_lock.release()

    def recover_workspace(self) -> None:
        """Runs whatever the settings, since nanobot commits changed memory even on an idle tick."""
        try:
            if self.paths.undo_log.exists() or self.paths.run_marker.exists():
                with self.store.acquire_lock():
                    recover_transaction(self.store)
            self._restore_cursor()
        except Timeout:
            pass  # the undo log belongs to a Dream that is running
        except Exception as error:
            self.log(Error(message=f"cannot recover the last run ({format_exception(error)})"))

    def _restore_cursor(self) -> None:
        if self.paths.state.exists() and read_or_none(self.workspace / CURSOR) == b"":
            with suppress(Timeout):
                self.store.restore_empty_cursor(restored=dialect.was_just_restored(self.workspace))


def find_guard(workspace: Path | None) -> Guard | None:
    return GUARDS.get(Path(workspace).expanduser().resolve()) if workspace else None
