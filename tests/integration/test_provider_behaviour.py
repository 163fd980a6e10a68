"""What providers really do, through a real gateway."""

import json
from itertools import cycle

import pytest

from nanobot_dreamguard.demo.model import build_usage
from nanobot_dreamguard.demo.scripts import (
    FACT,
    HISTORY,
    MEMORY,
    append_text,
    read_batch,
    read_file,
    save_facts,
    write_file,
)
from testbed.model import ScriptedReply, modify_reply
from testbed.scenarios import (
    SHORT_MEMORY,
    SKILL,
    alternate_two_reads,
    build_facts,
    reject_long_requests,
    reply_after_reading,
)


@pytest.mark.parametrize("wire_format", ["messages", "responses"])
def test_each_wire_format_has_loops_hints_healthy_runs_and_refusals(new_bot, wire_format):
    def heed_hint(dream):
        while not dream.is_hinted:
            yield read_file(HISTORY)
        yield append_text(MEMORY, "- Heeded.\n")

    def correct_write(dream):
        yield from read_batch(dream)
        yield write_file(MEMORY, "1| # Memory")
        assert "write refused" in dream.last
        yield append_text(MEMORY, "- Mended.\n")

    def reply_with_compaction(dream):
        yield modify_reply(read_file(SKILL), finish="compaction")
        yield from save_facts(dream)

    new_bot.use_wire_format(wire_format)
    new_bot.start()
    assert (new_bot.run_dream(alternate_two_reads)["cause"], new_bot.model.requests) == (
        "cycle",
        11,
    )
    assert new_bot.model.dreams[0].requests[0]["form"] == wire_format
    for script in (
        heed_hint,
        save_facts,
        correct_write,
        *[reply_with_compaction] * (wire_format == "responses"),
    ):
        new_bot.reset()
        finished = new_bot.run_dream(script)
        assert (finished["outcome"], finished["attempts"]) == ("completed", 1)
        assert new_bot.read(MEMORY).startswith(f"{SHORT_MEMORY}- ")


def test_the_hint_arrives_when_ids_are_reused(bot):
    bot.model.call_id = lambda: "call"
    bot.run_dream(lambda _: cycle([read_file(SKILL)]))
    assert bot.model.dreams[0].is_hinted


def test_the_hint_arrives_when_its_result_is_cut(new_bot):
    new_bot.defaults["maxToolResultChars"] = 100
    new_bot.save_config()
    new_bot.start()
    new_bot.run_dream(lambda _: cycle([write_file("notes/forbidden.md", "x")]))
    assert "Next step" in json.dumps(new_bot.model.dreams[0].requests[-1])


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("size", [1150, 2500], ids=["drops the task", "halves"])
def test_a_server_that_cuts_as_ollama_does_passes_no_record_that_it_cut(bot, size, cached):
    def generate_replies(dream):
        facts = yield from read_batch(dream)
        yield append_text(
            MEMORY, "- Confused.\n" if bot.model.cut else "".join(f"- {f}\n" for f in facts)
        )

    bot.set_history(build_facts(20, size))
    bot.model.window = 8192
    if cached:
        bot.model.usage = lambda n: {
            **build_usage(n),
            "prompt_tokens_details": {"cached_tokens": 900},
        }
    bot.run_dream(generate_replies)
    assert bot.read_events("aborted")[0]["cause"] == "prompt_cut"
    assert (bot.cursor, FACT.findall(bot.read(MEMORY))) == (20, build_facts(20))
    assert "cuts prompts to 8192 tokens" in bot.read_events("notice")[0]["message"]
    assert "OLLAMA_CONTEXT_LENGTH" in bot.get_status()[1]["warnings"][0]


@pytest.mark.parametrize("word", ["normal", "abgeschlossen"])
def test_a_providers_own_word_for_success_is_one(bot, word):
    finished = bot.run_dream(
        reply_after_reading(append_text(MEMORY, "- New.\n"), ScriptedReply("Done.", finish=word))
    )
    assert (finished["outcome"], finished["attempts"]) == ("completed", 1)


def test_a_network_error_as_a_finish_reason_is_an_outage(bot):
    assert (
        bot.run_dream(lambda _: [ScriptedReply("I", finish="network_error")])["cause"]
        == "provider_error"
    )


@pytest.mark.parametrize(
    "usage",
    [
        lambda tokens: None,
        lambda tokens: {**build_usage(tokens), "prompt_tokens_details": {"cached_tokens": 2048}},
        lambda tokens: build_usage(10),
    ],
    ids=["none", "cached", "made up"],
)
def test_cached_input_or_no_usage_is_not_a_cut_prompt(bot, usage):
    bot.set_history(build_facts(20, 900))
    bot.model.usage = usage
    finished = bot.run_dream(save_facts)
    assert (finished["outcome"], finished["attempts"]) == ("completed", 1)
    assert finished["tokens"] > 0


def test_too_long_in_words_that_we_do_not_know_is_split(bot):
    script = reject_long_requests("请求体超出上限")
    assert bot.run_dream(script)["outcome"] == "completed"
    assert (bot.read_events("retried")[0]["cause"], bot.model.probes) == ("rejected", 1)


def test_a_rejected_request_goes_to_the_rescue_preset(bot):
    bot.configure_guard(rescuePreset="strong")
    bot.run_dream(
        lambda dream: (
            save_facts(dream) if dream.model == "strong" else [ScriptedReply("No", status=400)]
        )
    )
    assert FACT.findall(bot.read(MEMORY)) == build_facts(3)
