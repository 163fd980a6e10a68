"""Rollbacks, retries and cursor repairs, through a real gateway."""

import json
import re
import stat
from collections import Counter
from itertools import cycle
from pathlib import Path

import pytest

from nanobot_dreamguard.demo.scripts import (
    FACT,
    HISTORY,
    MEMORY,
    append_text,
    call_tool,
    read_batch,
    read_file,
    save_facts,
    write_file,
)
from testbed.model import ScriptedReply, combine_calls, modify_reply
from testbed.scenarios import (
    PAGES,
    RUNAWAYS,
    SHORT_MEMORY,
    alternate_two_reads,
    build_facts,
    loop_on_large_batch,
    reject_long_requests,
    replace_text,
    reply_after_reading,
    wipe_and_loop,
)
from tests.conftest import reads_history


def list_saved_facts(bot):
    return Counter(FACT.findall(bot.read(MEMORY)))


def give_up(dream):
    yield from read_batch(dream)
    while not dream.is_hinted:
        yield read_file(MEMORY)
    yield ScriptedReply("I have saved everything.")


def revert_own_edit(dream):
    yield from read_batch(dream)
    while not dream.is_hinted:
        yield combine_calls(
            replace_text(MEMORY, "tea", "coffee"), replace_text(MEMORY, "coffee", "tea")
        )


BAD_ENDINGS = {
    "every write fails": (
        reply_after_reading(write_file(HISTORY, "[]"), replace_text(MEMORY, "no", "x")),
        "refused",
    ),
    "no such tool": (reply_after_reading(call_tool("remember", fact="x")), "refused"),
    "bad arguments": (reply_after_reading(call_tool("apply_patch", path=MEMORY)), "refused"),
    "cut off": (
        reply_after_reading(*[ScriptedReply("I will now", finish="length")] * 9),
        "cut_off",
    ),
    "a write cut off": (
        reply_after_reading(modify_reply(append_text(MEMORY, "x"), finish="length")),
        "cut_off",
    ),
    "cut off and continued": (
        reply_after_reading(ScriptedReply("I will", finish="length")),
        "cut_off",
    ),
    "a write as JSON text": (
        reply_after_reading(
            ScriptedReply('{"name": "write_file", "arguments": {"path": "USER.md"}}')
        ),
        "refused",
    ),
    "a write as tagged text": (
        reply_after_reading(
            ScriptedReply("<function=apply_patch>\n<parameter=edits>[]</parameter>")
        ),
        "refused",
    ),
    "gives up": (give_up, "gave_up"),
    "undoes itself": (revert_own_edit, "gave_up"),
    "says nothing": (reply_after_reading(*[ScriptedReply()] * 9), "gave_up"),
    "answers only without tools": (reply_after_reading(*[ScriptedReply()] * 9), "gave_up"),
    "an unknown finish reason": (
        reply_after_reading(
            append_text(MEMORY, "- New.\n"), ScriptedReply("I", finish="malformed_model_output")
        ),
        "unknown_ending",
    ),
    "out of context": (
        reply_after_reading(ScriptedReply("I", finish="model_context_window_exceeded")),
        "context_overflow",
    ),
}


@pytest.mark.parametrize("name", BAD_ENDINGS)
def test_a_bad_finish_reason_holds_the_cursor(bot, name):
    script, cause = BAD_ENDINGS[name]
    bot.trust_model()
    if name == "says nothing":  # nanobot's last try has no tools, and must get no answer either
        bot.model.without_tools = ScriptedReply()
    finished = bot.run_dream(script)
    assert (finished["outcome"], finished["cause"], bot.cursor) == ("failed", cause, 0)
    ended = bot.read_events("cursor_held") + bot.read_events("aborted")
    assert [event["cause"] for event in ended] == [cause, cause]


def test_a_retry_does_not_pay_for_a_reply_that_never_ends(bot):
    bot.run_dream(lambda _: [ScriptedReply("And", finish="length")] * 9)
    assert [dream.cost for dream in bot.model.dreams] == [4, 2]


