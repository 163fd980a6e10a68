"""The keys under `channels.dreamguard`. A bad one is reported and its default applies."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError
from pydantic.alias_generators import to_camel

SECTION = "channels.dreamguard"
DEFAULT_MAX_IDLE_TURNS = 5
DEFAULT_JOB_MAX_IDLE_TURNS = 20

type RunKind = Literal["heartbeat", "cron", "subagent", "chat"]


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


def _strip_dollar_sign(value: object) -> object:
    return value.strip().removeprefix("$") if isinstance(value, str) else value


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _parse_chat_address(value: object) -> object:
    if isinstance(value, dict):
        fields = {normalize_key(key): item for key, item in value.items()}
        value = f"{fields.get('channel', '')}:{fields.get('chatid', '')}"
    channel, _, chat = (part.strip() for part in str(value).partition(":"))
    if not (channel and chat):
        raise ValueError('input should be "channel:chatId", such as "telegram:12345"')
    return f"{channel.lower()}:{chat}"


def _parse_list(value: object) -> object:
    """An environment variable gives a list as text."""
    return re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value or []


def _parse_url(value: object) -> object:
    text = str(value).strip()
    if not re.fullmatch(
        r"https?://[^\s/]+\S*|\*+", text, re.I
    ):  # asterisks: the masked form in `processes/`
        raise ValueError("input should be an http:// or https:// URL")
    return text


PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_bool)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_reject_bool)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel, serialize_by_alias=True)

    enabled: bool = False
    mode: Annotated[Literal["enforce", "observe"], BeforeValidator(_normalize_case)] = "enforce"
    max_idle_turns: Annotated[int, Field(ge=3, alias="patience")] = DEFAULT_MAX_IDLE_TURNS
    job_max_idle_turns: Annotated[int, Field(ge=3)] | None = DEFAULT_JOB_MAX_IDLE_TURNS
    stall_minutes: PositiveNumber = 15
    max_iterations: Count | None = None
    max_tokens: Count | None = None
    daily_tokens: Count | None = None
    daily_cost: Annotated[PositiveNumber, BeforeValidator(_strip_dollar_sign)] | None = None
    max_minutes: PositiveNumber | None = None
    max_failed_attempts: Count = 2
    max_run_minutes: PositiveNumber = 90
    rescue_preset: str | None = None
    notify: Annotated[str, BeforeValidator(_parse_chat_address)] | None = None
    ping_url: Annotated[SecretStr, BeforeValidator(_parse_url)] | None = None
    watch: Annotated[
        list[Annotated[RunKind, BeforeValidator(_normalize_case)]], BeforeValidator(_parse_list)
    ] = []

    @property
    def is_enforcing(self) -> bool:
        return self.enabled and self.mode == "enforce"


def normalize_key(key: str) -> str:
    """Return the same key for camelCase, snake_case and environment variable spellings."""
    return key.replace("_", "").replace("-", "").strip().lower()


_REMOVED_KEYS = ("filing", "recall")
_KEYS = frozendict({normalize_key(key): key for key in Settings().model_dump()})


def parse_settings(section: Mapping[str, object]) -> tuple[Settings, list[str]]:
    """Return the settings in `section`, and a message for each invalid key or value.

    Problems never quote a value: it may have come from a secret `${VAR}`.
    """
    values: dict[str, object] = {"enabled": True}
    problems = []
    for written_key, value in section.items():
        key = _KEYS.get(normalize_key(written_key))
        if normalize_key(written_key) in _REMOVED_KEYS:
            problems.append(f"{SECTION}.{written_key} is no longer a setting; remove it")
            continue
        if key is None:
            nearest = _KEYS[get_close_matches(normalize_key(written_key), _KEYS, n=1, cutoff=0)[0]]
            problems.append(f"{SECTION}.{written_key} is not a setting; the nearest is {nearest}")
            continue
        try:
            Settings.model_validate({key: value})
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            problems.append(f"{SECTION}.{key} is ignored: {reason[0].lower()}{reason[1:]}")
        else:
            values[key] = value
    return Settings.model_validate(values), problems


def is_notify_problem(problem: str) -> bool:
    """An invalid `notify` is a failure, because no notice can report it."""
    return problem.startswith(f"{SECTION}.notify ")


def find_misplaced_settings(config: Mapping[str, object]) -> list[str]:
    """Return a message for each guard setting in a section where nanobot ignores it."""
    problems = []
    for section_path in ("", "tools", "agents", "agents.defaults", "agents.defaults.dream"):
        node: object = config
        for name in filter(None, section_path.split(".")):
            node = node.get(name) if isinstance(node, Mapping) else None
        correct_paths = {"dreamguard": SECTION}
        if section_path.endswith("dream"):
            correct_paths |= {
                key: f"{SECTION}.{name}" for key, name in _KEYS.items() if key != "enabled"
            }
            correct_paths |= {"guard": SECTION, "maxtooliterations": correct_paths["maxiterations"]}
        for written_key in node if isinstance(node, Mapping) else ():
            if correct_path := correct_paths.get(normalize_key(written_key)):
                location = f"{section_path}.{written_key}".lstrip(".")
                problems.append(f"{location} has no effect there; it belongs at {correct_path}")
    return problems
