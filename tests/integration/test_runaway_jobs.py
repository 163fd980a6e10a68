"""Runaway heartbeats and cron jobs are stopped by default, and healthy ones finish."""

import json
import time

import pytest

from nanobot_dreamguard.demo.scripts import MEMORY, append_text, read_batch, read_file
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.jobs import (
    HEALTHY_JOBS,
    RUNAWAY_JOBS,
    TASK,
    count_job_requests,
    enable_heartbeat,
    schedule_job,
    spawn_subagent,
)
from testbed.model import ScriptedReply, combine_calls
from testbed.scenarios import NOTES

LOOP = RUNAWAY_JOBS["same read"]


def receive_stop(chat):
    while "dreamguard stopped" not in (text := chat.receive_message()):
        assert "lala" not in text
    return text


def read_job_errors(bot):
    (path,) = bot.workspace.parent.rglob("cron/jobs.json")
    jobs = json.loads(path.read_text())["jobs"]
    return [job["state"].get("lastError") or "" for job in jobs if job["name"] != "dream"]


@pytest.mark.parametrize("name", [name for name in RUNAWAY_JOBS if name != "slow failure"])
def test_a_runaway_job_is_stopped_by_default_and_still_answers(bot, name):
    chat = bot.open_chat()
    bot.model.without_tools = ScriptedReply("The answer is 42.")
    schedule_job(bot, chat, RUNAWAY_JOBS[name])
    assert receive_stop(chat).startswith(
        'The answer is 42.\n\ndreamguard stopped the cron job "Ticker"'
    )
    time.sleep(0.5)
    assert count_job_requests(bot) <= 24
    assert max(bot.model.babbled_tokens, default=0) <= 800
    assert [(event["job"], event["stopped"]) for event in bot.read_events("looped")] == [
        ("Ticker", True)
    ]


def test_a_slow_failure_is_seen_through_command_sessions(bot):
    chat = bot.open_chat()
    bot.configure_guard(jobMaxIdleTurns=4)
    bot.model.without_tools = ScriptedReply("No", status=401)
    schedule_job(bot, chat, RUNAWAY_JOBS["slow failure"])
    assert receive_stop(chat).startswith("dreamguard stopped")
    assert count_job_requests(bot) == (9 if READS_HISTORY else 5)


def test_a_job_that_drains_a_queue_is_neither_hinted_nor_reported(bot):
    chat = bot.open_chat()
    schedule_job(bot, chat, HEALTHY_JOBS["drains a queue"])
    assert chat.receive_message() == "Done."
    assert [event for event in bot.read_events() if "run" in event] == []


def test_without_the_backstop_a_job_is_reported_while_it_runs(bot):
    def loop_until_reported(_conversation):
        yield from [read_file(NOTES[0])] * 19
        assert not bot.read_events("looped")
        yield read_file(NOTES[0])
        assert [event["stopped"] for event in bot.read_events("looped")] == [False]
        yield from [read_file(NOTES[0])] * 5

    chat = bot.open_chat()
    bot.configure_guard(jobMaxIdleTurns=None)
    schedule_job(bot, chat, loop_until_reported)
    while chat.receive_message() != "Done.":
        pass
    assert (len(bot.read_events("looped")), bot.read_events("warned")) == (1, [])


@pytest.mark.parametrize("is_from_job", [True, False])
def test_a_subagent_is_stopped_only_if_a_job_started_it(bot, is_from_job):
    def delegate_task(conversation):
        if conversation.prompt.startswith("Subtask"):
            return [read_file(NOTES[0])] * 25
        return [] if "[Subagent" in conversation.prompt else [spawn_subagent("Subtask")]

    chat = bot.open_chat()
    if is_from_job:
        schedule_job(bot, chat, delegate_task)
    else:
        bot.model.chat_script = delegate_task
        chat.ask("Delegate")
    (looped,) = bot.wait_until(lambda: bot.read_events("looped"))
    assert (looped["kind"], looped["stopped"]) == ("subagent", is_from_job)
    bot.wait_until(
        lambda: any("[Subagent" in conversation.prompt for conversation in bot.model.chats)
    )


