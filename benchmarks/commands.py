"""The time and memory of the commands, each as a whole process."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

from benchmarks.common import create_gateway, format_target, measure_seconds
from nanobot_dreamguard.demo.scripts import MEMORY, save_facts
from nanobot_dreamguard.event_log import MAX_FILE_BYTES, get_rotated_path
from testbed.scenarios import build_facts

_TARGET_SECONDS = {"status": 0.5, "status --check": 0.5, "usage": 1, "events": 2}
_OTHER_COMMANDS = ("diff", "audit", "enable", "resume", "waiting", "skip -y")
_MODELS = [("anthropic", "claude-opus-4-5"), ("openai", "gpt-4o"), ("ollama", "qwen3:8b")]
_SOURCES = ("dream", "user", "cron", "api")


def fill_state(bot):
    """Add 10,000 pending records, full event files, and 100,000 requests."""
    bot.set_history(build_facts(10_000, 500))
    path = bot.state_directory / "events.jsonl"
    data = path.read_bytes()
    for event_path in (path, get_rotated_path(path)):
        event_path.write_bytes(data * (MAX_FILE_BYTES // len(data)))
    rows = (
        (time.time() * 1000 - index * 6000, *_MODELS[index % 3], _SOURCES[index % 4], index)
        for index in range(100_000)
    )
    with closing(sqlite3.connect(bot.config_path.with_name("llm_usage.sqlite3"))) as db, db:
        db.executemany(
            "INSERT INTO llm_calls (started_at_ms, provider, model, source, input_tokens, "
            "output_tokens, duration_ms, stream, finish_reason) VALUES (?,?,?,?,?, 99, 1, 1, '')",
            rows,
        )


def _measure_command(bot, command):
    """Return the seconds and the peak megabytes of one call."""
    started_at = time.perf_counter()
    arguments = [sys.executable, "-m", "nanobot_dreamguard", *command.split()]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, env=bot.env, **streams) as process:
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started_at, usage.ru_maxrss / 1000


def measure_commands(_options):
    with create_gateway() as bot:
        bot.start()
        bot.run_dream(save_facts)
        for size in ("small", "large"):
            if size == "large":
                fill_state(bot)
            for command in (*_TARGET_SECONDS, *_OTHER_COMMANDS):
                seconds = median(_measure_command(bot, command)[0] for _ in range(5))
                limit = _TARGET_SECONDS.get(command)
                target = format_target(seconds, limit) if limit else ""
                yield f"{command}, {size}: {seconds:.2f} s {target}"
        yield f"demo: {measure_seconds(bot.run_command, 'demo'):.1f} s"
        yield f"try, instant model: {measure_seconds(bot.run_command, 'try'):.1f} s"


def measure_sizes(_options):
    """Each kind is measured at a usual size, and at 10 and 100 times that."""
    with create_gateway() as bot:
        bot.defaults["contextWindowTokens"] = 8_000_000  # memory is part of every prompt
        bot.start()
        for record_count in (100, 1000, 10_000):
            bot.reset(records=0)
            with (bot.workspace / "memory/history.jsonl").open("w") as file:
                line = '{"cursor": %d, "timestamp": "2027-01-01 10:00", "content": "%s"}\n'
                content = "- [durable] The billing service runs on a server.\\n" * 130
                file.writelines(line % (cursor + 1, content) for cursor in range(record_count))
                megabytes = file.tell() / 1e6
            for command in ("status", "skip -y"):
                seconds, peak = _measure_command(bot, command)
                yield f"{command}, {megabytes:.1f} MB of history: {seconds:.2f} s, {peak:.0f} MB"
        for note_count in (300, 3000, 30_000):
            bot.reset()
            bot.write(MEMORY, "".join(f"- Note {n} is worth keeping.\n" for n in range(note_count)))
            dream_seconds = measure_seconds(bot.run_dream, save_facts)
            bot.write(MEMORY, bot.read(MEMORY).replace("\n", " \r\n"))
            undo_seconds, _ = _measure_command(bot, "undo -y")
            assert "Fact 1" not in bot.read(MEMORY)
            yield f"{note_count:,} notes: Dream {dream_seconds:.2f} s, undo {undo_seconds:.2f} s"
