"""Operator actions on the state. Each raises `filelock.Timeout` while a Dream is running."""

from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.dream.circuit_breaker import CircuitBreaker, update_breakers
from nanobot_dreamguard.dream.cursor import skip_records
from nanobot_dreamguard.dream.state_updates import reset_failures
from nanobot_dreamguard.events import Dismissed, Purged, Resumed
from nanobot_dreamguard.files import remove_path
from nanobot_dreamguard.history.batching import BatchLimits, Position
from nanobot_dreamguard.history.records import Record, read_pending_records
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import (
    recover_transaction,
)

LOCK_TIMEOUT_SECONDS = 2  # longer than a run that makes no request


class OperationResult(NamedTuple):
    is_done: bool
    text: str


def resume_dream(store: StateStore) -> OperationResult:
    """Have the next Dream ask the model, and clear a cut window and a damaged undo log."""
    unchanged = OperationResult(False, "Dream is not resting, and no records are held back.")
    if not store.paths.state.exists():
        return unchanged
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS) as state:
        roles = [
            role
            for role in state.available_roles
            if state.get_model(role).batch_limits.window_tokens
        ]
        if not (roles or state.damaged_at or state.has_backlog or state.primary.cause):
            return unchanged
        for role in roles:
            state = state.with_model(
                role, replace(state.get_model(role), batch_limits=BatchLimits())
            )
        state = update_breakers(state, CircuitBreaker.force_half_open)
        store.write(replace(state, damaged_at=None))
    store.log(Resumed(message="an operator resumed Dream"))
    return OperationResult(True, "Resumed: the next scheduled Dream will ask the model again.")


def skip_record(store: StateStore, record: Record) -> Path | None:
    """Move past `record` and return its copy, or None if it is no longer the first pending one."""
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        recover_transaction(store)
        first_records = read_pending_records(store.paths.workspace)[:1]
        if [first.raw for first in first_records] != [record.raw]:
            return None
        store.state = reset_failures(store.state)
        return skip_records(store, Position(cursor=record.cursor), first_records)[0]


def dismiss_dead_letters(store: StateStore, dead_letters: Sequence[Path]) -> None:
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        for path in dead_letters:
            path.unlink(missing_ok=True)
    message = "an operator deleted the skipped records"
    store.log(Dismissed(message=message, records=len(dead_letters)))


def purge_copies(store: StateStore) -> None:
    """Delete every copy of memory text that the guard keeps. Dead letters are not copies."""
    paths = store.paths
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        recover_transaction(store)
        for directory in (paths.diffs, paths.discarded, paths.damaged, paths.migrated):
            remove_path(directory)
        store.write(replace(store.state, prunings=()))
    store.log(Purged(message="an operator deleted the copies of memory"))
