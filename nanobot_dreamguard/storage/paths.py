"""The state directory of one workspace: its layout, retention, and process locks."""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple
lazy from tempfile import TemporaryFile

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel

from nanobot_dreamguard.files import (
    create_private_directory,
    load_model,
    prune_paths,
    remove_path,
    save_model,
    sort_by_age,
)

_COPY_RETENTION_DAYS = 30


class RunMarker(BaseModel, defer_build=True):
    v: Literal[1] = 1
    run: str
    pid: int
    started: float


class ChangeKey(NamedTuple):
    """Sorts the entries of `diffs/`, whatever the clock and the modification times say."""

    sequence_number: int
    run_id: str


def parse_change_path(path: Path) -> ChangeKey:
    prefix, _, suffix = path.name.partition(".")
    return ChangeKey(int(prefix), suffix) if prefix.isdecimal() else ChangeKey(0, prefix)


class StatePaths:
    def __init__(self, workspace: Path, data_dir: Path, workspace_id: str) -> None:
        self.workspace = workspace
        self.data_dir = data_dir
        self.sessions = data_dir / "sessions" / workspace_id  # nanobot's own
        self.evaluations = data_dir / "dreamguard-trials.jsonl"  # for all workspaces
        self.path = path = data_dir / "dreamguard" / workspace_id
        self.events = path / "events.jsonl"
        self.state = path / "state.json"
        self.undo_log = path / "journal.sqlite3"
        self.run_marker = path / "running.json"
        self.jobs = path / "jobs.json"
        self.forgotten = path / "forgotten.jsonl"
        self.migrated = path / "migrated"
        self.last_tick = path / "tick"  # its time is that of the last scheduled Dream
        self.diffs = path / "diffs"
        self.discarded = path / "discarded"
        self.damaged = path / "damaged"
        self.timelines = path / "timelines"
        self.processes = path / "processes"
        self.skipped = path / "skipped"
        self.spend = path / "spend"

    def get_timeline(self, run_id: str) -> Path:
        return self.timelines / f"{run_id}.jsonl"

    def get_discarded_directory(self, run_id: str, attempt: int) -> Path:
        return self.discarded / f"{run_id}.{attempt}"

    def list_discarded_directories(self, run_id: str) -> list[Path]:
        return sort_by_age(self.discarded.glob(f"{run_id}.*"))

    def list_changes(self) -> list[Path]:
        """Return the entries of `diffs/`, oldest first."""
        return sorted(self.diffs.glob("[!.]*"), key=parse_change_path)

    def enforce_retention(self) -> None:
        with suppress(OSError):
            prune_paths(self.list_changes(), max_count=100, max_bytes=20_000_000)
            prune_paths(sort_by_age(self.timelines.glob("*")), max_count=100, max_bytes=5_000_000)
            prune_paths(sort_by_age(self.discarded.glob("*")), max_count=20, max_bytes=20_000_000)
            prune_paths(sort_by_age(self.damaged.glob("*")), max_count=10, max_bytes=20_000_000)

    def remove_expired_copies(self) -> None:
        """They hold text that the user may have had erased. A run id begins with its UTC day."""
        first_day = f"{datetime.now(UTC) - timedelta(days=_COPY_RETENTION_DAYS):%Y%m%d}"
        with suppress(OSError):
            for path in (*self.list_changes(), *self.discarded.glob("[!.]*")):
                if parse_change_path(path).run_id < first_day:
                    remove_path(path)

    def find_nearest_existing_path(self) -> Path:
        return next(filter(os.path.lexists, (self.path, *self.path.parents)))

    def write_probe(self) -> None:
        """Raise `OSError` unless the state directory can be written. Nothing is left behind."""
        with TemporaryFile(dir=self.find_nearest_existing_path(), buffering=0) as file:
            file.write(b".")

    def is_writable(self) -> bool:
        with suppress(OSError):
            self.write_probe()
            return True
        return False

    def create_lock(self) -> BaseFileLock:
        """Held for a run and for any change to the state.

        It lives in the workspace, which two instances with different homes may share.
        """
        return FileLock(self.workspace / ".nanobot" / "dreamguard.lock", 0, thread_local=False)

    def quarantine_file(self, path: Path) -> Path:
        directory = create_private_directory(self.damaged / str(time.time_ns()))
        for part in sorted(path.parent.glob(f"{path.name}*")):  # an undo log is several files
            part.replace(directory / part.name)
        return directory

    def get_process_settings(self, pid: int | str) -> Path:
        return self.processes / f"{pid}.json"

    def register_process(self) -> BaseFileLock:
        """Hold a lock for the life of this process, to show that the guard is loaded in it."""
        for path in create_private_directory(self.processes).glob("*.lock"):
            if not self.is_loaded_in(path.stem):
                self.get_process_settings(path.stem).unlink(missing_ok=True)
                path.unlink(missing_ok=True)
        lock = FileLock(self.processes / f"{os.getpid()}.lock", 1, thread_local=False)
        lock.acquire()
        return lock

    def is_loaded_in(self, pid: int | str) -> bool:
        path = self.processes / f"{pid}.lock"
        try:
            if path.exists():
                FileLock(path, 0).acquire().lock.release()
        except Timeout:
            return True
        except OSError:  # a lock file cannot be opened on a read-only file system
            pass
        return False

    def begin_run(self, run_id: str) -> None:
        save_model(self.run_marker, RunMarker(run=run_id, pid=os.getpid(), started=time.time()))

    def read_run_marker(self) -> RunMarker | None:
        return load_model(self.run_marker, RunMarker)

    def end_run(self, run_id: str) -> None:
        marker = self.read_run_marker()
        if marker and marker.run == run_id:
            with suppress(OSError):
                self.run_marker.unlink()
