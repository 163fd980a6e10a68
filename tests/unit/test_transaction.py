"""The undo log, the merge and recovery, with every write failed in turn."""

import errno
import os
import sqlite3
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanobot_dreamguard import files
from nanobot_dreamguard.admin.requeue import requeue_run_records
from nanobot_dreamguard.admin.undo import apply_undo
from nanobot_dreamguard.admin.undo_target import UndoRefusedError
from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.history.records import HISTORY, read_cursor, read_records
from nanobot_dreamguard.memory.merge import revert_changes
from nanobot_dreamguard.storage import undo_log
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import finalize_transaction, recover_transaction
from nanobot_dreamguard.storage.undo_log import UndoLog, UndoLogHeader

OLD = {
    "memory/MEMORY.md": b"- one\n- two\n- three\n",
    "USER.md": b"- four\n",
    "skills/a/b.md": None,
}
NEW = {"memory/MEMORY.md": b"- one\n- 3\n", "USER.md": b"- four\n- two\n", "skills/a/b.md": b"x"}


class Killed(BaseException):
    pass


class Disk:
    """Fails the n-th operation that writes, and every one after it, until it is reset."""

    def __init__(self, monkeypatch):
        self.remaining_steps, self.fault, self.failed = None, None, False
        disk, connect = self, sqlite3.connect

        class Connection(sqlite3.Connection):
            def execute(self, sql, *args):
                if sql.startswith(("REPLACE", "DELETE")):
                    disk.count_step(sqlite3.OperationalError)
                return super().execute(sql, *args)

        class File:
            def __init__(self, path, mode, **options):
                disk.count_step()
                self._file = open(path, mode, buffering=0, **options)  # noqa: PTH123, SIM115

            def write(self, data):
                try:
                    disk.count_step()
                except BaseException:
                    self._file.write(data[: len(data) // 2])  # a short write
                    raise
                self._file.write(data)

            def __getattr__(self, name):
                return getattr(self._file, name)

            def __enter__(self):
                return self

            def __exit__(self, *_):
                self._file.close()

        def wrap_with_fault(original):
            return lambda *args, **options: disk.count_step() or original(*args, **options)

        monkeypatch.setattr(
            sqlite3, "connect", lambda *a, **k: connect(*a, factory=Connection, **k)
        )
        for module in (files, undo_log):
            monkeypatch.setattr(module, "open", File, raising=False)
        monkeypatch.setattr(os, "fsync", wrap_with_fault(lambda _: None))
        for name in ("replace", "unlink"):
            monkeypatch.setattr(os, name, wrap_with_fault(getattr(os, name)))

    def fail_from_step(self, step, fault=None):
        self.remaining_steps, self.fault, self.failed = step, fault, False

    def count_step(self, kind=OSError):
        if self.remaining_steps is not None:
            self.remaining_steps -= 1
            if self.remaining_steps < 0:
                self.failed = True
                raise kind(self.fault, "failed") if self.fault else Killed


def make_store(root):
    for name, content in OLD.items():
        if content:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
    return StateStore(StatePaths(root, root, "id"))


def read_contents(root):
    return {name: files.read_or_none(root / name) for name in OLD}


def make_edits(store):
    """An attempt's edits, made as nanobot makes them."""
    root = store.paths.workspace
    undo_log = UndoLog(store.paths.undo_log, root, UndoLogHeader(run="r", attempt=1, cursor=0))
    try:
        for name, content in NEW.items():
            undo_log.log_before_image(root / name, lambda _, content=content: content)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
            undo_log.log_after_image(root / name, content)
    except BaseException:
        undo_log.close()
        raise
    return undo_log


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EIO, None], ids=["full", "I/O", "kill"])
@pytest.mark.parametrize("ending", ["commit", "rollback", "recovery"])
def test_failing_each_write_in_turn_leaves_old_with_old_or_new_with_new(
    tmp_path, monkeypatch, ending, fault
):
    disk, cursors = Disk(monkeypatch), []
    for step in count():
        store = make_store(root := tmp_path / str(step))
        if ending == "recovery":
            make_edits(store).close()
        disk.fail_from_step(step, fault)
        with suppress(OSError, sqlite3.Error, Killed):
            if ending == "recovery":
                recover_transaction(store)
            else:
                undo_log = make_edits(store)
                try:
                    if ending == "commit":
                        undo_log.commit(Position(cursor=7))
                finally:
                    finalize_transaction(store, undo_log, Cause.CYCLE)
        failed = disk.failed
        disk.fail_from_step(None)
        assert all(now in (OLD[name], NEW[name]) for name, now in read_contents(root).items()), step
        store = StateStore(store.paths)
        store.load()
        recover_transaction(store)
        assert (read_contents(root), read_cursor(root)) in ((OLD, 0), (NEW, 7)), step
        assert not (store.paths.undo_log.exists() or store.state.damaged_at), step
        cursors.append(read_cursor(root))
        if not failed:
            break
    assert len(cursors) > 20
    assert cursors == sorted(cursors) and {*cursors} == ({0, 7} if ending == "commit" else {0})


