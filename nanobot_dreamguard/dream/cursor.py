"""The one rule for the cursor. Dream and `dreamguard skip` move it forward only through here."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from nanobot_dreamguard.events import Skipped
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.storage.dead_letter_queue import add_dead_letter
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import begin_transaction, finalize_transaction
from nanobot_dreamguard.storage.undo_log import OPERATOR_ATTEMPT, UndoLog


def advance_cursor(
    paths: StatePaths,
    undo_log: UndoLog,
    position: Position,
    backlog: Sequence[Record],
    processed: Sequence[Record] = (),
) -> list[Path]:
    """Commit `undo_log` with `position`, and return the dead letters that this made.

    The cursor passes a record only if the attempt that commits here `processed` it, or it has
    been copied to the dead-letter queue. `backlog` is all pending records in cursor order, except
    those written while Dream was off. `finalize_transaction` then writes the cursor file.
    """
    processed_cursors = {record.cursor for record in processed}
    passed = takewhile(lambda record: record.cursor <= position.cursor, backlog)
    dead_letters = [
        add_dead_letter(paths, record)
        for record in passed
        if record.cursor not in processed_cursors
    ]
    undo_log.header.records = tuple(sorted(processed_cursors))
    undo_log.commit(position)
    return dead_letters


def skip_records(
    store: StateStore, position: Position, backlog: Sequence[Record], run_id: str = ""
) -> list[Path]:
    """Move the cursor to `position` with no attempt. The caller holds the lock."""
    undo_log = begin_transaction(store, run_id, OPERATOR_ATTEMPT)
    dead_letters = advance_cursor(store.paths, undo_log, position, backlog)
    finalize_transaction(store, undo_log, None)
    if dead_letters:
        reason = "the model copes with later ones" if run_id else "an operator asked"
        message = f"skipped {len(dead_letters)} record(s), because {reason}"
        event = Skipped(message=message, records=len(dead_letters), kept=str(dead_letters[0]))
        store.log.bind(run=run_id or None, cursor=position.cursor)(event)
    return dead_letters
