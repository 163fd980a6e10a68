"""`undo`, `redo` and `purge` through a real gateway."""

import json

from nanobot_dreamguard.demo.scripts import FACT, MEMORY, save_facts

KILL_UNDO = """
import os
from nanobot_dreamguard.storage.undo_log import UndoLog
UndoLog.commit = lambda *_: os._exit(9)
"""


def test_undo_shows_the_notes_and_records_before_it_asks(bot):
    bot.run_dream(save_facts)
    prompt = bot.run_cli("undo", input="n\n").stderr
    assert f"- {MEMORY}: Fact 2: item 2 is noted." in prompt
    assert "3 note(s) removed and 0 restored" in prompt
    assert "3 record(s) (1 to 3)" in prompt
    assert len(FACT.findall(bot.read(MEMORY))) == 3


def test_chat_gives_the_counts_and_an_undo_can_be_reversed(bot):
    before = bot.read_memory_files()
    bot.run_dream(save_facts)
    after = bot.read_memory_files()
    chat = bot.open_chat()
    answer = chat.ask("/dream guard undo")
    assert "3 note(s) removed" in answer
    assert "3 record(s)" in answer
    assert bot.read_memory_files() == before
    assert "3 restored" in chat.ask("/dream guard redo")
    assert bot.read_memory_files() == after


def test_undo_with_requeue_hands_the_records_back_once(bot):
    bot.run_dream(save_facts)
    outputs = [bot.run_cli("undo", "--requeue", "--yes", "--json").stdout for _ in range(2)]
    assert [json.loads(output)["requeued"] for output in outputs] == [3, 0]
    bot.run_dream(save_facts)
    assert (len(FACT.findall(bot.read(MEMORY))), bot.cursor) == (3, 6)


def test_a_leftover_line_is_named_and_the_exit_code_is_1(bot):
    bot.run_dream(save_facts)
    bot.write(MEMORY, bot.read(MEMORY).replace("item 2 is noted", "item 2 is well noted"))
    result = bot.run_cli("undo", "--yes", "--json")
    (leftover,) = json.loads(result.stdout)["left"]
    assert "well noted" in bot.read(leftover["path"]).splitlines()[leftover["lines"][0] - 1]
    assert result.returncode == 1


def test_an_idle_dream_recovers_a_killed_undo_before_nanobot_commits(new_bot):
    new_bot.start()
    new_bot.run_dream(save_facts)
    after = new_bot.read_memory_files()
    new_bot.inject_code(KILL_UNDO)
    assert new_bot.run_command("undo", "--yes").returncode == 9
    assert new_bot.read_memory_files() != after
    new_bot.run_dream(save_facts)
    assert new_bot.read_memory_files() == after


def test_purge_leaves_no_memory_text_in_the_state_directory(bot):
    bot.run_dream(save_facts)
    assert bot.run_cli("purge", "--yes").returncode == 0
    assert not list(bot.state_directory.glob("d*/*"))
    assert "nothing to undo" in bot.run_cli("undo", "--yes").stdout
