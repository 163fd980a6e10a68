"""Reads and writes our section of nanobot's config file.

The guard reads the file itself: nanobot's loader drops misplaced keys, and reapplies the file's
network whitelist as a side effect.
"""

import json
from collections.abc import Iterator
from copy import replace
from pathlib import Path
from typing import Any, Literal

from nanobot.config.loader import resolve_env_refs
from pydantic import BaseModel
from pydantic_settings import BaseSettings, SettingsConfigDict

from nanobot_dreamguard.files import hash_text, read_or_none, write_atomic
from nanobot_dreamguard.settings import (
    SECTION,
    Settings,
    find_misplaced_settings,
    normalize_key,
    parse_settings,
)

_INSTANCE_ID_KEYS = ("id", "instanceId", "instance_id")
_NOT_FOR_DREAM = {
    "enabled",
    "mode",
    "notify",
    "ping_url",
    "watch",
    "daily_cost",
    "job_max_idle_turns",
    "daily_tokens",
}


class _Environment(BaseSettings):
    """`NANOBOT_CHANNELS__DREAMGUARD__...`, read as nanobot reads its own."""

    model_config = SettingsConfigDict(env_prefix="NANOBOT_", env_nested_delimiter="__")
    channels: dict[str, Any] = {}


class LoadedConfig(BaseModel):
    """The settings as one process resolved them, in an environment that may not be another's."""

    v: Literal[1] = 1
    config_changed: int = 0
    settings: Settings = Settings()
    problems: list[str] = []
    channels: list[str] = []  # that are enabled
    presets: dict[str, str] = {}  # the model of each entry of modelPresets
    config_hash: str = ""  # of the models, and of the settings that limit Dream

    def hash_with_prompt(self, workspace: Path) -> str:
        """Return a hash of everything that affects how well Dream can do."""
        prompt = read_or_none(workspace / "prompts" / "dream.md")
        return hash_text(f"{self.config_hash}{prompt!r}") if prompt else self.config_hash


def get_modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def load_config_file(path: Path) -> LoadedConfig:
    """Return the effective settings and their problems. Raise `ValueError` or `OSError`."""
    modified_at = get_modification_time(path)
    config = load_json(path)
    sections = [
        *_find_sections(config.get("channels")).values(),
        *_find_sections(_Environment().channels).values(),
    ]
    channels = _list_enabled_channels(config)
    if not sections:
        return LoadedConfig(
            config_changed=modified_at, channels=channels, problems=find_misplaced_settings(config)
        )
    merged = {
        normalize_key(key): (key, value) for section in sections for key, value in section.items()
    }
    settings, problems = parse_settings(
        {key: _resolve_references(value) for key, value in merged.values()}
    )
    if settings.notify and settings.notify.partition(":")[0] not in channels:
        problems.append(f"{SECTION}.notify is ignored: it names no channel that is enabled")
        settings = replace(settings, notify=None)
    dream_config = [get_model_sections(config), settings.model_dump(exclude=_NOT_FOR_DREAM)]
    return LoadedConfig(
        config_changed=modified_at,
        settings=settings,
        channels=channels,
        presets=_get_preset_models(config),
        problems=problems + find_misplaced_settings(config),
        config_hash=hash_text(json.dumps(dream_config, sort_keys=True)),
    )


def get_model_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Return the sections of `config` that define models and providers."""
    names = ("agents", "providers", "modelpresets")
    return {key: value for key, value in config.items() if normalize_key(key) in names}


def get_cli_options(path: Path) -> tuple[str, ...]:
    """Return the command-line options that select the config at `path`."""
    is_default = path == Path.home() / ".nanobot" / "config.json"
    return () if is_default else ("--config", str(path))


def _list_enabled_channels(config: dict[str, Any]) -> list[str]:
    enabled: dict[str, object] = {"websocket": True}  # the only one that is on by default
    for channels in (config.get("channels"), _Environment().channels):
        for name, section in channels.items() if isinstance(channels, dict) else ():
            for channel, fields in _list_channel_instances(name, section):
                if "enabled" in fields:
                    enabled[channel] = _resolve_references(fields["enabled"])
    enabled.pop("dreamguard", None)
    return [
        name for name, value in enabled.items() if str(value).lower() in ("true", "1", "yes", "on")
    ]


def _list_channel_instances(name: str, section: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """A section with `instances`, such as Feishu's, has a channel `<name>.<id>` for each."""
    if not isinstance(section, dict):
        return
    if not isinstance(section.get("instances"), list):
        yield name, section
        return
    for index, instance in enumerate(section["instances"]):
        if isinstance(instance, dict):
            explicit_id = next(filter(None, map(instance.get, _INSTANCE_ID_KEYS)), None)
            instance_id = explicit_id or (f"assistant-{index + 1}" if index else "default")
            yield name if instance_id == "default" else f"{name}.{instance_id}", section | instance


def _get_preset_models(config: dict[str, Any]) -> dict[str, str]:
    presets = config.get("modelPresets") or config.get("model_presets")
    items = presets.items() if isinstance(presets, dict) else ()
    return {name: str(preset.get("model")) for name, preset in items if isinstance(preset, dict)}


def write_setting(path: Path, name: str, value: object) -> bool:
    """Set one of our keys and nothing else. Return False if it had that value already."""
    config = load_json(path)
    channels = config.setdefault("channels", {})
    sections = _find_sections(channels) or {"dreamguard": {}}
    for section_name, section in sections.items():
        keys = [key for key in section if normalize_key(key) == name] or [name]
        channels[section_name] = {**section, **dict.fromkeys(keys, value)}
    if all(channels[section_name] == section for section_name, section in sections.items()):
        return False
    text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
    write_atomic(path, text.encode(errors="backslashreplace"))
    return True


def load_json(path: Path) -> dict[str, Any]:
    data = read_or_none(path)
    config = {} if data is None else json.loads(data)
    if not isinstance(config, dict):
        raise ValueError("the config is not a JSON object")
    return config


def _find_sections(channels: object) -> dict[str, dict[str, object]]:
    """Return our section under each of its spellings. A scalar is the value of `enabled`."""
    return {
        name: section if isinstance(section, dict) else {"enabled": section}
        for name, section in (channels.items() if isinstance(channels, dict) else ())
        if normalize_key(name) == "dreamguard" and section is not None
    }


def _resolve_references(value: object) -> object:
    if isinstance(value, dict):
        return {key: _resolve_references(item) for key, item in value.items()}
    return resolve_env_refs(value)
