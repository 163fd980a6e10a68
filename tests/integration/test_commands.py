"""The command line and the chat commands, against a real gateway."""

import json
import stat
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest

from nanobot_dreamguard.demo.gateway import NANOBOT
from nanobot_dreamguard.demo.scripts import HISTORY, save_facts
from nanobot_dreamguard.integration.dialect import READS_HISTORY
from testbed.model import ScriptedReply
from testbed.scenarios import HEALTHY, MORE_RUNAWAYS, RUNAWAYS, alternate_two_reads, seed_scenario
from tests.conftest import reads_history

WITHOUT_THE_PLUGIN = """
import sys
if "gateway" in sys.argv + sys.orig_argv:
    import nanobot.agent.tools.loader as loader
    loader.entry_points = lambda group: []
"""


def parse_json_output(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_from_an_unguarded_loop_to_a_guarded_one(new_bot):
    del new_bot.config["channels"]["dreamguard"]
    new_bot.defaults["maxToolIterations"] = 30
    new_bot.save_config()
    new_bot.start()
    new_bot.run_dream(alternate_two_reads)
    new_bot.run_dream(save_facts)
    assert new_bot.get_status()[0] == 1
    new_bot.process.terminate()
    new_bot.process.wait()

    before = snapshot_files(new_bot.home)
    loop, fine = parse_json_output(new_bot.run_cli("audit", "--json"))
    assert (loop["cause"], loop["stop_call"], loop["calls_after"]) == ("cycle", 6, 24)
    assert loop["tokens"] == new_bot.model.dreams[0].tokens > loop["tokens_after"] > 0
    assert (fine["cause"], fine["stop_call"], fine["guarded"]) == (None, None, False)
    report = new_bot.run_cli("audit").stdout
    assert "\nThe guard would have stopped 1 of 2" in report
    assert "cannot know" in report
    assert snapshot_files(new_bot.home) == before

    assert "no restart" in new_bot.run_cli("enable").stdout
    assert new_bot.run_python(*NANOBOT, "onboard", "--refresh").returncode == 0
    new_bot.write("memory/.dream_cursor", "0")
    new_bot.start()
    assert new_bot.get_status()[0] == 0
    new_bot.run_dream(alternate_two_reads)
    assert "dreamguard.aborted" in [
        event["event"] for event in parse_json_output(new_bot.run_cli("events", "--json"))
    ]
    code, status = new_bot.get_status()
    assert (code, status["pending"], status["fitness"]["failed_runs"]) == (1, 3, 1)
    assert status["gateway"]["armed"]
    assert status["runs"][0]["tokens"] == sum(dream.tokens for dream in new_bot.model.dreams[2:])
    assert "rescuePreset" in new_bot.run_cli("status").stdout
    report = new_bot.run_cli("audit").stdout
    assert "would have stopped 1 of 2 unguarded" in report
    assert "2 attempt(s) ran under the guard, which aborted 2" in report


def test_a_replay_agrees_with_the_live_detector(bot):
    shapes = [script for script, _ in (RUNAWAYS | MORE_RUNAWAYS).values()] + [*HEALTHY.values()]
    shapes = shapes[::2] if READS_HISTORY else shapes[1::2]  # each is slow enough to share out
    for start in range(0, len(shapes), 10):  # nanobot keeps ten transcripts
        live = []
        for script in shapes[start : start + 10]:
            bot.reset()
            bot.configure_guard(mode="observe")
            seed_scenario(bot, script)
            run = bot.run_dream(lambda dream, script=script: islice(script(dream), 30))["run"]
            warned = (event for event in bot.read_events("warned") if event["run"] == run)
            live.append(next((event for event in warned if "would abort" in event["message"]), {}))
        for row, event in zip(
            parse_json_output(bot.run_cli("audit", "--json"))[-len(live) :], live, strict=True
        ):
            assert row["cause"] == event.get("cause")
            # A replay knows a file only once it has been read, so it may stop a little later.
            assert 0 <= (row["stop_turn"] or 0) - event.get("turn", 0) <= 2


def test_audit_reports_an_abort_that_a_replay_could_not_find(bot):
    bot.configure_guard(maxIterations=1, maxFailedAttempts=1)
    bot.run_dream(alternate_two_reads)
    row = parse_json_output(bot.run_cli("audit", "--json"))[-1]
    assert (row["cause"], row["stop_call"], row["guarded"]) == ("budget", 1, True)


@reads_history
def test_audit_shows_history_that_was_skipped_unread(bot):
    bot.configure_guard(enabled=False)
    bot.run_dream(lambda _: ())
    assert parse_json_output(bot.run_cli("audit", "--json"))[-1]["unread_lines"] == 3
    assert "history unread" in bot.run_cli("audit").stdout


def test_status_catches_a_gateway_that_lacks_the_guard(new_bot):
    new_bot.inject_code(WITHOUT_THE_PLUGIN)
    new_bot.start()
    code, status = new_bot.get_status()
    assert (code, status["gateway"]["armed"]) == (1, False)
    assert "wrong environment" in status["problems"][0]
    assert "Restart the gateway" in new_bot.run_cli("enable").stdout


def test_enable_and_disable_touch_only_our_key(new_bot):
    new_bot.config["providers"]["custom"]["apiKey"] = "${UNSET_KEY}"
    new_bot.defaults["botName"] = "小助手"
    new_bot.configure_guard(enabled=False, stall_minutes="${UNSET_MINUTES}")
    real = new_bot.config_path.rename(new_bot.home / "real.json")
    real.chmod(0o640)
    new_bot.config_path.symlink_to(real)
    for command, value in (("enable", True), ("disable", False)):
        assert json.loads(new_bot.run_cli(command, "--json").stdout)["changed"]
        new_bot.config["channels"]["dreamguard"]["enabled"] = value
        assert json.loads(real.read_text()) == new_bot.config
    assert not json.loads(new_bot.run_cli("disable", "--json").stdout)["changed"]
    assert new_bot.config_path.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_runs_timeline_shows_the_loop_and_its_discarded_edits(bot):
    run = bot.run_dream(RUNAWAYS["duplicate append"][0])["run"]
    bot.run_dream(save_facts)
    text = bot.run_cli("events", "--run", run).stdout
    assert text.count("= apply_patch memory/MEMORY.md: duplicate lines") == 8
    assert text.index("turn   4") < text.index("warned") < text.index("turn   5")
    kept = Path(text.partition("Discarded edits: ")[2].splitlines()[0])
    assert (kept / "memory/MEMORY.md").read_text().count("jazz") == 5
    assert "model=weak" in text and "(weak)" in text
    assert {
        event["run"]
        for event in parse_json_output(bot.run_cli("events", "--run", run[-4:], "--json"))
    } == {run}
    assert "run completed" in bot.run_cli("events", "--run", "last").stdout


def test_events_filters_by_time_and_survives_a_torn_line(bot):
    path = bot.state_directory / "events.jsonl"
    old = {"v": 1, "time": "2020-01-01T00:00:00.000000Z", "event": "dreamguard.armed"}
    path.write_text(json.dumps(old) + '\n{"v": 1, "ti')
    result = bot.run_cli("events", "--json")
    assert (parse_json_output(result), result.returncode) == ([old], 0)
    assert "torn" in result.stderr
    bot.run_dream(save_facts)
    assert parse_json_output(bot.run_cli("events", "--json", "--since", "2019-12-30"))[0] == old
    time.sleep(0.01)
    assert not bot.run_cli("events", "--json", "--since", "5ms").stdout
    recent = parse_json_output(bot.run_cli("events", "--json", "--since", "2h"))
    assert old not in recent
    assert recent[-1]["outcome"] == "completed"


def test_events_follows_across_a_rotation(bot):
    bot.run_dream(save_facts)
    command = [sys.executable, "-m", "nanobot_dreamguard", "events", "--follow", "--json"]
    with subprocess.Popen(command, env=bot.env, stdout=subprocess.PIPE, text=True) as follower:
        try:
            seen = [json.loads(follower.stdout.readline()) for _ in bot.read_events()]
            (bot.state_directory / "events.jsonl").rename(bot.state_directory / "events.jsonl.1")
            bot.reset()
            bot.run_dream(alternate_two_reads)
            seen += [json.loads(follower.stdout.readline()) for _ in bot.read_events()[len(seen) :]]
        finally:
            follower.kill()
    assert seen == bot.read_events()


def test_skip_asks_first_and_keeps_a_copy(bot):
    bot.run_dream(alternate_two_reads)
    asked = bot.run_cli("skip", input="n\n")
    assert asked.returncode == 1
    assert "2027-01-01 10:00" in asked.stderr and "Fact 1: item 1" in asked.stderr
    assert bot.cursor == 0
    result = bot.run_cli("skip", "--json", "--yes")
    copy = Path(json.loads(result.stdout)["copy"])
    assert copy.read_text() == bot.read(HISTORY).splitlines(keepends=True)[0]
    assert "is noted" not in result.stdout + result.stderr
    assert (bot.cursor, bot.get_status()[0]) == (1, 0)


def test_chat_gives_the_status_and_resumes(bot):
    bot.run_dream(alternate_two_reads)
    bot.run_dream(alternate_two_reads)
    for command, expected in (
        ("/dream guard", "something is failing"),
        ("/Dream@some_bot  guard RESUME", "Resumed"),
        ("/dream guard stop", "No guarded Dream"),
        ("/dream guard what", "Use /dream guard"),
    ):
        bot.send(command)
        assert expected in bot.receive_message()
    assert not bot.model.chats


@pytest.mark.parametrize("elsewhere", [False, True])
def test_one_notice_at_three_failures_and_one_at_recovery(bot, elsewhere):
    bot.configure_guard(**{"notify": "websocket:another-chat"} if elsewhere else {})
    bot.send("Hello")  # this makes it the latest chat
    bot.receive_message()
    messages = []
    for number, script in enumerate(
        [lambda _: [ScriptedReply("No", status=401)]] * 5 + [save_facts], 1
    ):
        bot.model.script = script
        bot.send("/dream")
        while not (text := bot.receive_message()).startswith("Dream "):
            messages += [(number, text)] * text.startswith("dreamguard")
    failed, recovered = (event["message"] for event in bot.read_events("notice"))
    assert "provider_error" in failed and "API key" in failed and "recovered" in recovered
    expected = [(3, f"dreamguard: {failed}"), (6, f"dreamguard: {recovered}")]
    assert messages == ([] if elsewhere else expected)


def test_config_and_workspace_choose_the_instance(bot, tmp_path):
    bot.run_dream(alternate_two_reads)
    away = {**bot.env, "HOME": str(tmp_path)}
    chosen = ["--config", bot.config_path, "--workspace", bot.workspace]
    for args in (["status", *chosen], [*chosen, "status"]):
        status = json.loads(bot.run_command(*args, "--json", env=away).stdout)
        assert (status["pending"], len(status["runs"])) == (3, 1)
    other = json.loads(bot.run_cli("status", "--json", "--workspace", tmp_path).stdout)
    assert (other["pending"], other["runs"], other["gateway"]["running"]) == (0, [], False)


@reads_history
def test_home_chooses_the_instance(bot, tmp_path):
    away = {**bot.env, "HOME": str(tmp_path)}
    result = bot.run_command("--home", bot.config_path.parent, "status", "--json", env=away)
    assert json.loads(result.stdout)["pending"] == 3


@pytest.mark.parametrize(
    "command",
    ["status", "events", "audit", "enable", "resume", "skip", "usage", "undo", "waiting", "try"],
)
@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "No nanobot config"), ("{,}", "line 1"), ('{"dreamguard": {}}', "channels.dreamguard")],
)
def test_a_bad_config_gets_a_clear_message(new_bot, command, config, message):
    new_bot.config_path.write_text(config) if config else new_bot.config_path.unlink()
    before = snapshot_files(new_bot.home)
    result = new_bot.run_cli(command)
    assert (result.returncode, snapshot_files(new_bot.home)) == (2, before)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["status"], 0, "not seen a Dream run"),
        (["waiting"], 0, "No facts are waiting"),
        (["undo"], 1, "nothing to undo"),
        (["events"], 0, "No events yet"),
        (["audit"], 0, "no stored Dream runs"),
        (["resume"], 0, "not resting"),
        (["skip"], 0, "Nothing is pending"),
        (["usage"], 0, "no requests"),
        (["diff"], 0, "No run has changed"),
        (["diff", "x"], 2, "No runs match"),
        (["requeue"], 0, "Nothing is waiting"),
        (["try", "--preset", "x"], 2, "modelPresets has no x"),
        (["events", "--since", "soon"], 2, "neither an age"),
        (["events", "--since", "3 months"], 2, "neither an age"),
        (["events", "--run", "x"], 2, "No runs match"),
        (["status", "--workspace", "missing"], 2, "No workspace"),
    ],
)
def test_an_empty_workspace_gets_a_clear_message(new_bot, args, code, message):
    new_bot.defaults["workspace"] = str(new_bot.home / "empty")
    new_bot.save_config()
    result = new_bot.run_cli(*args)
    assert result.returncode == code
    assert message in result.stdout + result.stderr
    assert not (new_bot.home / "empty").exists()


def test_the_demo_fits_80_columns_and_leaves_the_users_home_alone(new_bot):
    before = snapshot_files(new_bot.home)
    text = new_bot.run_command("demo").stdout
    assert max(map(len, text.splitlines())) <= 80
    for shown in ("aborted", "rolled_back"):
        assert shown in text
    rows = [row.replace("│", " ").split() for row in text.splitlines()]
    assert ["Notes", "erased", "6", "0", "0"] in rows
    assert ["Facts", "saved", "0", "0", "3"] in rows
    assert snapshot_files(new_bot.home) == before


def test_status_shows_the_settings_that_the_gateways_environment_gave_it(new_bot):
    new_bot.env["NANOBOT_CHANNELS__DREAMGUARD__MODE"] = "observe"
    new_bot.start()
    del new_bot.env["NANOBOT_CHANNELS__DREAMGUARD__MODE"]
    code, status = new_bot.get_status()
    assert (code, status["settings"]["mode"]) == (1, "observe")
