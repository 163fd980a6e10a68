"""Reverts a run's edits, or an undo of them, in one transaction. The cursor does not move."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.admin.operations import LOCK_TIMEOUT_SECONDS
from nanobot_dreamguard.admin.undo_target import (
    UndoRefusedError,
    UndoTarget,
    select_redo_target,
    select_undo_target,
)
from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.event_log import escape_text
from nanobot_dreamguard.events import Redone, Undone
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.memory.leftovers import Leftover, find_leftovers
from nanobot_dreamguard.memory.merge import is_utf8_text, revert_changes
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import Memory, decode_text, is_skill_path
from nanobot_dreamguard.storage.change_history import get_next_entry_index
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import (
    begin_transaction,
    finalize_transaction,
    recover_transaction,
)
from nanobot_dreamguard.storage.undo_log import OPERATOR_ATTEMPT, FileRevision

_MAX_LISTED = 20  # files in an event, or line numbers in a message


class UndoResult(NamedTuple):
    target: UndoTarget
    changes: NetChanges  # that the undo makes
    leftovers: list[Leftover]

    @property
    def is_complete(self) -> bool:
        return bool(self.changes.files) and not self.leftovers

    def format_counts(self) -> str:
        counts = (
            f"{self.changes.dropped_notes.total():,} note(s) removed and "
            f"{self.changes.new_notes.total():,} restored, in {len(self.changes.files)} file(s)"
        )
        record_count = len(self.target.cursors)
        return f"{counts}. The run covered {record_count:,} record(s)" if record_count else counts

    def format_message(self, *, shows_names: bool = True) -> str:
        run_id = self.target.run_id
        if self.changes.files:
            verb = "Redid" if self.target.is_redo else "Undid"
            message = f"{verb} run {run_id}: {self.format_counts()}. Later edits are kept."
        elif self.leftovers:
            message = f"No edit of run {run_id} could be reverted."
        else:
            message = f"Nothing is left of the edits of run {run_id}."
        if not self.leftovers:
            return message
        locations = "; ".join(map(_format_leftover, self.leftovers))
        locations = locations if shows_names else f"{len(self.leftovers)} file(s)"
        return f"{message} Some of its text has changed since, and is left in {locations}."


def select_target(paths: StatePaths, query: str | None, *, is_redo: bool = False) -> UndoTarget:
    """Raise `UndoRefusedError` if there is nothing to revert."""
    if is_redo:
        return select_redo_target(paths, query)
    target = select_undo_target(paths, query)
    if target.is_undone:
        raise UndoRefusedError(
            f"Run {target.run_id} is undone already. To undo an earlier run, name it."
        )
    return target


def preview_undo(paths: StatePaths, target: UndoTarget) -> UndoResult:
    revisions: dict[str, FileRevision] = {}
    for revision in reversed(target.revisions):
        current = read_or_none(_get_current_path(paths, revision))
        planned = revisions.get(revision.name, replace(revision, before=current, after=current))
        revisions[revision.name] = replace(planned, after=_revert_file(revision, planned.after))
    return UndoResult(target, _sum_revisions(paths, revisions.values()), [])


def apply_undo(store: StateStore, query: str | None = None, *, is_redo: bool = False) -> UndoResult:
    """Raise `filelock.Timeout` while a Dream is running."""
    paths = store.paths
    if not paths.undo_log.exists():
        select_target(paths, query, is_redo=is_redo)  # a refusal must not create the lock file
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        recover_transaction(store)
        target = select_target(paths, query, is_redo=is_redo)
        revisions = _write_reverted_files(store, target)
        changes = _sum_revisions(paths, revisions)
        result = UndoResult(target, changes, list(_find_leftovers(paths, target, changes)))
        if result.is_complete:
            prunings = tuple(item for item in store.state.prunings if item.run != target.run_id)
            store.save(replace(store.state, prunings=prunings))
    if revisions:
        names = sorted(revision.name for revision in revisions)[:_MAX_LISTED]
        event = (
            Redone(message="an operator redid this run", files=names)
            if is_redo
            else Undone(message="an operator undid this run", files=names)
        )
        store.log.bind(run=target.run_id)(event)
    return result


def _write_reverted_files(store: StateStore, target: UndoTarget) -> list[FileRevision]:
    undo_log = begin_transaction(store, target.run_id, OPERATOR_ATTEMPT)
    undo_log.header.is_redo = target.is_redo
    undo_log.header.entry_index = get_next_entry_index(store.paths, target.run_id)
    try:
        for revision in reversed(target.revisions):
            path = _get_current_path(store.paths, revision)
            undo_log.write(path, partial(_revert_file, revision))
        revisions = undo_log.list_revisions()
        undo_log.commit(store.get_position())
    finally:
        finalize_transaction(store, undo_log, None)
    for revision in revisions:
        if revision.after is None and revision.name.startswith("skills/"):
            with suppress(OSError):  # not empty
                revision.path.parent.rmdir()
    return revisions


def _get_current_path(paths: StatePaths, revision: FileRevision) -> Path:
    """The workspace may have been moved since the run."""
    return revision.path if revision.name.startswith("linked/") else paths.workspace / revision.name


def _revert_file(revision: FileRevision, current: bytes | None) -> bytes | None:
    if current == revision.after:
        return revision.before
    reverted = revert_changes(revision.before or b"", revision.after, current)
    if revision.before is None and not decode_text(reverted).strip():
        return None
    if revision.before is None and is_skill_path(revision.name):
        return current  # the later lines alone would not be a valid skill
    return reverted


def _sum_revisions(paths: StatePaths, revisions: Iterable[FileRevision]) -> NetChanges:
    changes = NetChanges(Memory(paths.workspace))
    for revision in revisions:
        before, after = decode_text(revision.before), decode_text(revision.after)
        changes.add_write(FileChange(revision.name, before, after))
    return changes


def _find_leftovers(
    paths: StatePaths, target: UndoTarget, reverted: NetChanges
) -> Iterator[Leftover]:
    texts = reverted.memory.read_files()
    original_texts: dict[str, str] = {}
    for revision in target.revisions:
        if revision.name in original_texts:
            continue
        original_texts[revision.name] = decode_text(revision.before)
        content = read_or_none(_get_current_path(paths, revision))
        is_deleted = content is None and revision.before is not None
        is_reencoded = is_utf8_text(revision.before) and not is_utf8_text(content)
        texts[revision.name] = "" if is_reencoded else decode_text(content)
        if is_deleted or is_reencoded:
            yield Leftover(revision.name, [])
    added_keys = {note.key for note in _sum_revisions(paths, target.revisions).new_notes}
    missed_keys = added_keys - {note.key for note in reverted.removed_notes}
    yield from find_leftovers(missed_keys, texts, original_texts)


def _format_leftover(leftover: Leftover) -> str:
    path = escape_text(leftover.path)
    if not leftover.line_numbers:
        return f"{path}, which is missing or is not UTF-8"
    numbers = ", ".join(map(str, leftover.line_numbers[:_MAX_LISTED]))
    suffix = " and more" if len(leftover.line_numbers) > _MAX_LISTED else ""
    return f"{path}, line(s) {numbers}{suffix}"
