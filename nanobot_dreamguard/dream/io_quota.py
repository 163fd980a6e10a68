"""Bounds an attempt's work by its input: six facts cannot justify two hundred writes."""

import re
from collections import Counter
from collections.abc import Sequence

from nanobot_dreamguard.detection.tool_calls import CallClass, FileChange, ToolCall, ToolOperation
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.history.records import HISTORY, Record
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import RESIDENT_FILES, Note, is_memory_path

_STATEMENT_END = re.compile(r"[.!?;]\s|[\n。\uff1b]")
_OWN_REWRITE_COST = 0.4  # where a turn that adds a line costs 1
_REREAD_COST = 0.5  # of a file that the attempt wrote, after the first check of each write
_MIN_READ_TURNS = 60  # enough to page through a long document
_PAGE_CHARS = 300  # the resident files may be split into pages of this size, at one turn each


def split_statements(records: Sequence[Record]) -> list[str]:
    """Return roughly one string for each fact, whether the records are lists or prose."""
    parts = _STATEMENT_END.split("\n".join([record.text for record in records]))
    return [part for part in map(str.strip, parts) if len(part) > 2]


class IoQuota:
    """How many more turns of an attempt may add text, or read outside memory."""

    def __init__(self, statement_count: int, changes: NetChanges) -> None:
        self.max_hints = 3 + statement_count // 4
        workspace = changes.memory.workspace
        resident_chars = sum(len(read_or_none(workspace / name) or b"") for name in RESIDENT_FILES)
        self._write_turns = 10.0 + 2 * statement_count + max(resident_chars // _PAGE_CHARS - 5, 0)
        self._read_turns = max(_MIN_READ_TURNS, 3 * statement_count)
        self._changes = changes
        self._turn_cost = 0.0
        self._has_read_outside = False
        self._unverified_paths: set[str] = set()  # written, and not read since
        self._added_keys: list[set[str]] = []  # of each write that may prove to be a move
        self._refunded_keys: set[str] = set()

    def charge_write(self, changes: Sequence[FileChange]) -> None:
        """Call it before the changes are added to `NetChanges`."""
        self._unverified_paths.update(change.path for change in changes)
        diffs = [self._changes.memory.diff_notes(change) for change in changes]
        removed = [note for notes, _ in diffs for note in notes.elements()]
        added_keys = {note.key for _, notes in diffs for note in notes}
        original_count = sum(not self._changes.is_own_note(note) for note in removed)
        if original_count:
            # Removing an original note is free, and earns one turn to add it elsewhere.
            self._write_turns += original_count
        elif any(c.after.count("\n") > c.before.count("\n") or not c.before for c in changes):
            self._turn_cost = 1
            self._added_keys.append(added_keys)
        elif added_keys:
            self._turn_cost = max(self._turn_cost, _OWN_REWRITE_COST)

    def apply_quota(self, call: ToolCall) -> ToolCall:
        """Return `call`, classified as `EXCESS` if the quota does not cover it."""
        if call.error:
            return call
        if call.operation is ToolOperation.READ:
            is_allowed = self._charge_read(call.label.path or "")
        else:
            if self._write_turns < self._turn_cost:
                self._refund_moves()
            is_allowed = self._write_turns >= self._turn_cost
        return call if is_allowed else call._replace(call_class=CallClass.EXCESS)

    def end_turn(self, idle_weight: float) -> None:
        """An idle turn between writes is charged too."""
        self._write_turns = max(self._write_turns - (idle_weight or self._turn_cost), 0)
        if self._has_read_outside and not idle_weight:
            self._read_turns -= 1
        self._turn_cost = 0
        self._has_read_outside = False

    def _charge_read(self, path: str) -> bool:
        if path in self._changes.files and path not in self._unverified_paths:
            self._turn_cost = max(self._turn_cost, _REREAD_COST)
        self._unverified_paths.discard(path)
        if is_memory_path(path) or path == HISTORY.as_posix():
            return True
        self._has_read_outside = True
        return self._read_turns > 0

    def _refund_moves(self) -> None:
        """The first copy of an original note is free, and so is one index line for it."""
        if not self._added_keys:
            return
        originals: Counter[Note] = self._changes.memory.read_notes() - self._changes.added_notes
        keys = {note.key for note in originals + self._changes.removed_notes} - self._refunded_keys
        for added_keys in self._added_keys:
            if copied_keys := added_keys & keys:
                self._write_turns += 2
                self._refunded_keys |= copied_keys
                keys -= copied_keys
        self._added_keys.clear()