def test_a_persons_message_lifts_the_limits_of_the_job_that_it_joins(bot):
    def loop_after_message(conversation):
        if TASK in conversation.prompt:
            chat.send("Keep trying")
            time.sleep(0.5)
        return [*[read_file(NOTES[0])] * 25, ScriptedReply("Finished.")]

    chat = bot.open_chat()
    schedule_job(bot, chat, loop_after_message)
    assert (chat.receive_message(), bot.read_events("aborted")) == ("Finished.", [])


def test_a_duplicated_call_runs_once_and_the_model_is_told(bot):
    def repeat_call(dream):
        yield from read_batch(dream)
        yield combine_calls(*[append_text(MEMORY, "- Once.\n")] * 150, read_file(NOTES[0]))
        assert "149 copies were dropped" in dream.last

    assert bot.run_dream(repeat_call)["outcome"] == "completed"
    assert bot.read(MEMORY).count("Once") == 1


def test_a_repetitive_dream_reply_is_cut(bot):
    assert bot.run_dream(RUNAWAY_JOBS["babbles in text"])["cause"] == "repetitive_reply"
    assert (len(bot.model.babbled_tokens), max(bot.model.babbled_tokens) <= 800) == (2, True)


@pytest.mark.parametrize("kind", ["heartbeat", "cron"])
def test_a_job_that_is_stopped_twice_gets_the_strict_limit_and_its_chat_hears_once(new_bot, kind):
    if kind == "heartbeat":
        enable_heartbeat(new_bot)
    new_bot.start()
    chat = new_bot.open_chat()
    if kind == "cron":
        schedule_job(new_bot, chat, LOOP, interval_seconds=1)
    else:
        new_bot.model.chat_script = lambda conversation: (
            LOOP(conversation) if TASK in conversation.prompt else ()
        )
        chat.ask("Hello")
    new_bot.wait_until(lambda: len(new_bot.read_events("aborted")) >= 4)
    turns = [event["turn"] for event in new_bot.read_events("aborted")[:4]]
    assert turns == pytest.approx([20, 20, 5, 5], abs=1)  # nanobot may answer "unchanged" at once
    assert all("dreamguard stopped" in error for error in read_job_errors(new_bot))
    assert new_bot.run_cli("status", "--check").returncode == 1
    assert ["dreamguard stopped" in chat.receive_message() for _ in range(2)] == [True, True]
    with pytest.raises(TimeoutError):
        chat.receive_message(0.2)

    new_bot.model.chat_script = lambda _: ()
    new_bot.wait_until(lambda: new_bot.get_status()[1]["loops"][0]["in_a_row"] == 0)


def test_no_repetitive_text_reaches_a_streaming_chat(new_bot):
    new_bot.config["channels"]["websocket"]["streaming"] = True
    new_bot.configure_guard(watch=["chat"])
    new_bot.start()
    long_text = " ".join(map(str, range(200)))
    for reply, end in (
        (ScriptedReply(babble="content"), "I stopped"),
        (ScriptedReply(long_text), "199"),
    ):
        new_bot.model.chat_script = lambda _, reply=reply: [reply]
        new_bot.send("Speak")
        text = ""
        while end not in text:
            frame = json.loads(new_bot._chat.recv(30))
            text += frame["text"] if frame.get("event") == "delta" else ""
        assert "lala" not in text
    assert text == long_text


def test_the_final_request_is_valid_under_the_thinking_block_rule(new_bot):
    new_bot.use_wire_format("messages")
    new_bot.start()
    new_bot.model.binds_thinking = True
    chat = new_bot.open_chat()
    schedule_job(new_bot, chat, LOOP)
    assert receive_stop(chat).startswith("Out of turns.")
    assert new_bot.model.verified_signatures
