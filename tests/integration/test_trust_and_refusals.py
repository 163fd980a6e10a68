"""A capable model never notices the guard, and a weak one cannot lose history."""

import json

import pytest

from nanobot_dreamguard.demo.model import build_usage
from nanobot_dreamguard.demo.scripts import (
    FACT,
    MEMORY,
    append_text,
    read_batch,
    save_facts,
    write_file,
)
from testbed.capable import CAPABLE_DREAMS, list_interventions, replay_dreams
from testbed.model import ScriptedReply, combine_calls
from testbed.scenarios import (
    INCAPABLE,
    PAGES,
    SHORT_MEMORY,
    TWELVE_NOTES,
    alternate_two_reads,
    build_facts,
    build_marked_facts,
    reply_after_reading,
    reread_while_possible,
)

TALK = INCAPABLE["reads, then talks"]


@pytest.mark.parametrize("name", CAPABLE_DREAMS)
def test_a_capable_dream_leaves_what_stock_leaves(bot, name):
    expected = replay_dreams(bot, CAPABLE_DREAMS[name], enabled=False)
    stock_requests = bot.model.requests
    assert replay_dreams(bot, CAPABLE_DREAMS[name]) == expected
    assert (list_interventions(bot), bot.model.requests) == ([], stock_requests)
    assert len(bot.model.evaluations) <= 1


def test_an_evaluation_is_logged_counted_shown_and_not_repeated(bot):
    bot.configure_guard(dailyTokens=10**6)
    finished = bot.run_dream(TALK)
    (evaluated,) = bot.read_events("evaluated")
    assert (evaluated["outcome"], evaluated["tokens"]) == (
        "passed",
        bot.model.evaluations[0].tokens,
    )
    status = bot.get_status()[1]
    assert status["daily_tokens"]["spent"] == finished["tokens"] + evaluated["tokens"]
    assert (status["evaluation"]["outcome"], status["healthy"]) == ("passed", True)
    assert "the model is trusted" in bot.run_cli("status").stdout
    for fact in build_marked_facts(4):
        bot.append_history(fact)
        assert bot.run_dream(TALK)["outcome"] == "completed"
    assert (len(bot.model.evaluations), bot.cursor) == (1, 7)


def test_a_model_that_fails_the_evaluation_waits_until_it_is_resumed(bot):
    bot.model.evaluation_script = TALK
    assert bot.run_dream(TALK)["cause"] == "nothing_saved"
    assert ([event["outcome"] for event in bot.read_events("evaluated")], bot.cursor) == (
        ["failed"],
        0,
    )
    assert json.loads(bot.run_cli("resume", "--json").stdout) == {"resumed": True}
    assert bot.run_dream(save_facts)["outcome"] == "completed"


def test_an_evaluation_that_cannot_finish_is_no_verdict(bot):
    bot.model.evaluation_script = lambda _: [ScriptedReply("No", status=401)]
    assert [bot.run_dream(TALK)["cause"] for _ in range(3)] == ["unverified"] * 3
    assert (len(bot.read_events("evaluated")), bot.cursor, bot.get_status()[1]["circuit"]) == (
        1,
        0,
        "closed",
    )


@pytest.mark.parametrize(("text", "cursor"), [("- One note.\n", 20), ("## A heading\n", 0)])
def test_one_addition_earns_no_trust_for_the_other_batches(bot, text, cursor):
    bot.distrust_model()
    bot.set_history(build_marked_facts(3))
    for _ in range(3):
        bot.run_dream(TALK)
    bot.set_history(build_marked_facts(1505))
    scripts = iter([reply_after_reading(append_text(MEMORY, text))])
    bot.run_dream(lambda dream: next(scripts, TALK)(dream))
    assert bot.cursor == cursor
    assert not any("recovered" in event["message"] for event in bot.read_events("notice"))


def test_trust_and_blame_go_to_the_model_that_answered(new_bot):
    def fail_over(dream):
        return [ScriptedReply("Down", status=503)] * 9 if dream.model == "weak" else TALK(dream)

    new_bot.defaults["fallbackModels"] = ["strong"]
    new_bot.save_config()
    new_bot.trust_model("weak")
    new_bot.model.evaluation_script = TALK
    new_bot.start()
    assert [new_bot.run_dream(fail_over)["cause"] for _ in range(3)] == ["nothing_saved"] * 3
    assert [event["model"] for event in new_bot.read_events("evaluated")] == ["strong"]
    assert {conversation.model for conversation in new_bot.model.evaluations} == {"strong"}
    assert (new_bot.cursor, new_bot.get_status()[1]["circuit"]) == (0, "closed")


