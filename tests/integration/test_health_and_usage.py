"""Alerts, `status --check`, `usage` and `try`."""

import json
import os
import sqlite3
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nanobot_dreamguard.demo.scripts import save_facts
from testbed.model import ScriptedReply, pass_evaluation
from testbed.scenarios import INCAPABLE, alternate_two_reads
from tests.integration.test_commands import parse_json_output, snapshot_files


@pytest.fixture
def pings():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.status, server.body = [], 200, b"OK"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_ping_follows_healthy_runs_only_and_its_url_stays_secret(scheduled_bot, pings):
    scheduled_bot.configure_guard(pingUrl=f"http://127.0.0.1:{pings.server_port}/s3cret")
    scheduled_bot.wait_until(lambda: pings.paths)  # an idle run
    scheduled_bot.model.script = lambda _: [ScriptedReply("No", status=401)]
    scheduled_bot.await_scheduled_run("Fact 1: x.")
    sent = len(pings.paths)
    scheduled_bot.await_scheduled_run()
    assert len(pings.paths) == sent
    scheduled_bot.model.script, pings.body = save_facts, b"OK (not found)"
    scheduled_bot.wait_until(lambda: scheduled_bot.read_events("error"))
    assert (scheduled_bot.cursor, pings.paths[-1]) == (1, "/s3cret")
    assert (
        "s3cret"
        not in json.dumps([scheduled_bot.read_events(), scheduled_bot.get_status()])
        + scheduled_bot.log
    )


def test_notices_say_where_they_go_and_can_be_tested(bot):
    bot.send("Hello")
    bot.receive_message()
    assert "Notices go to the latest chat" in bot.run_cli("enable").stdout
    bot.send("/dream guard test")
    assert "dreamguard: This is a test notice." in (bot.receive_message(), bot.receive_message())

    bot.configure_guard(notify="telegarm:1")
    bot.send("/dream guard test")
    assert bot.receive_message().startswith("Error: channels.dreamguard.notify")
    assert "no channel that is enabled" in bot.read_events("error")[0]["message"]
    assert (bot.run_cli("enable").returncode, bot.get_status()[0]) == (1, 1)


def test_check_is_one_line_and_fails_when_dream_is_overdue(bot):
    assert (bot.run_cli("status", "--check").returncode, bot.get_status()[0]) == (0, 0)
    marker, long_ago = (
        bot.state_directory / f"processes/{bot.process.pid}.lock",
        time.time() - 5 * 3600,
    )
    os.utime(marker, (long_ago, long_ago))
    overdue, plain = bot.run_cli("status", "--check"), bot.get_status()[0]
    os.utime(marker)
    assert (overdue.returncode, plain, overdue.stdout.count("\n")) == (1, 0, 1)
    assert "overdue" in overdue.stdout


def test_a_dead_gateway_is_not_called_healthy(new_bot):
    plain, check = new_bot.run_cli("status"), new_bot.run_cli("status", "--check")
    assert (plain.returncode, check.returncode) == (0, 1)
    assert check.stdout.startswith("Dream is protected, but idle. No gateway is running")
    assert "healthy" not in plain.stdout


def test_advice_fits_the_case(bot):
    bot.configure_guard(rescuePreset="strong", maxIterations=2)
    bot.run_dream(alternate_two_reads)
    (problem,) = json.loads(bot.run_cli("status", "--json", "-c", bot.config_path).stdout)[
        "problems"
    ]
    assert "rescuePreset" not in problem and "aise" not in problem
    assert f"--config {bot.config_path}`" in problem


def test_a_file_in_place_of_the_state_directory_is_named(new_bot):
    (new_bot.config_path.parent / "dreamguard").write_text("")
    new_bot.start()
    new_bot.run_dream(save_facts)
    assert "dreamguard is a file" in new_bot.get_status()[1]["problems"][0]


def add_usage(bot, rows):
    with closing(sqlite3.connect(bot.config_path.with_name("llm_usage.sqlite3"))) as db, db:
        db.executemany(
            "INSERT INTO llm_calls (started_at_ms, provider, model, source, input_tokens, "
            "output_tokens, cache_read_tokens, duration_ms, stream, finish_reason) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, 1, 1, 'stop')",
            rows,
        )