@reads_history
@pytest.mark.parametrize("lines_read", [0, 2])
def test_unread_records_are_put_in_the_next_prompt(bot, lines_read):
    def skip_reading(dream):
        if lines_read and not FACT.search(dream.prompt):
            yield read_file(HISTORY, limit=lines_read)
        shown = dream.last if dream.requests[1:] else ""
        if facts := FACT.findall(dream.prompt + shown):
            yield append_text(MEMORY, "\n".join(facts))

    assert bot.run_dream(skip_reading)["outcome"] == "completed"
    (held,) = bot.read_events("cursor_held")
    assert (held["cause"], held["unread"]) == ("unread", 3 - lines_read)
    assert "did not read all of its records" in bot.model.dreams[1].prompt
    assert list_saved_facts(bot) == Counter(build_facts(3))


def test_discarded_edits_are_kept_privately_and_never_committed(bot):
    bot.run_dream(save_facts)
    bot.set_history(build_facts(6))
    bot.write(MEMORY, "\ufeff# Memory\r\n- The user likes tea.\r\n- café, no final newline")
    (bot.workspace / MEMORY).chmod(0o640)
    before = bot.read_memory_files()

    def generate_replies(dream):
        yield write_file(f"{PAGES}/new/page.md", "junk")
        yield from wipe_and_loop(dream)

    bot.run_dream(generate_replies)
    assert bot.read_memory_files() == before
    assert stat.S_IMODE((bot.workspace / MEMORY).stat().st_mode) == 0o640
    event = bot.read_events("rolled_back")[0]
    assert {*event["files"]} == {MEMORY, f"{PAGES}/new/page.md", "skills/half/deep/SKILL.md"}
    kept = Path(event["kept"])
    assert (kept / PAGES / "new/page.md").read_text() == "junk"
    assert not any(
        path.stat().st_mode & 0o077 for path in (kept, bot.state_directory, *kept.rglob("*"))
    )
    assert "junk" not in bot.read_git_history()


def test_someone_elses_edit_survives_the_rollback(bot):
    def generate_replies(dream):
        yield append_text(MEMORY, "- Junk one.\n")
        bot.write(MEMORY, bot.read(MEMORY) + "- Written by chat.\n")
        yield replace_text(MEMORY, "- The user likes tea.\n", "- Junk two.\n")
        bot.write(MEMORY, "Written by hand.\n" + bot.read(MEMORY))
        bot.write("SOUL.md", "Also by hand.\n")
        yield from alternate_two_reads(dream)

    bot.configure_guard(maxFailedAttempts=1)
    bot.run_dream(generate_replies)
    assert bot.read(MEMORY) == f"Written by hand.\n{SHORT_MEMORY}- Written by chat.\n"
    assert bot.read("SOUL.md") == "Also by hand.\n"
    assert bot.read_events("rolled_back")[0]["shared"] == [MEMORY]


@pytest.mark.parametrize(
    "failure",
    [
        ScriptedReply("No", status=429),
        ScriptedReply("No", status=500),
        ScriptedReply("I", drop=True),
    ],
)
def test_a_provider_error_rolls_back_without_a_retry(bot, failure):
    before = bot.read_memory_files()
    finished = bot.run_dream(lambda _: [append_text(MEMORY, "- Half done.\n"), *[failure] * 20])
    assert (finished["cause"], finished["attempts"]) == ("provider_error", 1)
    assert (bot.read_memory_files(), bot.cursor) == (before, 0)
    code, status = bot.get_status()
    assert (code, status["slice_records"]) == (1, None)


def test_a_providers_own_context_limit_shrinks_the_batch(bot):
    script = reject_long_requests("This model's maximum context length is 4096 tokens")
    assert bot.run_dream(script)["outcome"] == "completed"
    assert bot.read_events("retried")[0]["cause"] == "context_overflow"
    assert list_saved_facts(bot) == Counter(build_facts(3))


