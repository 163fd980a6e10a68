"""The detector's input and output: tool calls, and what each amounted to."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from nanobot_dreamguard.causes import Cause


class CallClass(Enum):
    """Each has a label for timelines, a weight in idle turns, and the cause if it persists."""

    NEW = "new content", 0.0
    NEW_CALL = "new call", 0.0
    EDIT = "edit", 0.0
    REFRESH = "reread after compaction", 0.0
    WAIT = "waiting", 0.0
    # Healthy runs also make these calls, so each adds less than 1.0 to the idle turn count.
    MISSING = "no such file", 1 / 3, Cause.ERROR_STREAK
    ECHO = "same result as another call", 1 / 3
    RECHECK = "recheck", 0.5
    PREVIEW = "dry run", 0.5, Cause.NO_OP_EDITS
    NEW_ERROR = "error", 0.5, Cause.ERROR_STREAK
    REWRITE = "rewrite of its own text", 0.5, Cause.CHURN
    CHURN = "yet another rewrite", 1.0, Cause.CHURN
    SEEN = "nothing new", 1.0
    ERROR = "same error", 1.0, Cause.ERROR_STREAK
    NO_OP = "no change", 1.0, Cause.NO_OP_EDITS
    DUPLICATE = "duplicate lines", 1.0, Cause.REPEATED_CALL
    REVERT = "back to an earlier state", 1.0, Cause.CYCLE
    EXCESS = "more than the history calls for", 1.0, Cause.OVERREACH
    # This repeats a whole run, and the turns that wait for it.
    RESPAWN = "same subagent", 5.0, Cause.REPEATED_CALL

    def __init__(self, label: str, weight: float, cause: Cause | None = None) -> None:
        self.label = label
        self.weight = weight
        self.cause = cause

    @property
    def is_checkpoint(self) -> bool:
        return self is CallClass.NEW or self is CallClass.NEW_CALL or self is CallClass.EDIT


class ToolOperation(Enum):
    READ = auto()
    WRITE = auto()
    DRY_RUN = auto()
    WAIT = auto()  # the tool polls by design
    SPAWN = auto()  # it starts a subagent
    INVENTED = auto()  # there is no such tool
    OTHER = auto()


class Edit(NamedTuple):
    """One part of a write."""

    path: str  # as the model wrote it
    old: str | None  # None stands for the whole file, and "" for its end
    new: str
    replaces_all: bool = False

    def matches_text(self, text: str) -> bool:
        return _normalize_newlines(self.old or "") in _normalize_newlines(text)

    def apply_to(self, text: str) -> tuple[str, str]:
        """Return `text` before and after. If it lacks `old`, assume that `old` is at its end."""
        if self.old is None:
            return text, self.new
        newline = "\r\n" if "\r" in text and "\r\n" in text else "\n"
        text, old, new = map(_normalize_newlines, (text, self.old, self.new))
        text = text if old in text else _append_text(text, old)
        after = (
            text.replace(old, new, -1 if self.replaces_all else 1)
            if old
            else _append_text(text, new)
        )
        return text.replace("\n", newline), after.replace("\n", newline)


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n") if "\r" in text else text


def _append_text(text: str, more: str) -> str:
    gap = "\n" if text and not text.endswith("\n") and not more.startswith("\n") else ""
    return (text + gap + more).removesuffix("\n") + "\n"


class FileChange(NamedTuple):
    """One file's text before and after a write."""

    path: str
    before: str
    after: str
    is_overwrite: bool = False  # the write gave all of the text, so it named no line to remove

    @property
    def size(self) -> int:
        return len(self.before) + len(self.after)


class CallLabel(NamedTuple):
    """What an event may say about a call. A name that the model invented is argument text."""

    tool: str = "unknown"
    path: str | None = None


class ToolCall(NamedTuple):
    tool: str
    args: object
    result: str
    error: bool = False
    label: CallLabel = CallLabel()
    call_class: CallClass | None = None  # set by a caller that knows the call is no progress
    is_refused: bool = False  # by the guard
    operation: ToolOperation = ToolOperation.OTHER
    seconds: float = 0  # that the tool took, or the command that it finished waiting for
    path: str | None = None  # the canonical spelling of the file that it names
    is_missing: bool = False  # that file does not exist
    lines: range = range(0)  # that a read covers; empty if the file is not text
    is_elided: bool = False  # the tool left those lines out, since the model has had them
    edits: Sequence[Edit] = ()  # the requested parts of a write
    changes: Sequence[FileChange] = ()  # the actual effect of a write

    @property
    def size(self) -> int:
        """The number of characters that classifying this call reads."""
        return len(self.result) + sum(change.size for change in self.changes)


class ClassifiedCall(NamedTuple):
    """Two are equal when they are the same call with the same effect."""

    tool: str
    path: str | None
    call_class: CallClass
    key: Hashable
    label: CallLabel
    operation: ToolOperation = ToolOperation.OTHER


class Decision(NamedTuple):
    """A hint is due or, if `should_abort`, the run must end."""

    should_abort: bool
    cause: Cause
    call: ClassifiedCall  # that shows the loop
