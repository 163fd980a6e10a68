"""The undo log of one attempt: an SQLite file that exists from its first write to its end.

It holds bytes, per file: what to go back to, what was there before Dream's latest write, and what
that write is meant to leave. A file that matches none of these was edited by someone else.

SQLite takes an emptied file for a new database, and drops a damaged write-ahead file without a
word. So a second file, the step counter, grows by one byte for each step that the log should hold.
"""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from nanobot_dreamguard.files import (
    create_private_directory,
    open_private,
    read_or_none,
    remove_temp_files,
    sync_path,
    write_atomic,
)
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.memory.merge import count_differing_lines, revert_changes

FORMAT_VERSION = 1
OPERATOR_ATTEMPT = 0  # the attempt number of a transaction that runs no model
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE header (json TEXT NOT NULL);
    CREATE TABLE files (path BLOB PRIMARY KEY, new_dirs INT, shared INT, before BLOB, after BLOB);
    CREATE TABLE writing (path BLOB PRIMARY KEY, intended BLOB);
    PRAGMA user_version = {FORMAT_VERSION};
"""

type Content = bytes | None  # None is a missing file


class UndoLogHeader(BaseModel):
    run: str
    attempt: int
    cursor: int  # when the attempt began
    committed: Position | None = None
    steps: int = 0
    records: tuple[int, ...] = ()  # the cursors of the attempt's batch
    entry_index: int = 0  # of an undo or a redo, in the run's change history
    is_redo: bool = False


@dataclass(frozen=True)
class FileRevision:
    """A file without and with an attempt's edits."""

    name: str
    path: Path
    before: Content
    after: Content


@dataclass
class _TrackedFile:
    new_directory_count: int  # how many of its parent directories did not exist
    is_shared: bool  # someone else edited it on top of Dream's edits
    before: Content
    after: Content