@pytest.mark.parametrize("fault", [errno.ENOSPC, None], ids=["full", "kill"])
@pytest.mark.parametrize("is_redo", [False, True], ids=["undo", "redo"])
def test_failing_each_write_of_an_undo_leaves_all_of_the_run_or_none(
    tmp_path, monkeypatch, fault, is_redo
):
    disk = Disk(monkeypatch)
    for step in count():
        store = make_store(root := tmp_path / str(step))
        undo_log = make_edits(store)
        undo_log.commit(Position(cursor=7))
        finalize_transaction(store, undo_log, None)
        if is_redo:
            apply_undo(store)
        disk.fail_from_step(step, fault)
        with suppress(OSError, sqlite3.Error, Killed):
            apply_undo(store, is_redo=is_redo)
        failed = disk.failed
        disk.fail_from_step(None)
        store = StateStore(store.paths)
        recover_transaction(store)
        assert read_contents(root) in (OLD, NEW), step
        with suppress(UndoRefusedError):
            apply_undo(store, is_redo=is_redo)
        assert (read_contents(root), read_cursor(root)) == (NEW if is_redo else OLD, 7), step
        assert not [path for path in root.rglob("*.tmp") if "diffs" not in path.parts], step
        if not failed:
            break
    assert step > 20


@pytest.mark.parametrize("fault", [errno.ENOSPC, None], ids=["full", "kill"])
def test_failing_each_write_of_a_requeue_appends_the_record_once(tmp_path, monkeypatch, fault):
    disk = Disk(monkeypatch)
    for step in count():
        store = make_store(root := tmp_path / str(step))
        (root / HISTORY).write_text('{"cursor": 1, "timestamp": "t", "content": "- A fact."}\n')
        disk.fail_from_step(step, fault)
        with suppress(OSError, Killed):
            requeue_run_records(store, {1})
        failed = disk.failed
        disk.fail_from_step(None)
        requeue_run_records(store, {1})
        assert [record.content for record in read_records(root / HISTORY)] == ["- A fact."] * 2
        if not failed:
            break
    assert step > 5


def test_an_edit_after_a_failed_rollback_is_kept_and_dreams_are_undone(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    undo_log = make_edits(store)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", lambda *_: os.stat("/nowhere/at/all"))  # noqa: PTH116
        finalize_transaction(store, undo_log, Cause.CYCLE)
    (tmp_path / "memory/MEMORY.md").write_bytes(NEW["memory/MEMORY.md"] + b"- by hand\n")
    recover_transaction(store)
    assert read_contents(tmp_path)["memory/MEMORY.md"] == OLD["memory/MEMORY.md"] + b"- by hand\n"


@pytest.mark.parametrize("damage", ["emptied", "log corrupt", "log cut", "log gone", "junk"])
def test_a_damaged_undo_log_is_an_error(tmp_path, damage):
    store = make_store(tmp_path)
    undo_log, main = make_edits(store), store.paths.undo_log
    left = {path: path.read_bytes() for path in main.parent.glob("journal*")}  # as after a kill
    undo_log.close()
    log = left[wal := Path(f"{main}-wal")]
    left |= {
        "emptied": {main: b""},
        "log corrupt": {wal: log[:-9000] + b"x" * 50 + log[-8950:]},
        "log cut": {wal: log[:-100]},
        "log gone": {wal: b""},
        "junk": {main: b"junk" * 999, wal: b"junk" * 999},
    }[damage]
    for path, content in left.items():
        path.write_bytes(content)
    recover_transaction(store)
    assert store.read().damaged_at
    assert "/dream-restore" in next(read_events(store.paths.events))["message"]


def test_a_line_that_someone_adds_elsewhere_does_not_stand_in_for_the_original():
    before, modified = b"# A\n- likes tea\n# B\n", b"# A\n# B\n"
    assert (
        revert_changes(before, modified, modified + b"- likes tea\n") == before + b"- likes tea\n"
    )
    assert revert_changes(before, modified, before + b"- more\n") == before + b"- more\n"


@given(rng=st.randoms(use_true_random=True))
def test_a_rollback_removes_dreams_lines_and_keeps_everyone_elses(tmp_path_factory, rng):
    tmp_path = tmp_path_factory.mktemp("rollback")
    path, database = tmp_path / "MEMORY.md", tmp_path / "state" / "journal"
    newline = rng.choice([b"\n", b"\r\n"])
    expected = [b"original \xff %d%b" % (n, newline) for n in range(8)]
    path.write_bytes(b"".join(expected))
    undo_log = UndoLog(database, tmp_path, UndoLogHeader(run="r", attempt=1, cursor=0))

    def edit_lines(author, step):
        lines = path.read_bytes().splitlines(keepends=True)
        if lines and rng.random() < 0.4:
            removed = lines.pop(rng.randrange(len(lines)))
            if author == b"chat" and removed in expected:
                expected.remove(removed)
        lines.insert(rng.randint(0, len(lines)), new := b"%b %d%b" % (author, step, newline))
        expected.extend([new] * (author == b"chat"))
        return b"".join(lines)

    for step in range(rng.randint(1, 12)):
        if rng.random() < 0.4:
            path.write_bytes(edit_lines(b"chat", step))
        content = edit_lines(b"dream", step)
        undo_log.log_before_image(path, lambda _, content=content: content)
        if (outcome := rng.random()) < 0.1:  # killed in mid-write
            path.write_bytes(content[: rng.randrange(len(content))])
            break
        path.write_bytes(content)
        if outcome < 0.2:  # killed right after it, and someone edits before the restart
            path.write_bytes(edit_lines(b"chat", 99))
            break
        undo_log.log_after_image(path, content)
    undo_log.close()
    with closing(UndoLog.open_existing(database, tmp_path)) as reopened:
        reopened.roll_back()
    assert sorted(path.read_bytes().splitlines(keepends=True)) == sorted(expected)
