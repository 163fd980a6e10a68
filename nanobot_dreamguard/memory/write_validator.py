"""Refuses a write only if it is an unmistakable accident. No rule asks what the words mean."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nanobot_dreamguard.detection.tool_calls import Edit, FileChange
from nanobot_dreamguard.memory.malformed_text import (
    ViolationReason,
    find_pasted_output,
    has_elision_marker,
    is_repeated_phrase,
)
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import RESIDENT_FILES, Note, is_skill_path
from nanobot_dreamguard.text import split_nonblank_lines

_MIN_WIPED_NOTES = 8
_MAX_WIPED_SHARE = 0.2  # of the text, that is left
_MIN_DOUBLED_NOTES = 4

# The flood limit, in characters. Each line counts as `_LINE_CHARS` at least, and a line that loads
# on every turn counts three times.
_LINE_CHARS = 80
_BASE_FLOOD_CHARS = 16_000  # a skill of the 2,000 words that Dream's prompt allows
_FLOOD_CHARS_PER_BATCH_CHAR = 6


class Violation(NamedTuple):
    reason: ViolationReason
    path: str


class WriteValidator:
    """For one attempt, whose batch has these `statements`."""

    def __init__(self, changes: NetChanges, statements: Iterable[str]) -> None:
        self._changes = changes
        self._memory = changes.memory
        batch_chars = sum(max(len(statement), _LINE_CHARS) for statement in statements)
        self._max_added_chars = _BASE_FLOOD_CHARS + _FLOOD_CHARS_PER_BATCH_CHAR * batch_chars
        self._validated_chars = 0  # an upper bound on what the attempt has added

    def find_accident(self, changes: Sequence[FileChange]) -> Violation | None:
        diffs = [self._memory.diff_notes(change) for change in changes]
        for change, (removed, added) in zip(changes, diffs, strict=True):
            if change.path.lower().endswith(".md"):
                if reason := self._find_malformation(change, removed, added):
                    return Violation(reason, change.path)
        removed = sum((removed for removed, _ in diffs), Counter[Note]())
        added = sum((added for _, added in diffs), Counter[Note]())
        if self._is_flood(removed, added):
            return Violation(ViolationReason.FLOOD, next(iter(added)).path)
        return None

    def find_wipe(
        self, changes: Sequence[FileChange], list_reply_edits: Callable[[], Sequence[Edit]]
    ) -> Violation | None:
        """Find a resident file that would keep under a fifth of its text.

        Text that the attempt or the same reply adds to other files counts as kept.
        """
        for change in changes:
            if change.path not in RESIDENT_FILES or not self._memory.diff_notes(change)[0]:
                continue
            original = self._memory.count_notes(change.path, change.before)
            is_edited = change.path in self._changes.files
            initial_count = (
                self._changes.count_original_notes(change.path) if is_edited else math.inf
            )
            if (
                min(original.total(), initial_count) < _MIN_WIPED_NOTES
            ):  # not the attempt's own draft
                continue
            added = self._changes.added_notes
            kept = [note for note in added.elements() if note.path != change.path]
            kept += self._memory.count_notes(change.path, change.after).elements()
            for edit in list_reply_edits():
                if self._memory.resolve_path(edit.path) != change.path:
                    kept += self._memory.count_notes(edit.path, edit.new).elements()
            if _count_bytes(kept) < _MAX_WIPED_SHARE * _count_bytes(original.elements()):
                return Violation(ViolationReason.WIPE, change.path)
        return None

    def _find_malformation(
        self, change: FileChange, removed: Counter[Note], added: Counter[Note]
    ) -> ViolationReason | None:
        if reason := find_pasted_output(change):
            return reason
        if removed and has_elision_marker(change):
            return ViolationReason.ELISION
        if any(is_repeated_phrase(note.key) for note in added):
            return ViolationReason.REPEATED_PHRASE
        if added.total() >= _MIN_DOUBLED_NOTES:
            if is_doubled(self._memory.count_notes(change.path, change.before), added):
                return ViolationReason.DOUBLED_FILE
        return ViolationReason.BROKEN_SKILL if self._breaks_skill(change) else None

    def _breaks_skill(self, change: FileChange) -> bool:
        """Dream has no delete tool, so it retires a skill by overwriting it."""
        is_loadable = self._memory.is_loadable_skill
        if not is_skill_path(change.path) or not change.after.strip() or is_loadable(change.after):
            return False
        if not change.before.strip():
            return True
        is_retired = len(split_nonblank_lines(change.after)) <= 2 and len(change.after) < len(
            change.before
        )
        return is_loadable(change.before) and not is_retired

    def _is_flood(self, removed: Counter[Note], added: Counter[Note]) -> bool:
        """Replacing notes, copying them, and moving them to pages in new words are free."""
        self._validated_chars += _get_flood_chars(added.elements())
        if not added or self._validated_chars <= self._max_added_chars:
            return False
        own_notes = self._changes.added_notes
        total_added = own_notes + added - removed
        total_removed = self._changes.removed_notes + (removed - own_notes)
        excess_chars = (
            _get_flood_chars(total_added.elements())
            - _get_flood_chars(total_removed.elements())
            - self._max_added_chars
        )
        if excess_chars <= 0:
            return False
        existing = self._memory.read_notes() - own_notes
        existing_keys = {note.key for note in existing}
        copies = {note for note in total_added if note.key in existing_keys}
        on_pages = (note for note in total_added.elements() if note.path not in RESIDENT_FILES)
        existing_chars = sum(max(len(note.key), _LINE_CHARS) for note in existing)
        moved_chars = min(_get_flood_chars(on_pages), existing_chars)
        return excess_chars > max(_get_flood_chars(copies), moved_chars)


def is_doubled(original: Counter[Note], added: Counter[Note]) -> bool:
    """Return whether `added` repeats nine tenths of the `original` notes of a file."""
    return len(original) >= _MIN_DOUBLED_NOTES and len(original & added) >= 0.9 * len(original)


def _count_bytes(notes: Iterable[Note]) -> int:
    return sum(len(note.key.encode(errors="replace")) for note in notes)


def _get_flood_chars(notes: Iterable[Note]) -> int:
    return sum(
        max(len(key), _LINE_CHARS) * (3 if path in RESIDENT_FILES else 1) for path, key in notes
    )
