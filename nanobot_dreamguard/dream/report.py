"""Builds the events that end a run."""

from collections import Counter
from collections.abc import Collection

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.result import RunHistory
from nanobot_dreamguard.events import CursorHeld, Finished, Pruned
from nanobot_dreamguard.memory.net_changes import NetChanges, count_by_path

_LARGE_SHARE = 0.25  # of the notes; about one real Dream in fifty removes more
_MIN_NOTES = 3


def build_finished_event(
    history: RunHistory, changes: NetChanges, cause: Cause | None, pending_count: int
) -> Finished:
    """`cause` is why records are left pending, if any are."""
    outcome = _get_outcome(history, cause)
    return Finished(
        message=f"run {outcome}: {cause.text}" if cause else f"run {outcome}",
        outcome=outcome,
        cause=cause,
        attempts=len(history.results),
        turns=history.usage.turns,
        requests=history.usage.requests,
        notes_added=changes.new_notes.total(),
        notes_removed=changes.dropped_notes.total(),
        waiting=pending_count if cause else None,
    )


def build_pruned_event(changes: NetChanges) -> Pruned | None:
    """Return an event if the run dropped many notes, in one file or in several, or a rule."""
    dropped = count_by_path(changes.dropped_notes)
    added = count_by_path(changes.new_notes)
    original = Counter({path: changes.count_original_notes(path) for path in dropped})

    def is_large(paths: Collection[str]) -> bool:
        """Correcting or translating notes adds as many as it drops."""
        dropped_count, added_count, original_count = (
            sum(counts[path] for path in paths) for counts in (dropped, added, original)
        )
        return dropped_count >= _MIN_NOTES and dropped_count > max(
            _LARGE_SHARE * original_count, added_count
        )

    is_pruned = is_large(dropped) or any(is_large([path]) for path in dropped)
    rules = count_by_path(changes.dropped_rules)
    if not (is_pruned or rules):
        return None
    parts = []
    if is_pruned:
        parts.append(
            f"removed {dropped.total()} of the {original.total()} notes in {len(dropped)} file(s)"
        )
    if rules:
        parts.append(f"removed or changed {rules.total()} line(s) of SOUL.md or of a skill")
    return Pruned(
        message=f"Dream {', and '.join(parts)}",
        files=list(dropped | rules)[:20],
        notes=dropped.total(),
        rules=rules.total(),
    )


def _get_outcome(history: RunHistory, cause: Cause | None) -> str:
    if cause is None:
        return "completed"
    if cause is not Cause.CANCELLED and any(result.advances_cursor for result in history.results):
        return "partial"
    return "deferred" if cause is Cause.DAILY_BUDGET and not history.results else cause.outcome


def build_cursor_held_event(attempt: Attempt, cause: Cause) -> CursorHeld:
    failure = attempt.provider_failure
    detail = f" ({failure.text})" if failure else ""
    return CursorHeld(
        message=f"{cause.text}{detail}; the records stay pending",
        cause=cause,
        unread=len(attempt.list_unread_records()) if cause is Cause.UNREAD else None,
        status_code=failure.status_code if failure else None,
        error_kind=failure.kind if failure else None,
    )