def test_erasing_a_whole_profile_costs_a_trusted_model_one_turn(bot):
    bot.trust_model()
    erase = write_file("USER.md", "# User\n")
    assert bot.run_dream(reply_after_reading(erase, erase))["outcome"] == "completed"
    assert (bot.read("USER.md"), len(bot.read_events("write_refused"))) == ("# User\n", 1)


def test_a_refused_write_that_is_not_reworked_keeps_the_records_pending(bot):
    bot.trust_model()
    replies = (append_text("SOUL.md", "- Be kind.\n"), append_text(MEMORY, "4| - Likes jazz.\n"))
    assert (bot.run_dream(reply_after_reading(*replies))["cause"], bot.cursor) == ("refused", 0)


@pytest.mark.parametrize("note_count", [6, 12])
def test_a_new_fact_among_known_lines_is_saved(bot, note_count):
    bot.write(MEMORY, "".join(TWELVE_NOTES[:note_count]))
    bot.run_dream(reply_after_reading(append_text(MEMORY, "".join(TWELVE_NOTES[:6]) + "- New.\n")))
    assert (bot.read(MEMORY).endswith("- New.\n"), bot.cursor) == (True, 3)
    assert note_count > 6 or bot.read(MEMORY).count("amber") == 1


def test_a_vendor_key_is_redacted_and_the_other_facts_are_saved(bot):
    text = "- Wifi password: Bitwarden\n- IMEI: 490154203237518\n- Token: {}\n"

    def save_secret(dream):
        yield from read_batch(dream)
        yield append_text(MEMORY, text.format("ghp_" + "a1B2" * 9))
        assert "[redacted]" in dream.last

    assert bot.run_dream(save_secret)["outcome"] == "completed"
    assert bot.read(MEMORY) == SHORT_MEMORY + text.format("[redacted]")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_emptying_many_small_pages_needs_trust_and_gets_a_notice(bot, is_trusted):
    bot.trust_model() if is_trusted else bot.distrust_model()
    paths = [f"{PAGES}/{index}.md" for index in range(20)]
    for path in paths:
        bot.write(path, f"- First note of {path}.\n- Second note of {path}.\n")
    finished = bot.run_dream(
        reply_after_reading(combine_calls(*(write_file(p, "") for p in paths)))
    )
    assert finished.get("cause") == (None if is_trusted else "erased")
    assert [event["notes"] for event in bot.read_events("pruned")] == ([40] if is_trusted else [])
    assert ("removed 40 of the 40 notes" in bot.get_status()[1]["reason"]) is is_trusted


def test_a_model_that_rereads_while_it_can_saves_every_fact(bot):
    bot.set_history(build_facts(6))
    assert bot.run_dream(reread_while_possible)["outcome"] == "completed"
    assert (FACT.findall(bot.read(MEMORY)), bot.model.requests) == (build_facts(6), 8)


@pytest.mark.parametrize("round_requests", [1, 9], ids=["once", "always"])
def test_a_round_token_count_is_not_a_cut_prompt(bot, round_requests):
    counts = []

    def report_usage(tokens):
        counts.append(tokens)
        is_round = len(counts) <= round_requests and not bot.model.probes
        return build_usage(4096 * len(counts) // 4 + 3072 if is_round else tokens)

    bot.write(MEMORY, "- Пользователь живёт в Казани и любит чай.\n" * 200)
    bot.model.usage = report_usage
    finished = bot.run_dream(save_facts)
    assert (finished["outcome"], finished["attempts"]) == ("completed", 1)


def test_editing_the_dream_prompt_makes_an_open_circuit_half_open(bot):
    for _ in range(2):
        bot.run_dream(alternate_two_reads)
    assert bot.get_status()[1]["circuit"] == "open"
    bot.write("prompts/dream.md", "You are running Dream. Save the facts.\n")
    circuit = bot.get_status()[1]["circuit"]
    (bot.workspace / "prompts/dream.md").unlink()
    assert circuit == "half_open"


def test_a_skipped_record_stays_in_status_until_it_is_dismissed(bot):
    bot.run_cli("skip", "--yes")
    assert "1 record(s) were skipped" in bot.get_status()[1]["reason"]
    assert bot.run_cli("dismiss", input="n\n").returncode == 1
    assert json.loads(bot.run_cli("dismiss", "--yes", "--json").stdout) == {"records": 1}
    assert bot.get_status()[1]["healthy"]
