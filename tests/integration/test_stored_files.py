"""Newer, damaged, oversized and unwritable files, and file systems without `fsync`."""

import json
import os

import pytest

from nanobot_dreamguard.demo.scripts import FACT, HISTORY, MEMORY, save_facts

UNSUPPORTED_CALLS = """
import errno, os, stat, sys
def fail_in_guard(name, code):
    original = getattr(os, name)
    def call(*args, **options):
        frames = (sys._getframe(1), sys._getframe(2))
        if any("nanobot_dreamguard" in frame.f_code.co_filename for frame in frames):
            raise OSError(code, os.strerror(code))
        return original(*args, **options)
    setattr(os, name, call)
fail_in_guard("fsync", errno.%s)
fail_in_guard("chmod", errno.ENOTSUP)
fail_in_guard("chown", errno.EINVAL)
"""
READ_ONLY_STATE = """
import os, sys
def refuse_writes(event, args):
    if event == "open" and "/.nanobot/dreamguard" in str(args[0]) and args[2] & os.O_ACCMODE:
        if "workspace" not in str(args[0]):
            raise OSError(30, "Read-only file system")
sys.addaudithook(refuse_writes)
"""


def test_files_of_a_newer_version_are_named_and_crash_nothing(bot):
    run_id = bot.run_dream(save_facts)["run"]
    paths = [
        bot.state_directory / f"timelines/{run_id}.jsonl",
        *bot.state_directory.glob("spend/*"),
    ]
    for path in paths:
        with path.open("a") as file:
            file.write('{"v": 99, "time": [], "calls": 1}\n')
    exit_code, status = bot.get_status()
    events = bot.run_cli("events", "--run", "last")
    assert (exit_code, events.returncode) == (0, 0)
    for path in paths:
        assert str(path) in json.dumps(status)
        assert str(path) in events.stderr


def test_a_truncated_dead_letter_is_named_and_kept(bot):
    bot.run_dream(save_facts)
    bot.append_history("- [durable] More.")
    bot.run_cli("skip", "--yes")
    (path,) = bot.state_directory.glob("skipped/*")
    os.truncate(path, 30)
    result = bot.run_cli("requeue", "--yes")
    assert (result.returncode, path.exists()) == (1, True)
    assert str(path) in result.stderr
    assert "Nothing is waiting" not in result.stdout


def test_a_read_only_state_directory_costs_no_request_and_status_says_so(new_bot):
    new_bot.inject_code(READ_ONLY_STATE)
    new_bot.start()
    new_bot.run_dream(save_facts)
    assert "storage_error" in new_bot.report
    assert (new_bot.model.requests, new_bot.cursor) == (0, 0)
    status = json.loads(new_bot.run_command("status", "--json").stdout)
    assert status["verdict"] == "failing"
    assert "cannot be written, so Dream is held" in status["reason"]


@pytest.mark.parametrize("error_name", ["EBADF", "EINVAL"])
def test_dream_and_enable_work_where_files_cannot_be_synced(new_bot, error_name):
    new_bot.inject_code(UNSUPPORTED_CALLS % error_name)
    new_bot.configure_guard(enabled=False)
    assert new_bot.run_command("enable").returncode == 0
    new_bot.start()
    assert new_bot.run_dream(save_facts)["outcome"] == "completed"
    assert new_bot.run_command("undo", "--yes").returncode == 0


def test_an_oversized_memory_file_is_named_before_any_request(bot):
    bot.write(MEMORY, "- A note.\n" * 1_700_000)
    assert (bot.run_dream(save_facts)["cause"], bot.model.requests) == ("too_large", 0)
    assert "MEMORY.md has 17,000,000 bytes" in bot.run_cli("status").stderr


def test_an_oversized_history_is_refused_without_reading_it(new_bot):
    os.truncate(new_bot.workspace / HISTORY, 300_000_000)
    result = new_bot.run_cli("status")
    assert result.returncode == 2
    assert "the limit is 256,000,000" in result.stderr


def test_the_records_before_an_oversized_one_are_saved_and_it_can_be_skipped(bot):
    bot.append_history("word " * 900_000)
    assert bot.run_dream(save_facts)["cause"] == "too_large"
    assert (len(FACT.findall(bot.read(MEMORY))), bot.cursor) == (3, 3)
    assert bot.run_cli("skip", "--yes").returncode == 0
