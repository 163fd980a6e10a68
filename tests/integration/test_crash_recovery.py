"""Kills, shutdowns and second processes."""

import resource
import threading

import pytest

from nanobot_dreamguard.demo.gateway import NANOBOT
from nanobot_dreamguard.demo.scripts import MEMORY, append_text, read_batch, save_facts
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.bot import Bot
from testbed.model import Model, ScriptedReply, combine_calls
from testbed.scenarios import (
    SHORT_MEMORY,
    alternate_two_reads,
    build_marked_facts,
    replace_text,
    write_skill,
)

# Dies as `kill -9` does, on entering or leaving one step. tests/quick/test_transaction.py tries
# every step.
KILLER = """
import os, pathlib
from nanobot_dreamguard.storage.undo_log import UndoLog

fuse = pathlib.Path.home() / "fuse"

def mortal(original):
    def wrapper(*args):
        for side in ("before", "after"):
            if fuse.exists() and fuse.read_text() == f"{side} {original.__name__}":
                fuse.unlink()
                os._exit(9)
            result = original(*args) if side == "before" else result
        return result
    return wrapper

UndoLog.commit = mortal(UndoLog.commit)
"""


def make_edits(dream):
    yield from read_batch(dream)
    yield combine_calls(append_text(MEMORY, "- New.\n"), write_skill("new"))


def test_a_kill_leaves_old_with_old_or_new_with_new(new_bot):
    new_bot.inject_code(KILLER)
    new_bot.set_history(build_marked_facts(3))
    new_bot.start()
    old = new_bot.read_memory_files()
    for moment, cursor in (("before commit", 0), ("after commit", 3)):
        (new_bot.home / "fuse").write_text(moment)
        new_bot.model.script = make_edits
        new_bot.send("/dream")
        assert new_bot.process.wait(60) == 9
        new_bot.kill()
        new_bot.start()
        assert (new_bot.cursor, new_bot.read_memory_files() == old) == (cursor, not cursor)
        assert not (new_bot.state_directory / "journal.sqlite3").exists()


def test_a_full_disk_during_the_rollback_loses_no_note(new_bot):
    bot = new_bot
    bot.start()
    notes = "".join(f"- Note {n}: something that is worth remembering.\n" for n in range(2500))
    bot.write(MEMORY, notes)
    unlimited = resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE)

    def generate_replies(dream):
        yield replace_text(MEMORY, "Note 7: something", "Note 7: nothing")
        resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
        yield from alternate_two_reads(dream)

    try:
        bot.model.script = generate_replies
        bot.send("/dream")  # nanobot cannot store its report either, so none comes
        assert bot.wait_until(lambda: bot.read_events("finished"))[0]["cause"] == "storage_error"
    finally:
        resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert bot.read(MEMORY).count("- Note") == 2500
    assert "Note 7: nothing" not in bot.read_git_history()
    bot.drain_messages()
    bot.run_dream(save_facts)
    assert bot.read(MEMORY).startswith(notes)


@pytest.fixture
def midway(new_bot):
    """A gateway whose Dream has edited memory and is waiting for the model."""
    waiting, new_bot.go_on = threading.Event(), threading.Event()

    def generate_replies(dream):
        yield from make_edits(dream)
        waiting.set()
        new_bot.go_on.wait(60)
        yield ScriptedReply("Done.")

    new_bot.model.script = generate_replies
    new_bot.start()
    new_bot.before = new_bot.read_memory_files()
    new_bot.send("/dream")
    assert waiting.wait(60)
    assert new_bot.receive_message().startswith("Dreaming")
    yield new_bot
    new_bot.go_on.set()


def test_a_shutdown_mid_run_rolls_back(midway):
    midway.process.terminate()
    midway.process.wait(60)
    assert (midway.read_memory_files(), midway.cursor) == (midway.before, 0)
    assert [event["outcome"] for event in midway.read_events("finished")] == ["cancelled"]
    assert "- New." not in midway.read_git_history()


def test_recovery_keeps_what_was_written_after_the_crash_even_with_the_guard_off(midway):
    midway.kill()
    midway.write(MEMORY, midway.read(MEMORY) + "- By hand.\n")
    midway.configure_guard(enabled=False)
    midway.start()
    assert midway.read(MEMORY) == SHORT_MEMORY + "- By hand.\n"
    assert not (midway.workspace / "skills/new").exists()
    assert [event["outcome"] for event in midway.read_events("finished")] == ["crashed"]


def test_an_emptied_undo_log_is_an_error_that_status_shows_until_resume(midway):
    midway.kill()
    (midway.state_directory / "journal.sqlite3").write_bytes(b"")
    midway.start()
    assert "/dream-restore" in midway.read_events("error")[0]["message"]
    midway.run_dream(save_facts)
    code, status = midway.get_status()
    assert (code, "/dream-restore" in status["problems"][0]) == (1, True)
    midway.run_cli("resume")
    assert midway.get_status()[0] == 0


def test_a_undo_log_older_than_the_cursor_is_not_undone(midway):
    midway.kill()
    midway.write("memory/.dream_cursor", "3")
    midway.start()
    assert "- New." in midway.read(MEMORY)
    assert "older than the cursor" in midway.read_events("error")[0]["message"]


def test_nanobot_agent_beside_a_live_dream_undoes_nothing_and_prints_nothing(midway):
    result = midway.run_python(*NANOBOT, "agent", "-m", "Hello")
    assert "Done." in result.stdout
    assert "dreamguard" not in result.stdout + result.stderr
    assert midway.get_status()[1]["running"]["turns"] >= 1
    assert midway.run_cli("skip", "--yes").returncode == 1
    midway.go_on.set()
    assert "completed" in midway.receive_message()
    assert (midway.read(MEMORY), midway.cursor) == (SHORT_MEMORY + "- New.\n", 3)


def test_a_second_gateway_on_the_workspace_neither_dreams_nor_commits(midway, tmp_path_factory):
    with Model() as model, Bot(tmp_path_factory.mktemp("other"), model) as other:
        other.defaults["workspace"] = str(midway.workspace)
        other.save_config()
        other.start()
        assert other.run_dream(save_facts)["cause"] == "busy"
        assert model.requests == 0
    assert "- New." not in midway.read_git_history()
    midway.go_on.set()
    assert "completed" in midway.receive_message()
    assert "- New." in midway.read_git_history()


def test_dream_guard_stop_aborts_and_rolls_back(midway):
    midway.send("/dream guard")
    assert "Running: " in midway.receive_message()
    midway.send("/dream guard stop")
    messages = midway.receive_message() + midway.receive_message()
    assert "Stopping Dream" in messages
    assert "an operator stopped it" in messages
    assert (midway.read_memory_files(), midway.cursor, len(midway.model.dreams)) == (
        midway.before,
        0,
        1,
    )
    assert midway.get_status()[0] == 0


def test_a_second_dream_in_the_same_gateway_never_overlaps_the_first(midway):
    midway.send("/dream")
    assert midway.receive_message().startswith("Dreaming")
    if not READS_HISTORY:  # 0.5.0 queues it behind its own lock
        assert "another Dream is busy" in midway.receive_message()
    assert "- New." not in midway.read_git_history()
    midway.go_on.set()
    midway.wait_until(lambda: midway.cursor == 3)
    assert len(midway.model.dreams) == 1