def test_usage_reads_nanobots_database_and_prices_only_what_it_knows(bot):
    bot.run_dream(alternate_two_reads)
    now = time.time() * 1000
    rows = [
        (now, "anthropic", "anthropic/claude-opus-4-5", "api", 100_000, 10_000, 80_000),
        (now - 9 * 86400e3, "anthropic", "claude-opus-4-5", "api", 1, 1, 0),
        *[(now, "ollama", "deepseek-r1:8b", "system", 10, 1, 0)] * 200,
    ]
    add_usage(bot, rows)
    rows_by_source = {
        row["source"]: row for row in parse_json_output(bot.run_cli("usage", "--json"))
    }
    assert rows_by_source["api"] == {
        "day": time.strftime("%Y-%m-%d"),
        "source": "api",
        "model": "anthropic/claude-opus-4-5",
        "requests": 1,
        "input_tokens": 100_000,
        "output_tokens": 10_000,
        "cost": pytest.approx(0.02 * 5 + 0.08 * 0.5 + 0.01 * 25),
    }
    assert (rows_by_source["system"]["cost"], rows_by_source["dream"]["cost"]) == (None, None)
    text = bot.run_cli("usage", "--since", "30d").stdout
    assert f"2 failed Dream attempt(s): {bot.model.tokens:,} tokens" in text
    assert '`system` had a burst of 200 requests in half an hour. To cover it, add "chat"' in text
    assert "1 stopped run(s) would have cost (an estimate)" in text
    assert text.count("█\n") + text.count("█ ") == 2 and "estimate" in text
    assert bot.get_status()[1]["last_7_days"]["tokens"] >= bot.model.tokens


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        (pass_evaluation, 0, "can do Dream."),
        (INCAPABLE["talks only"], 1, "cannot do Dream: it saved 0 of 6"),
        (lambda _: [ScriptedReply("No", status=401)], 2, "could not be tested"),
    ],
    ids=["capable", "talks", "no key"],
)
def test_try_judges_a_model_and_records_only_the_outcome(new_bot, script, code, words):
    new_bot.env["PYTHONDONTWRITEBYTECODE"] = "1"
    new_bot.model.evaluation_script, before = script, snapshot_files(new_bot.home)
    result = new_bot.run_command("try", "--preset", "strong")
    assert (result.returncode, words in result.stdout + result.stderr) == (code, True)
    assert "request 1" in result.stderr
    after = snapshot_files(new_bot.home)
    trials = after.pop(new_bot.config_path.with_name("dreamguard-trials.jsonl"), b"")
    assert (new_bot.model.evaluations[0].model, after, b'"passed"' in trials) == (
        "strong",
        before,
        not code,
    )


def test_status_gives_one_verdict_that_fits_the_facts(bot):
    def get_verdict():
        code, status = bot.get_status()
        text = bot.run_cli("status").stdout
        assert status["reason"] in text or status["healthy"]
        assert ("healthy" in text) is status["healthy"]
        return code, status["verdict"], status["reason"]

    bot.run_dream(save_facts)
    assert get_verdict()[:2] == (0, "healthy")
    bot.configure_guard(dailyTokens=1)
    assert get_verdict()[:2] == (0, "attention") and "dailyTokens is spent" in get_verdict()[2]
    bot.configure_guard()
    bot.write("USER.md", "- A long note about the user.\n" * 2000)
    assert "about 15,0" in get_verdict()[2] and "tokens a turn" in get_verdict()[2]
    bot.reset()
    for _ in range(2):
        bot.run_dream(alternate_two_reads)
    assert get_verdict()[:2] == (1, "failing")
    bot.config["modelPresets"]["other"] = {"model": "other", "provider": "custom"}
    bot.save_config()
    del bot.config["modelPresets"]["other"]
    assert get_verdict()[:2] == (0, "attention") and "resting" not in bot.run_cli("status").stdout


def test_status_notices_that_chats_are_never_archived(new_bot):
    new_bot.set_history([])
    new_bot.start()
    new_bot.open_chat().ask("Hello")
    assert new_bot.get_status()[1]["healthy"]
    rows = [(time.time() * 1000 - days * 86400e3, "a", "b", "user", 1, 1, 0) for days in range(12)]
    add_usage(new_bot, rows)
    status = new_bot.get_status()[1]
    assert "starved" in status["reason"] and "idleCompactAfterMinutes" in status["next_step"]