def test_the_rescue_preset_finishes_what_dreams_model_cannot(bot):
    bot.configure_guard(rescuePreset="strong")
    bot.run_dream(
        lambda dream: save_facts(dream) if dream.model == "strong" else alternate_two_reads(dream)
    )
    assert (bot.cursor, list_saved_facts(bot)) == (3, Counter(build_facts(3)))
    assert [dream.model for dream in bot.model.dreams[:2]] == ["weak", "strong"]


def test_a_batch_that_the_rescue_preset_finished_does_not_grow_the_weak_models(bot):
    bot.configure_guard(rescuePreset="strong")
    bot.set_history(build_facts(12))
    bot.run_dream(
        lambda dream: save_facts(dream) if dream.model == "strong" else alternate_two_reads(dream)
    )
    code, status = bot.get_status()
    assert (code, status["problems"], bot.cursor, status["slice_records"]) == (0, [], 12, 1)
    assert "rescue preset (strong) is doing the work" in status["warnings"][0]


def test_an_unknown_rescue_preset_is_reported_and_the_retry_goes_on(bot):
    bot.configure_guard(rescuePreset="stronk")
    assert bot.run_dream(alternate_two_reads)["attempts"] == 2
    assert "rescuePreset" in bot.read_events("error")[0]["message"]


def test_a_slow_model_gets_a_longer_timeout_and_the_same_batch(bot):
    def generate_replies(dream):
        yield modify_reply(read_file(MEMORY), think=1.3)
        yield from save_facts(dream)

    bot.configure_guard(stallMinutes=1 / 60)
    assert bot.run_dream(generate_replies)["outcome"] == "completed"
    assert bot.read_events("retried")[0]["records"] == 3
    assert (
        json.loads((bot.state_directory / "state.json").read_text())["own"]["pace"]["stalls"] == 1
    )


def test_records_that_arrive_during_a_run_wait_for_the_next(bot):
    def generate_replies(dream):
        bot.set_history(build_facts(5))
        return save_facts(dream) if len(bot.model.dreams) > 1 else alternate_two_reads(dream)

    bot.run_dream(generate_replies)
    assert (bot.cursor, list_saved_facts(bot)) == (3, Counter(build_facts(3)))


def encode_record(cursor, content):
    entry = {"cursor": cursor, "timestamp": "2027-01-01 10:00", "content": content}
    return json.dumps(entry, ensure_ascii=False).encode()


