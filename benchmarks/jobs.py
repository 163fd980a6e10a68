"""Runaway and healthy cron jobs, with default settings."""

import time

from benchmarks.common import create_gateway, format_target
from testbed.jobs import HEALTHY_JOBS, RUNAWAY_JOBS, count_job_requests, schedule_job

_TIMEOUT_SECONDS = 300


def _run_job(bot, script, last_message):
    bot.reset()
    bot.clear_state()
    chat = bot.open_chat()
    schedule_job(bot, chat, script)
    while last_message not in chat.receive_message(_TIMEOUT_SECONDS):
        pass
    time.sleep(0.5)  # a subagent's report could still start a turn
    return count_job_requests(bot)


def measure_jobs(_options):
    with create_gateway() as bot:
        bot.start()
        for name, script in RUNAWAY_JOBS.items():
            request_count = _run_job(bot, script, "dreamguard stopped")
            target = format_target(request_count, 45 if name == "slow failure" else 24)
            tokens = "".join(f", cut after {count} tokens" for count in bot.model.babbled_tokens)
            yield f"{name}: {request_count} requests {target}{tokens}"
        for name, script in HEALTHY_JOBS.items():
            request_count = _run_job(bot, script, "")
            event_count = sum(event.get("kind") == "cron" for event in bot.read_events())
            yield f"{name}: {request_count} requests, {event_count} events"
