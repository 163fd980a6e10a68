"""One budget covers all unattended work, and never drops a reminder."""

import json
import re
import time

import pytest

from nanobot_dreamguard.demo.model import build_usage
from nanobot_dreamguard.demo.scripts import MEMORY, append_text, read_file, save_facts
from nanobot_dreamguard.pricing import format_dollars
from testbed.jobs import (
    RUNAWAY_JOBS,
    count_job_requests,
    enable_heartbeat,
    schedule_job,
    spawn_subagent,
)
from testbed.model import ScriptedReply, modify_reply
from testbed.scenarios import NOTES, reply_after_reading


def exhaust_budget(bot, **settings):
    bot.configure_guard(dailyTokens=100, **settings)
    bot.run_dream(save_facts)


@pytest.mark.parametrize("watch", [[], ["cron"]])
def test_a_reminder_is_delivered_when_the_budget_is_spent(bot, watch):
    exhaust_budget(bot, watch=watch)
    chat = bot.open_chat()
    schedule_job(bot, chat, lambda _: [read_file(NOTES[0]), ScriptedReply("Pay VAT.")])
    assert chat.receive_message() == "Pay VAT."


@pytest.mark.parametrize(("watch", "request_count"), [([], 6), (["cron"], 3)])
def test_over_budget_a_looping_job_gets_the_strict_limit_or_three_requests(
    bot, watch, request_count
):
    exhaust_budget(bot, watch=watch)
    chat = bot.open_chat()
    schedule_job(bot, chat, RUNAWAY_JOBS["same read"])
    assert chat.receive_message().startswith("Out of turns.")
    assert count_job_requests(bot) == request_count


def test_a_chain_of_different_subagents_is_counted_and_ends_at_the_budget(bot):
    def spawn_another(conversation):
        if conversation.prompt.startswith("Subtask"):
            return [ScriptedReply("Report.")]
        return [spawn_subagent(f"Subtask {time.time_ns()}"), ScriptedReply("Started.")]

    bot.configure_guard(dailyTokens=100_000)
    chat = bot.open_chat()
    schedule_job(bot, chat, spawn_another)
    assert bot.wait_until(lambda: bot.read_events("aborted"))[0]["cause"] == "daily_budget"
    time.sleep(1)
    rows = [json.loads(line) for line in bot.run_cli("usage", "--json").stdout.splitlines()]
    own_rows = [row for row in rows if row.get("name") == "Ticker"]
    assert {row["part"] for row in own_rows} == {"run", "subagent"}
    assert sum(row["requests"] for row in own_rows) == count_job_requests(bot) < 25


def test_the_heartbeat_is_billed_with_all_that_it_causes_and_slows_at_80_percent(new_bot):
    enable_heartbeat(new_bot)
    new_bot.config["agents"]["defaults"]["model"] = "claude-opus-4-5"
    new_bot.inject_code(
        "from nanobot.agent.autocompact import AutoCompact\n"
        "AutoCompact._is_expired = lambda *_, **__: True"
    )
    new_bot.defaults["idleCompactCheckIntervalSeconds"] = 0
    new_bot.configure_guard(dailyTokens=10**7)
    new_bot.start()
    new_bot.open_chat().ask("Hello")

    def list_parts():
        rows = map(json.loads, new_bot.run_cli("usage", "--json").stdout.splitlines())
        return {row["part"] for row in rows if row.get("job") == "heartbeat"}

    new_bot.wait_until(lambda: list_parts() == {"run", "evaluator", "summary"})
    new_bot.configure_guard(dailyTokens=new_bot.get_status()[1]["daily_tokens"]["spent"] + 1)
    new_bot.wait_until(lambda: len(new_bot.read_events("deferred")) > 1)
    request_count = len(new_bot.model.raw_requests)
    new_bot.wait_until(lambda: len(new_bot.read_events("deferred")) > 3)
    assert len(new_bot.model.raw_requests) == request_count

    status = new_bot.get_status()[1]
    assert "gateway.heartbeat.intervalS" in status["largest_cost"]
    assert (
        f"{format_dollars(status['last_7_days']['cost'])} (an estimate)"
        in new_bot.run_cli("status").stdout
    )
    text = new_bot.run_cli("usage").stdout
    assert re.search(r"the heartbeat .*\n(  (run|summary|evaluator) .*\n){3}", text)
    assert "A month at this rate (an estimate)" in text


def test_80_and_100_percent_each_get_one_notice(new_bot):
    new_bot.configure_guard(dailyTokens=10**5, dailyCost=5)
    new_bot.start()
    for tokens in (81_000, 1000, 30_000, 1000):
        new_bot.append_history("- [durable] More.")
        reply = modify_reply(append_text(MEMORY, f"- {time.time_ns()}\n"), tokens=tokens)
        new_bot.model.usage = lambda count, tokens=tokens: build_usage(
            count if count == tokens else 1
        )
        new_bot.run_dream(reply_after_reading(reply))
    unpriced, low, spent = sorted(event["message"] for event in new_bot.read_events("notice"))
    assert "No price is known for weak" in unpriced
    assert "80%" in low
    assert "is spent" in spent
    assert new_bot.read_events("finished")[-1]["outcome"] == "deferred"
    assert "/dream" not in " ".join(new_bot.get_status()[1]["warnings"])
