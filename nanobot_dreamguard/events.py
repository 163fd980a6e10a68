"""Every event that the guard logs. A test compares docs/events.md with them.

No field may hold history, memory or argument text.
"""

from dataclasses import dataclass
from typing import ClassVar, TypedDict, dataclass_transform

from nanobot_dreamguard.causes import Cause

FORMAT_VERSION = 1


class StoredCall(TypedDict):
    tool: str
    path: str | None
    mark: str  # the label of its `CallClass`


class StoredEvent(TypedDict, total=False):
    """An event or a turn of a timeline, as it is read back: the fields that our code uses."""

    v: int
    time: str
    level: str
    event: str
    message: str
    run: str
    kind: str
    attempt: int
    attempts: int
    model: str
    cause: str
    outcome: str
    turn: int
    turns: int
    tokens: int
    seconds: float
    calls: list[StoredCall]


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True, kw_only=True)
class Event:
    """A field that is None is left out."""

    name: ClassVar[str]
    level: ClassVar[str]

    message: str
    cause: Cause | None = None

    def __init_subclass__(cls, name: str = "", level: str = "warning") -> None:
        cls.name = f"dreamguard.{name}"
        cls.level = level
        dataclass(frozen=True, kw_only=True, repr=False, eq=False)(cls)


class Armed(Event, name="armed", level="info"):
    mode: str
    version: str
    nanobot: str


class Warned(Event, name="warned"):
    tool: str | None = None
    path: str | None = None
    budget: str | None = None


class Aborted(Warned, name="aborted"):
    pass


class WriteRefused(Event, name="write_refused"):
    reason: str
    path: str | None


class CursorHeld(Event, name="cursor_held"):
    unread: int | None
    status_code: int | None
    error_kind: str | None


class CursorReset(Event, name="cursor_reset"):
    was: int | None


class RolledBack(Event, name="rolled_back"):
    files: list[str]
    shared: list[str] | None
    kept: str | None


class Retried(Event, name="retried", level="info"):
    records: int
    inline: bool


class Pruned(Event, name="pruned"):
    files: list[str]
    notes: int
    rules: int


class Looped(Event, name="looped"):
    stopped: bool
    requests: int


class Deferred(Event, name="deferred", level="info"):
    until: str | None = None


class Finished(Event, name="finished", level="info"):
    outcome: str
    mode: str | None = None
    attempts: int | None = None
    turns: int | None = None
    requests: int | None = None
    waiting: int | None = None
    notes_added: int | None = None
    notes_removed: int | None = None


class Evaluated(Event, name="evaluated", level="info"):
    outcome: str
    requests: int
    cost: float | None


class Dismissed(Event, name="dismissed", level="info"):
    records: int


class Notice(Event, name="notice"):
    pass


class Resumed(Event, name="resumed", level="info"):
    pass


class Skipped(Event, name="skipped"):
    records: int
    kept: str


class Requeued(Event, name="requeued", level="info"):
    facts: int
    records: int


class Undone(Event, name="undone", level="info"):
    files: list[str]


class Redone(Undone, name="redone", level="info"):
    pass


class Purged(Event, name="purged", level="info"):
    pass


class Error(Event, name="error", level="error"):
    path: str | None = None
    kept: str | None = None
