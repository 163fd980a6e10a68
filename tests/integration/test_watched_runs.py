"""The kinds of run in `watch` get the strict limit."""

import json
import time
from itertools import count, cycle

import pytest

from nanobot_dreamguard.demo.scripts import (
    MEMORY,
    append_text,
    call_tool,
    read_batch,
    read_file,
    save_facts,
)
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.model import ScriptedReply, combine_calls, modify_reply
from testbed.scenarios import NOTES, SHORT_MEMORY


def run_shell(command):
    return call_tool("exec", command=command)


LOOPS = {
    "one command": (lambda _: cycle([run_shell("echo hunter2")]), 10),
    "a noisy failure": (lambda _: cycle([run_shell("date +%T.%N; echo No route; exit 1")]), 10),
    "a cycle of three": (lambda _: cycle(run_shell(f"echo {n}") for n in range(3)), 12),
}


def send_message(bot, text):
    bot.send(text)
    return bot.receive_message()


def count_requests(bot, words):
    return [
        chat for chat in bot.model.chats if words in chat.prompt and chat.requests[0].get("tools")
    ]


@pytest.mark.parametrize("name", LOOPS)
def test_a_looping_chat_is_hinted_then_stopped_and_goes_on(bot, name):
    bot.configure_guard(watch=["chat"])
    bot.model.chat_script, limit = LOOPS[name]
    assert send_message(bot, "Begin").startswith("Out of turns.\n\nI stopped because")
    (chat,) = count_requests(bot, "Begin")
    hint = chat.last[chat.last.index("[dreamguard]") :]
    assert chat.cost <= limit and "memory" not in hint.lower()
    assert [(e["kind"], e["tool"]) for e in bot.read_events("aborted")] == [("chat", "exec")]
    assert "hunter2" not in json.dumps(bot.read_events())
    bot.model.chat_script = lambda _: [ScriptedReply("Still here.")]
    assert send_message(bot, "And now?") == "Still here."


@pytest.mark.parametrize(
    "settings", [{}, {"watch": ["cron"]}, {"watch": "chat", "mode": "observe"}]
)
def test_a_run_that_is_not_watched_or_only_observed_passes_through(bot, settings):
    bot.configure_guard(**settings)
    bot.model.chat_script = lambda _: [read_file(NOTES[0])] * 15
    assert send_message(bot, "Pass") == "Done."
    assert not count_requests(bot, "Pass")[0].is_hinted
    assert len(bot.read_events("warned")) == 2 * ("mode" in settings)


def test_a_goal_that_loops_is_stopped_in_a_streaming_chat(new_bot):
    def generate_replies(chat):
        if len(new_bot.model.chats) == 1:
            yield call_tool("create_goal", objective="Finish it")
        yield ScriptedReply("Working on it.")

    new_bot.config["channels"]["websocket"]["streaming"] = True
    new_bot.configure_guard(watch=["chat"])
    new_bot.model.chat_script = generate_replies
    new_bot.start()
    new_bot.send("/goal Finish it")
    while "I stopped because" not in new_bot._chat.recv(30):
        pass
    assert sum(chat.cost for chat in new_bot.model.chats) <= 10
    assert any(chat.is_hinted for chat in new_bot.model.chats)


def test_slow_polling_is_never_stopped(bot):
    def generate_replies(_):
        for n in range(12):
            bot.write("progress.txt", f"{n // 2}%\n")
            yield read_file("progress.txt")
        yield from [call_tool("list_exec_sessions")] * 12
        yield from (run_shell(f"true {n}") for n in range(12))
        yield from (run_shell(f"grep -q {n}x /dev/null") for n in range(12))
        yield run_shell("sleep 1.5")

    bot.configure_guard(watch=["chat"], stallMinutes=1.2 / 60)
    bot.model.chat_script = generate_replies
    assert send_message(bot, "Wait for it") == "Done."
    assert not bot.read_events("warned")


def test_looping_subagents_fail_side_by_side(bot):
    loop, limit = LOOPS["a cycle of three"]

    def spawn_task(task):
        return (
            call_tool("subagent", action="create", task=task)
            if READS_HISTORY
            else call_tool("spawn", task=task)
        )

    def generate_replies(chat):
        if chat.prompt.startswith("Task"):
            return loop(chat)
        both = combine_calls(spawn_task("Task one"), spawn_task("Task two"))
        return [both] if chat.prompt.startswith("Delegate") else []

    bot.configure_guard(watch=["subagent", "chat"])
    bot.model.chat_script = generate_replies
    bot.send("/new")
    bot.receive_message()
    bot.send("Delegate")
    bot.wait_until(lambda: len(bot.read_events("aborted")) == 2)
    bot.wait_until(
        lambda: (
            json.dumps(bot.model.chats[-1:] and bot.model.chats[-1].requests).count(
                "dreamguard stopped this"
            )
            > 1
        )
    )
    assert [event["kind"] for event in bot.read_events("aborted")] == ["subagent"] * 2
    costs = [chat.cost for chat in bot.model.chats if chat.prompt.startswith("Task")]
    assert costs[0] == costs[1] <= limit
    assert "completed successfully" not in json.dumps(bot.model.chats[-1].requests[-1])
    bot.drain_messages()


def test_daily_tokens_stops_dream_across_a_restart_and_never_chat(new_bot):
    def generate_replies(dream):
        yield from read_batch(dream)
        yield from (modify_reply(append_text(MEMORY, f"- {n}\n"), tokens=20_000) for n in count())

    new_bot.configure_guard(dailyTokens=50_000, watch=["chat"])
    new_bot.start()
    finished = new_bot.run_dream(generate_replies)
    assert (finished["cause"], new_bot.read(MEMORY), new_bot.cursor) == (
        "daily_budget",
        SHORT_MEMORY,
        0,
    )
    assert 50_000 <= finished["tokens"] <= 70_000
    new_bot.kill()
    new_bot.start()
    requests = new_bot.model.requests
    assert (new_bot.run_dream(save_facts)["outcome"], new_bot.model.requests) == (
        "deferred",
        requests,
    )
    assert send_message(new_bot, "Hello") == "Done."
    notice = new_bot.read_events("notice")[-1]
    assert time.strftime("%Y-%m-%d", time.localtime(time.time() + 86400)) in notice["message"]
    assert new_bot.get_status()[1]["daily_tokens"]["spent"] == finished["tokens"]
