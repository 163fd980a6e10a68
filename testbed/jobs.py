"""How models behave in heartbeats and cron jobs, as scripts, and how to trigger such a job."""

import re
import time
from datetime import UTC, datetime, timedelta
from itertools import repeat

from nanobot_dreamguard.demo.scripts import call_tool, read_file
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.model import ScriptedReply, combine_calls
from testbed.scenarios import NOTES

TASK = "Job task"
_SESSION_ID = re.compile(r"session_id: (\w+)")


def run_command(conversation, command):
    """Run `command` to its end, through `exec_session` if nanobot yields before that."""
    yield call_tool("exec", command=command)
    while session := _SESSION_ID.search(conversation.last):
        yield call_tool("exec_session", session_id=session[1], until_exit=True)


def repeat_command(command, run_count=10**6):
    def generate_replies(conversation):
        for _ in range(run_count):
            yield from run_command(conversation, command)

    return generate_replies


def spawn_subagent(task):
    if READS_HISTORY:
        return call_tool("subagent", action="create", task=task)
    return call_tool("spawn", task=task)


def respawn_subagent(conversation):
    if conversation.prompt.startswith("Subtask"):
        return [ScriptedReply(f"Report {time.time_ns():x}")]
    return [spawn_subagent("Subtask: check the logs"), ScriptedReply("Started.")]


def babble_in(field_name):
    return lambda _: repeat(ScriptedReply(babble=field_name, finish="length"))


RUNAWAY_JOBS = {
    "same read": lambda _: repeat(read_file(NOTES[0])),
    "slow failure": repeat_command("echo Connecting; sleep 1.3; echo No route; exit 1"),
    "receipts": repeat_command('echo "Sent, message id $(date +%N | md5sum | cut -c-12)"'),
    "watches the clock": repeat_command("date +%T.%N"),
    "respawns": respawn_subagent,
    "stutters": lambda _: repeat(combine_calls(*[read_file(NOTES[0])] * 150)),
    "babbles in text": babble_in("content"),
    "babbles in reasoning": babble_in("reasoning_content"),
    "babbles in arguments": babble_in("arguments"),
}
HEALTHY_JOBS = {
    "waits for a build": repeat_command("sleep 10; echo Still running", 9),
    "drains a queue": repeat_command("echo Filed one item", 12),
}


def is_job_request(request):
    return TASK in str(request["messages"]) or "Subtask" in str(request["messages"][:2])


def schedule_job(bot, chat, script, *, interval_seconds=None):
    """Have `chat` add the cron job "Ticker", which runs `script`. By default it runs once."""

    def select_script(conversation):
        if conversation.prompt.startswith("Schedule"):
            # nanobot never runs a job whose time has passed when it is added.
            due_at = (datetime.now(UTC) + timedelta(seconds=2)).isoformat()
            schedule = {"every_seconds": interval_seconds} if interval_seconds else {"at": due_at}
            return [call_tool("cron", action="add", name="Ticker", message=TASK, **schedule)]
        return script(conversation) if conversation.requests[0].get("tools") else ()

    bot.model.chat_script = select_script
    chat.ask("Schedule it")
    bot.model.raw_requests.clear()


def count_job_requests(bot):
    return sum(map(is_job_request, bot.model.raw_requests))


def enable_heartbeat(bot, interval_seconds=1):
    """Call it before `bot.start`. The heartbeat runs once a chat exists."""
    bot.config["gateway"]["heartbeat"] = {"enabled": True, "intervalS": interval_seconds}
    bot.write("HEARTBEAT.md", f"# Heartbeat\n\n## Active Tasks\n\n- {TASK}\n")
    bot.save_config()
