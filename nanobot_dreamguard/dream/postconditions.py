"""Decides whether an attempt that ended in a reply did its work, and whether that needs trust."""

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.history.facts import is_transient
from nanobot_dreamguard.memory.net_changes import NetChanges, count_by_path

_MIN_LARGE_REMOVAL = 3  # notes
_LARGE_SHARE_OF_MEMORY = 0.25
_MIN_LARGE_REMOVAL_FROM_FILE = 6
_LARGE_SHARE_OF_FILE = 0.5


def check_postconditions(attempt: Attempt) -> Cause | None:
    """Return why the attempt must not commit, however capable the model is."""
    changes = attempt.changes
    if attempt.list_unread_records():
        return Cause.UNREAD
    if attempt.refused_paths:
        return Cause.REFUSED
    if changes.added_notes:
        return None
    if Cause.CUT_OFF in attempt.unresolved_causes:
        return Cause.CUT_OFF
    if attempt.unwritten_notes and not changes.removed_notes:
        return Cause.REFUSED
    if changes.has_text_changes:
        return None
    by_severity = (Cause.CUT_OFF, Cause.REFUSED, Cause.GAVE_UP)
    return next((cause for cause in by_severity if cause in attempt.warning_causes), None)


def find_trust_requirement(attempt: Attempt) -> Cause | None:
    """Return the cause that applies unless the model is trusted, or None if no trust is needed.

    A capable model that declines a batch or rewrites a file looks exactly like a weak one that
    ignores a batch or wipes a file. Only the evaluation can tell them apart.
    """
    changes = attempt.changes
    if changes.dropped_notes:
        is_unfinished = attempt.unwritten_notes or attempt.unresolved_causes - {Cause.REFUSED}
        is_wholesale = changes.has_dropped_by_overwrite or attempt.has_confirmed_wipe
        return Cause.ERASED if is_unfinished or is_wholesale or _is_large_removal(changes) else None
    if changes.added_notes or all(map(is_transient, attempt.plan.batch.records)):
        return None
    return Cause.NOTHING_SAVED


def _is_large_removal(changes: NetChanges) -> bool:
    dropped = changes.dropped_notes
    if dropped.total() < _MIN_LARGE_REMOVAL:
        return False
    for path, count in count_by_path(dropped).items():
        if count >= _MIN_LARGE_REMOVAL_FROM_FILE:
            if count > _LARGE_SHARE_OF_FILE * changes.count_original_notes(path):
                return True
    original_count = (
        changes.memory.read_notes().total() + dropped.total() - changes.new_notes.total()
    )
    return dropped.total() > _LARGE_SHARE_OF_MEMORY * original_count
