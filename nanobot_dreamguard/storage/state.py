"""What the guard remembers about a workspace between runs, and its migrations."""

from copy import replace
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, model_validator

from nanobot_dreamguard.causes import Cause, ProviderFailure
from nanobot_dreamguard.history.batching import BatchLimits, Position

#: The stored keys that differ from our field names.
_STORED_KEYS = frozendict(
    batch_limits="pace",
    failed_run_count="failed",
    untrusted_run_count="barren",
    last_offered_cursor="asked",
    config_hash="setup",
    primary="own",
    has_backlog="behind",
    was_recalling="recalling",
    alert_active="told",
    disabled_at_cursor="off_at",
    excluded_ranges="gaps",
    filed_line_hashes="resident",
)
_CONFIG = ConfigDict(
    alias_generator=lambda name: _STORED_KEYS.get(name, name),
    validate_by_name=True,
    serialize_by_alias=True,
)


class ModelRole(StrEnum):
    PRIMARY = "own"
    RESCUE = "rescue"


class ModelState(BaseModel, frozen=True):
    model_config = _CONFIG

    name: str = ""
    batch_limits: BatchLimits = BatchLimits()
    saved_at: float | None = None  # when it last changed a note; this earns no trust

    # Only `CircuitBreaker` writes these.
    failed_run_count: NonNegativeInt = 0
    untrusted_run_count: NonNegativeInt = 0
    cause: Cause | None = None  # of its last attempt
    last_offered_cursor: int | None = None  # the newest pending record at its last run
    tried_at: float = 0


class Pruning(BaseModel, frozen=True):
    """A run that removed many notes or changed a rule."""

    run: str
    time: float
    notes: int
    rules: int
    message: str


class State(BaseModel, frozen=True):
    model_config = _CONFIG

    v: Literal[4] = 4
    config_hash: str = ""  # of the models, limits and Dream prompt at the last run
    position: Position = Position()
    primary: ModelState = ModelState()
    rescue: ModelState = ModelState()
    has_backlog: bool = False  # the last run left records pending
    failures: NonNegativeInt = 0  # consecutive failed runs with a cause of the same category
    cause: Cause | None = None  # why the last run left records pending
    provider_failure: ProviderFailure | None = None  # of the last run
    last_working_model: str | None = None  # the one before a change, until the new one commits
    alert_active: bool = False  # a notice of failure was sent, and none of recovery yet
    prunings: tuple[Pruning, ...] = ()  # the latest, oldest first
    damaged_at: float | None = None  # when an undo log was found damaged
    disabled_at_cursor: int | None = None  # the last record when Dream was turned off
    excluded_ranges: tuple[tuple[int, int], ...] = ()  # (after, up to): written while it was off
    was_recalling: bool = False  # set by 0.3.0, until the upgrade notice is sent
    filed_line_hashes: tuple[str, ...] = ()  # of the lines that 0.2 put in MEMORY.md

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, data: Any) -> Any:
        for version, migrate in enumerate((_migrate_from_1, _migrate_from_2, _migrate_from_3), 1):
            if isinstance(data, dict) and data.get("v") == version:
                data = {**migrate(data), "v": version + 1}
        return data

    @property
    def available_roles(self) -> list[ModelRole]:
        return list(ModelRole) if self.rescue.name else [ModelRole.PRIMARY]

    def get_model(self, role: ModelRole) -> ModelState:
        return self.primary if role is ModelRole.PRIMARY else self.rescue

    def with_model(self, role: ModelRole, model: ModelState) -> State:
        return (
            replace(self, primary=model)
            if role is ModelRole.PRIMARY
            else replace(self, rescue=model)
        )

    def is_excluded(self, cursor: int) -> bool:
        return any(after < cursor <= last for after, last in self.excluded_ranges)


def _migrate_from_1(data: dict[str, Any]) -> dict[str, Any]:
    failures = data.get("failures")
    alert_active = isinstance(failures, int) and failures >= 3
    primary = {"pace": data.get("pace", {})}
    return {**data, "own": primary, "behind": bool(failures), "told": alert_active}


def _migrate_from_2(data: dict[str, Any]) -> dict[str, Any]:
    """Its `setup` hashed other values, and `barren` was ignored once a model had saved."""
    models = {role.value: data[role] for role in ModelRole if isinstance(data.get(role), dict)}
    reset = {
        role: {**model, "barren": 0} for role, model in models.items() if model.get("saved_at")
    }
    return {**data, **reset, "setup": ""}


def _migrate_from_3(data: dict[str, Any]) -> dict[str, Any]:
    """Its `passed` and `standing` are ignored: trust comes from the evaluations file."""
    return data
