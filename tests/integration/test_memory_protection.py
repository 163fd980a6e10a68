"""Damaging writes are refused or rolled back, through a real gateway."""

import json

import pytest

from nanobot_dreamguard.demo.scripts import MEMORY, append_text, call_tool, read_batch, write_file
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.model import ScriptedReply
from testbed.scenarios import (
    DAMAGING,
    FULL_MEMORY,
    PAGES,
    SHORT_MEMORY,
    TWELVE_NOTES,
    alternate_two_reads,
    build_marked_facts,
    replace_text,
    reply_after_reading,
    write_skill,
)


@pytest.mark.parametrize("name", DAMAGING)
def test_a_damaging_run_leaves_no_damage(bot, name):
    script, answer = DAMAGING[name]
    bot.distrust_model()
    bot.write(MEMORY, memory := getattr(script, "memory", FULL_MEMORY))
    before = bot.read_memory_files()
    bot.run_dream(script)
    bot.write(MEMORY, bot.read(MEMORY).replace("!\n", ".\n"))  # a harmless rewording may stand
    assert (bot.read_memory_files(), bot.read(MEMORY)) == (before, memory)
    first = next(e for e in bot.read_events() if e["event"].endswith(("refused", "held")))
    assert first.get("reason", first.get("cause")) == answer


def test_the_refusal_of_a_skill_names_the_colon(bot):
    def generate_replies(dream):
        yield from read_batch(dream)
        yield write_file(
            "skills/a/SKILL.md", "---\nname: a\ndescription: Use for: taxes\n---\nStep.\n"
        )
        assert "colon" in dream.last
        yield write_skill("a")

    assert bot.run_dream(generate_replies)["outcome"] == "completed"


def test_a_large_deletion_gets_one_notice_a_day_and_can_be_undone(bot):
    bot.write(MEMORY, FULL_MEMORY)
    before = bot.read_memory_files()
    edits = (
        replace_text(MEMORY, "".join(TWELVE_NOTES[:5]), ""),
        write_skill("new"),
        write_file(f"{PAGES}/a.md", "A.\n"),
    )
    run = bot.run_dream(reply_after_reading(*edits))["run"]
    bot.append_history("- [permanent] More.")
    bot.run_dream(reply_after_reading(replace_text("SOUL.md", "Be brief.", "Be long.")))
    (notice,) = bot.read_events("notice")
    assert "5 of the 12 notes" in notice["message"] and f"undo {run}" in notice["message"]
    assert len(bot.read_events("pruned")) == 2 and "amber" not in json.dumps(bot.read_events())

    bot.send("/dream guard undo")
    assert bot.receive_message().startswith("Undid run")
    assert bot.run_cli("undo", run, input="n\n").returncode == 1
    assert bot.run_cli("undo", run, "--yes").returncode == 0
    files = {
        path: content for path, content in bot.read_memory_files().items() if content is not None
    }
    assert (files, bot.cursor) == ({p: c for p, c in before.items() if c is not None}, 4)
    assert "undone already" in bot.run_cli("undo", "--yes").stdout


def test_diff_shows_what_was_kept_and_rolled_back_as_text(bot):
    def generate_replies(dream):
        yield from read_batch(dream)
        yield append_text(MEMORY, f"- \x1b[2J[red]Try {len(bot.model.dreams)}\n")
        if len(bot.model.dreams) == 1:
            yield from alternate_two_reads(dream)

    bot.set_history(build_marked_facts(1))
    run = bot.run_dream(generate_replies)["run"]
    bot.append_history("- [ephemeral] Nothing.")
    unchanged_run = bot.run_dream(reply_after_reading())["run"]
    text = bot.run_cli("diff").stdout
    parts = ("rolled back (cycle)", r"+- \x1b[2J[red]Try 1", ": kept", "Try 2")
    assert [*map(text.index, parts)] == sorted(map(text.index, parts))
    assert bot.run_cli("diff", run[-4:]).stdout == text
    assert "No changes" in bot.run_cli("diff", unchanged_run).stderr


def test_a_good_model_puts_a_refused_write_right_in_one_turn(bot):
    def generate_replies(dream):
        facts = "".join(f"- {fact}\n" for fact in (yield from read_batch(dream)))
        yield write_file(MEMORY, facts)
        assert dream.last.startswith("Error") and 'action "add"' in dream.last
        assert bot.read(MEMORY) == FULL_MEMORY
        yield append_text(MEMORY, facts)

    bot.write(MEMORY, FULL_MEMORY)
    finished = bot.run_dream(generate_replies)
    figures = [finished[key] for key in ("attempts", "notes_added", "notes_removed")]
    assert figures == [1, 3, 0]


def test_pruning_correcting_and_moving_pass_untouched(bot):
    bot.write(MEMORY, FULL_MEMORY)
    script = reply_after_reading(
        replace_text(MEMORY, TWELVE_NOTES[0], ""),
        replace_text(MEMORY, TWELVE_NOTES[1], "- Nobody runs it now.\n"),
        append_text("USER.md", "".join(TWELVE_NOTES[4:])),
        write_file(
            MEMORY, "# Memory\n\n- Nobody runs it now.\n" + TWELVE_NOTES[3] + TWELVE_NOTES[2]
        ),
    )
    finished = bot.run_dream(script)
    assert (finished["attempts"], finished["notes_added"], finished["notes_removed"]) == (1, 1, 2)
    assert not bot.read_events("write_refused")


@pytest.mark.skipif(READS_HISTORY, reason="only 0.3.5 has edit_file")
def test_a_loose_match_cannot_get_a_wipe_past_the_guard(bot):
    bot.distrust_model()
    bot.write(MEMORY, FULL_MEMORY)
    args = {
        "path": MEMORY,
        "old_text": "".join(f"  {note}" for note in TWELVE_NOTES),
        "new_text": "- X",
    }
    assert (
        bot.run_dream(reply_after_reading(ScriptedReply(calls=(("edit_file", args),))))["cause"]
        == "erased"
    )
    assert bot.read(MEMORY) == FULL_MEMORY


def test_a_key_that_nanobot_ignores_does_not_turn_a_patch_into_an_overwrite(bot):
    edit = {"path": MEMORY, "action": "add", "new_text": "- New.\n", "content": "- New.\n"}
    assert (
        bot.run_dream(reply_after_reading(call_tool("apply_patch", edits=[edit])))["outcome"]
        == "completed"
    )
    assert bot.read(MEMORY).startswith(f"{SHORT_MEMORY}- New.\n")
    assert bot.read_events("write_refused") == []