ONE, TWO, THREE = (encode_record(n * 10, fact) for n, fact in enumerate(build_facts(3), 1))
UNTIDY = {
    "blank and malformed": b'\n%b\n\n{"cursor":\n[]\n{"cursor": 15}\n%b\n \n%b' % (ONE, TWO, THREE),
    "CRLF": b"%b\r\n%b\r\n%b\r\n" % (ONE, TWO, THREE),
    "doubled CR": b"%b\r\r\n%b\r\r\n%b\r\r\n" % (ONE, TWO, THREE),
    "BOM": b"\xef\xbb\xbf%b\n%b\n%b\n" % (ONE, TWO, THREE),
    "U+2028": b"\n".join([ONE, encode_record(20, f"a\u2028\u2028b\x85{build_facts(2)[1]}"), THREE]),
    "out of order": b"\n".join([TWO, ONE, THREE]),
    "shared cursor": b"\n".join([ONE, encode_record(10, build_facts(2)[1]), THREE]),
    "glued": ONE + b"\n" + TWO + THREE + b"\n",
    "glued to a torn line": b'%b\n{"cursor": 15, "time%b\n%b\n' % (ONE, TWO, THREE),
    "huge record": b"\n".join(
        [ONE, encode_record(20, "word " * 60_000 + build_facts(2)[1]), THREE]
    ),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_irregular_history_is_saved_whole_in_one_run(bot, name):
    (bot.workspace / HISTORY).write_bytes(UNTIDY[name])
    assert bot.run_dream(save_facts)["outcome"] == "completed"
    assert (bot.cursor, list_saved_facts(bot)) == (30, Counter(build_facts(3)))


def test_history_with_a_torn_character_does_not_block_dream(scheduled_bot):
    (scheduled_bot.workspace / HISTORY).write_bytes(b'%b\n{"content": "\xe8\x8c\n%b\n' % (ONE, TWO))
    scheduled_bot.wait_until(lambda: scheduled_bot.cursor == 20)
    assert list_saved_facts(scheduled_bot) == Counter(build_facts(2))


def test_a_record_taken_in_parts_resumes_where_it_stopped(bot):
    bot.set_history(
        ["".join(" filler" * 9000 + " " + fact.replace(" ", "_") for fact in build_facts(4))]
    )
    parts = []

    def generate_replies(dream):
        if "filler" in dream.prompt:
            parts.append(dream.prompt)
            if len(parts) == 2:
                yield ScriptedReply("No", status=401)
            yield append_text(MEMORY, "\n".join(re.findall(r"Fact_\d", dream.prompt)) or "-")

    assert (bot.run_dream(generate_replies)["outcome"], bot.cursor) == ("partial", 0)
    assert (bot.run_dream(generate_replies)["outcome"], bot.cursor) == ("completed", 1)
    assert re.findall(r"Fact_\d", bot.read(MEMORY)) == [f"Fact_{n}" for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("copes_with", [8, 1])
def test_a_model_that_needs_small_batches_drains_its_backlog_itself(scheduled_bot, copes_with):
    scheduled_bot.model.script = lambda dream: loop_on_large_batch(dream, copes_with)
    scheduled_bot.append_history(*build_facts(records := 7 * copes_with + 1))
    scheduled_bot.wait_until(lambda: scheduled_bot.cursor == records)
    assert len(scheduled_bot.read_events("finished")) < 8
    assert list_saved_facts(scheduled_bot) == Counter(build_facts(records))


def test_a_cursor_beyond_the_history_is_set_back(bot):
    bot.write("memory/.dream_cursor", "500")
    code, status = bot.get_status()
    assert (code, "beyond the last record" in status["problems"][0]) == (1, True)
    bot.run_dream(save_facts)
    assert (bot.cursor, list_saved_facts(bot)) == (3, Counter(build_facts(3)))
    assert [(e["was"], e["cursor"]) for e in bot.read_events("cursor_reset")] == [(500, 0)]


def test_an_emptied_cursor_is_restored(bot):
    bot.run_dream(save_facts)
    bot.write("memory/.dream_cursor", "")
    bot.set_history(build_facts(4))
    bot.run_dream(save_facts)
    assert (bot.cursor, list_saved_facts(bot)) == (4, Counter(build_facts(4)))


@reads_history
def test_restoring_the_first_dream_makes_its_records_pending_again(new_bot):
    (new_bot.workspace / "memory/.dream_cursor").unlink()
    new_bot.start()
    new_bot.run_dream(save_facts)
    new_bot.send(f"/dream-restore {re.search('commit ([0-9a-f]+)', new_bot.report)[1]}")
    new_bot.receive_message()
    assert (new_bot.read("memory/.dream_cursor"), list_saved_facts(new_bot)) == ("", Counter())
    new_bot.run_dream(save_facts)
    assert (new_bot.cursor, list_saved_facts(new_bot)) == (3, Counter(build_facts(3)))


def test_turning_dream_off_keeps_held_records_and_skips_those_written_while_off(new_bot):
    new_bot.start()
    new_bot.run_dream(alternate_two_reads)
    new_bot.defaults["dream"]["enabled"] = False
    new_bot.save_config()
    for records in (3, 5):
        new_bot.stop()
        new_bot.set_history(build_facts(records))
        new_bot.start()
    assert new_bot.get_status()[1]["pending"] == 3
    new_bot.run_dream(save_facts)
    assert (new_bot.cursor, list_saved_facts(new_bot)) == (5, Counter(build_facts(3)))


def test_a_memory_file_that_is_not_utf8_is_named(bot):
    (bot.workspace / MEMORY).write_bytes(b"# Memory\n- caf\xe9\n")
    bot.model.script = save_facts
    bot.send("/dream")
    bot.wait_until(lambda: bot.read_events("finished"))
    assert (bot.read_events("finished")[0]["cause"], bot.cursor) == ("not_utf8", 0)
    assert bot.read_events("error")[0]["path"] == MEMORY
    assert "memory/MEMORY.md is not UTF-8 at line 2" in bot.get_status()[1]["problems"][0]
    while not bot.receive_message().startswith("Dream "):
        pass


def test_damaged_state_is_reported_and_set_aside(bot):
    for name in ("state.json", "journal.sqlite3", "running.json"):
        (bot.state_directory / name).write_bytes(b"\xff not what it was" * 99)
    assert bot.get_status()[1]["warnings"]
    assert bot.run_dream(save_facts)["outcome"] == "completed"
    assert {path.name for path in bot.state_directory.glob("damaged/*/*")} == {
        "state.json",
        "journal.sqlite3",
    }
    assert len(bot.read_events("error")) == 2


def test_a_undo_log_that_cannot_be_written_stops_the_attempt_before_the_edit(bot):
    def generate_replies(dream):
        (bot.state_directory / "journal.sqlite3").mkdir()
        yield from RUNAWAYS["duplicate append"][0](dream)

    written = (bot.workspace / MEMORY).stat().st_mtime_ns
    assert bot.run_dream(generate_replies)["cause"] == "storage_error"
    assert (bot.workspace / MEMORY).stat().st_mtime_ns == written
    assert (bot.model.requests, bot.cursor) == (1, 0)


def test_odd_paths_are_the_models_fault_not_a_storage_error(bot):
    paths = [
        "skills/" + "".join(map(str, range(1500))),
        "skills/a\0b",
        "skills",
        f"{MEMORY}/x",
        "~nobody-here/x",
    ]
    before = bot.read_memory_files()
    assert (
        bot.run_dream(lambda _: cycle(write_file(path, "x") for path in paths))["cause"]
        == "error_streak"
    )
    assert bot.read_memory_files() == before


def test_the_rollback_goes_ahead_when_its_copies_cannot_be_kept(bot):
    memory = bot.workspace / MEMORY

    def generate_replies(dream):
        yield combine_calls(
            append_text(MEMORY, "- Junk.\n"), write_file("skills/a/SKILL.md", "Junk.")
        )
        (bot.state_directory / "discarded").write_text("a file where a directory belongs")
        yield from alternate_two_reads(dream)

    assert bot.run_dream(generate_replies)["cause"] == "cycle"
    assert (memory.read_text(), (bot.workspace / "skills/a").exists()) == (SHORT_MEMORY, False)


def test_a_window_too_small_for_any_batch_holds_the_cursor(new_bot):
    bot = new_bot
    bot.defaults.update(contextWindowTokens=4000, maxTokens=1000)
    bot.save_config()
    bot.start()
    finished = bot.run_dream(save_facts)
    assert (finished["cause"], finished["attempts"], bot.cursor) == ("context_overflow", 2, 0)


def test_a_run_that_only_talks_of_tools_or_saves_before_its_cut_off_is_complete(bot):
    bot.trust_model()
    conversation = ScriptedReply(
        "Nothing here is lasting, so I did not use apply_patch on any path."
    )
    assert bot.run_dream(reply_after_reading(conversation))["outcome"] == "completed"
    bot.reset()
    saves = reply_after_reading(
        append_text(MEMORY, "- New.\n"), ScriptedReply("I saved", finish="length")
    )
    assert bot.run_dream(saves)["outcome"] == "completed"
