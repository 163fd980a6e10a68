"""Undo reverts what it can match, reports the rest, and picks the right run."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanobot_dreamguard.admin.undo import apply_undo
from nanobot_dreamguard.admin.undo_target import UndoRefusedError
from nanobot_dreamguard.files import write_atomic
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.memory.merge import revert_changes
from nanobot_dreamguard.memory.notes import MEMORY
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import begin_transaction, finalize_transaction

BEFORE = "# Notes\n- Likes tea.\n- Café on Fridays.\n"
AFTER = "# Notes\n- Likes tea.\n- Lives on the far side of the moon.\n"


@pytest.fixture
def store(tmp_path):
    write_atomic(tmp_path / MEMORY, BEFORE.encode())
    return StateStore(StatePaths(tmp_path, tmp_path, "id"))


def commit_run(store, run_id, text, name=MEMORY):
    undo_log = begin_transaction(store, run_id, 1)
    undo_log.write(store.paths.workspace / name, lambda _: text.encode())
    undo_log.commit(Position(cursor=1))
    finalize_transaction(store, undo_log, None)
    return store.paths.workspace / name


@pytest.mark.parametrize(
    ("edited", "expected"),
    [
        (AFTER.replace("\n", "\r\n"), BEFORE.replace("\n", "\r\n")),
        ("\ufeff" + AFTER, "\ufeff" + BEFORE),
        (AFTER.replace(".\n", ".  \n"), BEFORE.replace("tea.", "tea.  ")),
        (AFTER.replace("- ", "* "), BEFORE.replace("- Likes", "* Likes")),
        ("- Lives on the far side of the moon.\n# Notes\n- Likes tea.\n", BEFORE),
        (AFTER.rstrip(), BEFORE),
        (AFTER + "- Mine.\n", BEFORE + "- Mine.\n"),
    ],
    ids=["CRLF", "BOM", "spaces", "bullets", "moved", "no final newline", "appended"],
)
def test_formatting_does_not_hide_a_note(store, edited, expected):
    path = commit_run(store, "a", AFTER)
    path.write_bytes(edited.encode())
    assert apply_undo(store).is_complete
    assert path.read_bytes().decode() == expected


@pytest.mark.parametrize("appended", ["- Mine.\n", "\n- Mine.\n"])
def test_an_append_after_a_last_line_without_a_newline_stays(store, appended):
    path = commit_run(store, "a", AFTER.rstrip())
    path.write_text(AFTER.rstrip() + appended)
    assert apply_undo(store).is_complete
    assert path.read_text() == BEFORE + "- Mine.\n"


def test_a_reworded_note_and_one_in_another_file_are_reported(store):
    path = commit_run(store, "a", AFTER + "- Owns a red canoe.\n")
    path.write_text(AFTER.replace("far side", "dark side") + "- Mine.\n")
    (store.paths.workspace / "USER.md").write_text("# User\n- Owns a red canoe.\n")
    result = apply_undo(store)
    assert sorted(result.leftovers) == [("USER.md", [2]), (MEMORY, [4])]
    assert f"{MEMORY}, line(s) 4" in result.format_message()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_in_another_encoding_is_reported_and_not_written(store, encoding):
    path = commit_run(store, "a", AFTER)
    path.write_bytes(content := (AFTER + "- Crème.\n").encode(encoding))
    assert apply_undo(store).leftovers == [(MEMORY, [])]
    assert path.read_bytes() == content


def test_a_new_skill_is_removed_even_after_a_change_of_line_endings(store):
    path = commit_run(store, "a", "---\nname: a\n---\nDo it.\n", "skills/a/SKILL.md")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert apply_undo(store).is_complete
    assert not path.parent.exists()


def test_the_default_run_depends_on_neither_ids_nor_modification_times(store):
    for run_id in ("c", "b", "a"):
        commit_run(store, run_id, f"- Note {run_id}.\n", f"memory/wiki/{run_id}.md")
    apply_undo(store, "c")
    for path in store.paths.diffs.glob("*.a"):
        os.utime(path, (0, 0))
    assert apply_undo(store).target.run_id == "a"
    apply_undo(store, "b")
    assert [apply_undo(store, is_redo=True).target.run_id for _ in range(3)] == ["b", "a", "c"]
    assert len(list((store.paths.workspace / "memory/wiki").iterdir())) == 3
    assert apply_undo(store).target.run_id == "a"


@pytest.mark.parametrize("damage", ["truncated", "emptied", "removed", "newer"])
def test_a_damaged_record_is_refused_and_the_run_before_it_stays(store, damage):
    commit_run(store, "a", AFTER)
    path = commit_run(store, "b", AFTER + "- More.\n")
    (entry,) = store.paths.diffs.glob("*.b/*")
    text = entry.read_text()
    entry.unlink()
    if damage != "removed":
        texts = {"truncated": text[:-9], "emptied": "", "newer": text.replace('"v":3', '"v":4')}
        entry.write_text(texts[damage])
    with pytest.raises(UndoRefusedError, match="run b cannot be read"):
        apply_undo(store)
    assert path.read_text() == AFTER + "- More.\n"


def test_an_undo_by_version_0_3_can_be_redone(store):
    fixture = Path(__file__).parents[1] / "v3"
    shutil.copytree(fixture / "guard/diffs", store.paths.diffs)
    shutil.copy(fixture / MEMORY, store.paths.workspace / MEMORY)
    result = apply_undo(store, is_redo=True)
    assert result.is_complete
    assert apply_undo(store, result.target.run_id).changes.dropped_notes == result.changes.new_notes


def test_copies_expire_after_30_days(store):
    for run_id in ("20200101-000000-aaaa", "99990101-000000-bbbb"):
        commit_run(store, run_id, f"- Note of {run_id}.\n")
        write_atomic(store.paths.get_discarded_directory(run_id, 1) / MEMORY, b"- Text.")
    store.paths.remove_expired_copies()
    names = [path.name for path in store.paths.path.glob("d*/*")]
    assert sorted(names) == ["2.99990101-000000-bbbb", "99990101-000000-bbbb.1"]


def test_a_replacement_is_retried_while_another_process_has_the_file_open(store, monkeypatch):
    errors = [PermissionError(errno.EACCES, "in use")] * 3
    replace_file = os.replace

    def replace_when_closed(*paths):
        if errors:
            raise errors.pop()
        replace_file(*paths)

    monkeypatch.setattr(os, "replace", replace_when_closed)
    assert commit_run(store, "a", AFTER).read_text() == AFTER


@given(rng=st.randoms(use_true_random=True))
def test_any_reformatting_leaves_exactly_the_original_notes(rng):
    original = [f"old {index}" for index in range(rng.randint(0, 12))]
    edited = rng.sample(original, rng.randint(0, len(original)))
    edited += [f"new {index}" for index in range(rng.randint(0, 5))]
    before, after = ("".join(f"- {note}\n" for note in notes) for notes in (original, edited))
    shuffled = rng.sample([*edited, "mine"], len(edited) + 1)
    lines = (
        rng.choice(["- ", "* ", "  + ", "1. "]) + note + " " * rng.randint(0, 2)
        for note in shuffled
    )
    current = rng.choice(["\n", "\r\n"]).join(lines)
    reverted = revert_changes(before.encode(), after.encode(), current.encode())
    notes = [line.split(maxsplit=1)[1].strip() for line in reverted.decode().splitlines()]
    assert sorted(notes) == sorted([*original, "mine"])
