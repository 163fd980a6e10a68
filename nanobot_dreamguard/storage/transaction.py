"""Commits or rolls back an attempt, so that the files and the cursor change together.

A live attempt and one that a dead process left behind take the same path.
"""

import sqlite3
import time
from contextlib import closing, suppress
from copy import replace

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.event_log import EventLog, format_exception
from nanobot_dreamguard.events import Error, Finished, RolledBack
from nanobot_dreamguard.files import remove_temp_files, write_atomic
from nanobot_dreamguard.history.records import COUNTER, CURSOR, read_cursor, read_pending_records
from nanobot_dreamguard.memory.notes import MEMORY
from nanobot_dreamguard.size_limits import SizeLimitError
from nanobot_dreamguard.storage.change_history import record_changes
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.undo_log import UndoLog, UndoLogHeader

DAMAGED_UNDO_LOG = (
    "the undo log was damaged, so an unfinished Dream's edits may still be in memory. "
    "nanobot's git history has the earlier memory: after the next Dream, /dream-log shows these "
    "edits and /dream-restore undoes them"
)


def log_failure(error: Exception, log: EventLog) -> Cause:
    """Log an error that ends an attempt or a run, and name its cause."""
    match error:
        case SizeLimitError():
            cause = Cause.TOO_LARGE
        case OSError() | sqlite3.Error():
            cause = Cause.STORAGE_ERROR
        case _:
            cause = Cause.INTERNAL_ERROR
    log(Error(message=f"{cause.text}: {format_exception(error)}", cause=cause))
    return cause


def begin_transaction(store: StateStore, run: str, attempt: int) -> UndoLog:
    paths = store.paths
    header = UndoLogHeader(run=run, attempt=attempt, cursor=read_cursor(paths.workspace))
    return UndoLog(paths.undo_log, paths.workspace, header)


def finalize_transaction(store: StateStore, undo_log: UndoLog, cause: Cause | None) -> None:
    """Move the cursor if the undo log is committed, else roll back.

    If either fails, the log stays, and `recover_transaction` tries again before the next run.
    """
    with closing(undo_log):
        if undo_log.header.committed is not None:
            store.move_cursor(undo_log.header.committed)
            record_changes(store.paths, undo_log.header, None, undo_log.list_revisions())
        else:
            _roll_back(store, undo_log, cause or Cause.STORAGE_ERROR)
        undo_log.delete()


def recover_transaction(store: StateStore) -> None:
    """Clean up after a process that died, or a rollback that failed. The caller holds the lock."""
    paths = store.paths
    marker = paths.read_run_marker()
    crashed_run = marker if marker and not paths.is_loaded_in(marker.pid) else None
    for path in (paths.state, *(paths.workspace / name for name in (CURSOR, COUNTER, MEMORY))):
        remove_temp_files(path)
    if paths.undo_log.exists():
        _recover_undo_log(store, Cause.CRASHED if crashed_run else Cause.STORAGE_ERROR)
    if crashed_run:
        if read_pending_records(paths.workspace):
            store.save(replace(store.state, has_backlog=True, cause=Cause.CRASHED))
        message = f"run crashed: {Cause.CRASHED.text}"
        log = store.log.bind(run=crashed_run.run, cursor=read_cursor(paths.workspace))
        log(Finished(message=message, outcome="crashed", cause=Cause.CRASHED), "warning")
        paths.end_run(crashed_run.run)


def _roll_back(store: StateStore, undo_log: UndoLog, cause: Cause) -> None:
    header = undo_log.header
    revisions = undo_log.roll_back()
    if not (revisions or undo_log.shared_names):
        return
    discarded_directory = store.paths.get_discarded_directory(header.run, header.attempt)
    for file in revisions:
        with suppress(OSError):
            if file.after is not None:
                write_atomic(discarded_directory / file.name, file.after)
    record_changes(store.paths, header, cause, revisions)
    message = f"undid the edits to {len(revisions)} file(s)"
    if undo_log.shared_names:
        message += "; someone else also edited the shared ones, and their text was kept"
    event = RolledBack(
        message=message,
        cause=cause,
        files=sorted(file.name for file in revisions)[:20],
        shared=undo_log.shared_names[:20] or None,
        kept=str(discarded_directory) if discarded_directory.exists() else None,
    )
    store.log.bind(run=header.run, attempt=header.attempt)(event)


def _recover_undo_log(store: StateStore, cause: Cause) -> None:
    paths = store.paths
    try:
        undo_log = UndoLog.open_existing(paths.undo_log, paths.workspace)
    except (sqlite3.DatabaseError, ValueError) as error:
        if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorname != "SQLITE_ERROR":
            raise  # unreadable for now, not damaged
        store.save(replace(store.state, damaged_at=time.time()))
        store.log(Error(message=DAMAGED_UNDO_LOG, kept=str(paths.quarantine_file(paths.undo_log))))
        return
    header = undo_log.header
    expected = {header.cursor, header.committed and header.committed.cursor}
    if undo_log.is_empty or read_cursor(paths.workspace) in expected:
        finalize_transaction(store, undo_log, cause)
    else:
        # An unguarded Dream has finished since, and may have relied on these edits.
        undo_log.close()
        message = "the undo log is older than the cursor, so its edits were kept"
        store.log(Error(message=message, kept=str(paths.quarantine_file(paths.undo_log))))