class UndoLog:
    def __init__(self, path: Path, workspace: Path, header: UndoLogHeader) -> None:
        self.header = header
        self._path = path
        self._workspace = workspace
        self._step_counter_path = path.with_name(f"{path.name}-steps")
        self._db: sqlite3.Connection | None = None
        self._files: dict[Path, _TrackedFile] = {}
        self._pending_writes: dict[Path, Content] = {}

    @classmethod
    def open_existing(cls, path: Path, workspace: Path) -> UndoLog:
        """Open the log at `path`. Raise `sqlite3.Error` or `ValueError` if it is damaged."""
        log = cls(path, workspace, UndoLogHeader(run="", attempt=0, cursor=0))
        step_counter = read_or_none(log._step_counter_path)
        db = log._db = _open_database(path)
        try:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 0 and step_counter == b"":
                return log  # no step was logged, so no file was edited
            if version != FORMAT_VERSION:
                raise ValueError(f"log format {version}")
            ((header,),) = db.execute("SELECT json FROM header")
            log.header = UndoLogHeader.model_validate_json(header)
            if log.header.steps < len(step_counter or b""):
                raise ValueError("steps are missing")
            for name, *fields in db.execute("SELECT * FROM files"):
                log._files[workspace / os.fsdecode(name)] = _TrackedFile(*fields)
            for name, intended in db.execute("SELECT * FROM writing"):
                log._pending_writes[workspace / os.fsdecode(name)] = intended
        except BaseException:
            log.close()
            raise
        return log

    @property
    def is_empty(self) -> bool:
        return not self._files

    @property
    def shared_names(self) -> list[str]:
        return [self._get_name(path) for path, file in self._files.items() if file.is_shared]

    def covers_contents(self, contents: Mapping[Path, Content]) -> bool:
        """Return whether logging another write to these files needs no disk sync."""
        return all(
            path in self._files and self._files[path].after == content
            for path, content in contents.items()
        )

    def log_before_image(self, path: Path, predict: Callable[[Content], Content]) -> Content:
        """Make a write to `path` undoable. Returns the content that the log has covered."""
        current = read_or_none(path)
        file = self._files.get(path)
        # A new before-image must survive a power failure, and other steps only a process crash.
        durable = file is None or file.after != current
        if file:
            self._reconcile_file(path, file, current)
        else:
            new_directory_count = sum(not os.path.isdir(parent) for parent in path.parents)  # noqa: PTH112
            file = _TrackedFile(new_directory_count, False, current, current)
        intended = predict(current)
        with self._log_step(durable=durable) as db:
            self._save_file(db, path, file)
            db.execute("REPLACE INTO writing VALUES (?, ?)", (self._get_key(path), intended))
        self._files[path] = file
        self._pending_writes[path] = intended
        return current

    def log_after_image(self, path: Path, content: Content) -> bool:
        """Record `content`. If it was not predicted, return False: call `save_after_image`."""
        self._files[path].after = content
        return self._pending_writes.pop(path) == content

    def save_after_image(self, path: Path) -> None:
        with self._log_step(durable=False) as db:
            self._save_file(db, path, self._files[path])
            db.execute("DELETE FROM writing WHERE path = ?", (self._get_key(path),))

    def write(self, path: Path, edit: Callable[[Content], Content]) -> None:
        """Make an undoable edit of the guard's own."""
        path = path.resolve()
        while True:  # until nobody else has written meanwhile
            before = self.log_before_image(path, edit)
            after = self._pending_writes[path]
            if after == before or _compare_and_replace(path, before, after):
                self.log_after_image(path, after)
                return
            del self._pending_writes[path]

    def list_revisions(self) -> list[FileRevision]:
        """Return a revision for each file whose content has changed."""
        revisions = (
            FileRevision(
                self._get_name(path), path, file.before, self._pending_writes.get(path, file.after)
            )
            for path, file in self._files.items()
        )
        return [revision for revision in revisions if revision.before != revision.after]

    def commit(self, position: Position) -> None:
        """Make the edits durable. After a crash, recovery then moves the cursor to `position`."""
        if self.is_empty:
            self.header.committed = position
            return
        for path, file in self._files.items():
            if file.before != file.after:
                for part in (path, *path.parents[: file.new_directory_count + 1]):
                    sync_path(part)
        with self._log_step(durable=True, committed=position):
            pass

    def roll_back(self) -> list[FileRevision]:
        """Undo the edits. If a file cannot be restored, the others are, and this raises."""
        undone = []
        errors = []
        for path, file in reversed(self._files.items()):
            try:
                remove_temp_files(path)
                self._reconcile_file(path, file, read_or_none(path))
                discarded = file.after
                if discarded != file.before:
                    self._restore_file(path, file)
                    undone.append(FileRevision(self._get_name(path), path, file.before, discarded))
            except OSError as error:
                errors.append(error)
            with suppress(OSError):  # not empty
                for parent in path.parents[: file.new_directory_count]:
                    parent.rmdir()
        if errors:
            raise errors[0]
        return undone[::-1]

    def close(self) -> None:
        if self._db is not None:
            self._db.close()

    def delete(self) -> None:
        if self._db is not None:
            self._db.close()
            for path in (self._path, Path(f"{self._path}-wal"), self._step_counter_path):
                path.unlink(missing_ok=True)
            sync_path(self._path.parent)

    def _restore_file(self, path: Path, file: _TrackedFile) -> None:
        while True:  # until nobody else has written meanwhile
            with suppress(OSError, sqlite3.Error):  # undoing matters more than logging it
                self.log_before_image(path, lambda _: file.before)
            if _compare_and_replace(path, file.after, file.before):
                break
            self._pending_writes.pop(path, None)
            self._reconcile_file(path, file, read_or_none(path))
        if file.before is not None and read_or_none(path) != file.before:
            raise OSError(errno.EIO, "a restored file does not read back as it was written")

    def _reconcile_file(self, path: Path, file: _TrackedFile, current: Content) -> None:
        """Merge another writer's edit in `current` into the before-image."""
        if path in self._pending_writes and current != file.after:
            # The last write may have been cut short, or never have begun.
            intended = self._pending_writes[path]
            if intended is not None and current is not None and intended.startswith(current):
                file.after = current
            elif count_differing_lines(current, intended) <= count_differing_lines(
                current, file.after
            ):
                file.after = intended
        if current == file.before:
            file.after = current
        elif current != file.after:
            file.is_shared |= file.before != file.after
            file.before = revert_changes(file.before, file.after, current)
            file.after = current

    @contextmanager
    def _log_step(
        self, *, durable: bool, committed: Position | None = None
    ) -> Iterator[sqlite3.Connection]:
        """Run one SQLite transaction, and increment the step counter."""
        new = self._db is None
        if new:
            create_private_directory(self._path.parent)
            write_atomic(self._step_counter_path, b"")
            self._path.touch(mode=0o600)
        db = self._db = self._db or _open_database(self._path)
        db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        header = replace(self.header, steps=self.header.steps + 1, committed=committed)
        with db:
            if new:
                db.executescript(_SCHEMA)
            yield db
            db.execute(
                "REPLACE INTO header (rowid, json) VALUES (1, ?)", [header.model_dump_json()]
            )
        self.header = header
        if new:
            sync_path(self._path.parent)
        with (
            suppress(OSError),
            open(self._step_counter_path, "ab", opener=open_private) as step_counter,
        ):
            step_counter.write(b".")  # if this fails, the step still stands

    def _save_file(self, db: sqlite3.Connection, path: Path, file: _TrackedFile) -> None:
        row = (
            self._get_key(path),
            file.new_directory_count,
            file.is_shared,
            file.before,
            file.after,
        )
        db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", row)

    def _get_key(self, path: Path) -> bytes:
        inside = path.is_relative_to(self._workspace)
        return os.fsencode(path.relative_to(self._workspace) if inside else path)

    def _get_name(self, path: Path) -> str:
        """A file that the workspace links to elsewhere is named under `linked/`."""
        if path.is_relative_to(self._workspace):
            return path.relative_to(self._workspace).as_posix()
        return "/".join(("linked", *path.parts[-2:])).replace("//", "")


def _open_database(path: Path) -> sqlite3.Connection:
    # Steps run in different threads, one at a time. An exclusive WAL needs no shared memory.
    db = sqlite3.connect(path, check_same_thread=False)
    try:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;")
    except BaseException:
        db.close()
        raise
    return db


def _compare_and_replace(path: Path, old: Content, new: Content) -> bool:
    """Return False, and write nothing, if the file's content is no longer `old`."""
    if new is not None:
        return write_atomic(path, new, lambda: read_or_none(path) == old)
    if read_or_none(path) != old:
        return False
    path.unlink(missing_ok=True)
    sync_path(path.parent)
    return True
