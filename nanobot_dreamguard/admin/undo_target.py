"""Selects the run that `undo` or `undo --redo` applies to, and the edits to revert."""

from collections.abc import Iterable
from copy import replace
from typing import NamedTuple

from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.events import Undone
from nanobot_dreamguard.storage.change_history import (
    ChangeEntry,
    UnreadableChangesError,
    has_only_text_diff,
    list_changed_runs,
    read_committed_entries,
)
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.undo_log import OPERATOR_ATTEMPT, FileRevision


class UndoRefusedError(Exception):
    """Its message is for the operator. `path_message` adds a path, which a chat must not see."""

    def __init__(self, message: str, path_message: str = "") -> None:
        super().__init__(message)
        self.path_message = path_message


class UndoTarget(NamedTuple):
    run_id: str
    is_redo: bool
    is_undone: bool
    revisions: list[FileRevision]  # to revert, oldest first
    cursors: frozenset[int]  # of the run's records; empty for a run of version 0.3


def select_undo_target(paths: StatePaths, query: str | None) -> UndoTarget:
    """By default, the latest run that committed an edit."""
    for run_id in reversed(_match_runs(paths, query)):
        if entries := _read_entries(paths, run_id):
            attempts = [entry for entry in entries if entry.attempt != OPERATOR_ATTEMPT]
            revisions = _join_revisions(file for entry in attempts for file in entry.files)
            return UndoTarget(run_id, False, entries[-1].is_undo, revisions, _get_cursors(entries))
        if has_only_text_diff(paths, run_id):
            raise UndoRefusedError(f"Version 0.2 kept too little of run {run_id} to undo it.")
    raise UndoRefusedError("There is nothing to undo: no such run has changed memory.")


def select_redo_target(paths: StatePaths, query: str | None) -> UndoTarget:
    """By default, the run that was undone last."""
    run_ids = _match_runs(paths, query)
    logged_ids = [str(event.get("run")) for event in read_events(paths.events, Undone)]
    for run_id in dict.fromkeys([*filter(run_ids.__contains__, logged_ids), *reversed(run_ids)]):
        entries = _read_entries(paths, run_id)
        if entries and entries[-1].is_undo:
            return UndoTarget(run_id, True, True, entries[-1].files, _get_cursors(entries))
    raise UndoRefusedError("There is nothing to redo: no such run is undone.")


def _match_runs(paths: StatePaths, query: str | None) -> list[str]:
    run_ids = list_changed_runs(paths)
    if query in (None, "last"):
        return run_ids
    matches = [run_id for run_id in run_ids if run_id.startswith(query) or run_id.endswith(query)]
    if len(matches) != 1:
        raise UndoRefusedError(f"{len(matches) or 'No'} runs with changes on record match that.")
    return matches


def _read_entries(paths: StatePaths, run_id: str) -> list[ChangeEntry]:
    try:
        return read_committed_entries(paths, run_id)
    except UnreadableChangesError as error:
        message = f"The record of run {run_id} cannot be read, so nothing was changed."
        raise UndoRefusedError(message, f"{error}.") from None


def _get_cursors(entries: Iterable[ChangeEntry]) -> frozenset[int]:
    return frozenset(cursor for entry in entries for cursor in entry.records)


def _join_revisions(revisions: Iterable[FileRevision]) -> list[FileRevision]:
    """Join the revisions of a file that have nobody else's edit between them."""
    by_name: dict[str, list[FileRevision]] = {}
    for revision in revisions:
        joined = by_name.setdefault(revision.name, [])
        if joined and joined[-1].after == revision.before:
            joined[-1] = replace(joined[-1], after=revision.after)
        else:
            joined.append(revision)
    return [revision for joined in by_name.values() for revision in joined]
