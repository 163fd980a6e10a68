"""tests/v3 is what 0.3.0 left after `undo`, `skip`, `forget` and two failures."""

import json
import shutil
from pathlib import Path

import pytest

from nanobot_dreamguard.demo.scripts import FACT, HISTORY, MEMORY, read_file, save_facts
from testbed.scenarios import alternate_two_reads

FIXTURE = Path(__file__).parents[1] / "v3"
JSON_KEYS = FIXTURE.with_name("json_keys.json")
RETIRED_KEYS = {"own.passed", "own.standing", "rescue.passed", "rescue.standing", "facts_found"}


@pytest.fixture
def upgraded(new_bot):
    home = new_bot.config_path.parent
    new_bot.write(".nanobot/workspace-id", "0" * 32)
    shutil.copytree(FIXTURE / "guard", home / "dreamguard" / ("0" * 32))
    shutil.copytree(FIXTURE / "memory", new_bot.workspace / "memory", dirs_exist_ok=True)
    shutil.copy(FIXTURE / "dreamguard-trials.jsonl", home)
    new_bot.write("memory/.dream_cursor", "5")
    return new_bot


def test_a_forgotten_line_never_reaches_dream_and_later_records_are_not_affected(upgraded):
    def read_whole_history(dream):
        yield read_file(HISTORY)
        yield from save_facts(dream)

    upgraded.start()
    upgraded.run_dream(read_whole_history)
    assert "insomnia" not in json.dumps(upgraded.model.raw_requests)
    assert FACT.findall(upgraded.read(MEMORY))[-2] == "Fact 6: item 6 is noted."
    (copy,) = upgraded.state_directory.glob("migrated/6-*")
    assert "insomnia" in copy.read_text()

    upgraded.append_history("- [permanent] Is treated for insomnia.")
    upgraded.run_dream(save_facts)
    assert "insomnia" in json.dumps(upgraded.model.raw_requests)
    notices = [event["message"] for event in upgraded.read_events("notice")]
    assert sum("no longer given" in notice for notice in notices) == 1


def test_a_disabled_guard_migrates_nothing(upgraded):
    upgraded.configure_guard(enabled=False)
    upgraded.start()
    assert upgraded.read(HISTORY) == (FIXTURE / "memory/history.jsonl").read_text()


def list_keys(value, prefix=""):
    """Yield the dotted path of every key in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from list_keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from list_keys(item, f"{prefix}{key}.")


def read_stored_keys(directory, pattern):
    texts = [path.read_text() for path in directory.glob(pattern)]
    documents = texts if pattern.endswith(".json") else "".join(texts).splitlines()
    return set(list_keys(list(map(json.loads, documents))))


def test_every_json_output_and_stored_file_keeps_its_keys(upgraded):
    upgraded.configure_guard(dailyTokens=10**9)
    upgraded.start()
    shutil.rmtree(upgraded.state_directory / "timelines")
    upgraded.run_dream(save_facts)
    upgraded.append_history("- [durable] Fact 8: item 8 is noted.")
    upgraded.run_dream(alternate_two_reads)
    jobs = json.loads((upgraded.state_directory / "jobs.json").read_text())
    assert upgraded.get_status()[1]["loops"][0].items() >= jobs["jobs"]["subagent"].items()

    for command, expected in json.loads(JSON_KEYS.read_text()).items():
        run = upgraded.run_command if command == "try" else upgraded.run_cli
        output = run(*command.split(), "--json").stdout
        actual = set(list_keys(list(map(json.loads, output.splitlines()))))
        assert set(expected) - actual == set(), command
    for pattern in ("state.json", "timelines/*.jsonl", "events.jsonl"):
        expected = read_stored_keys(FIXTURE / "guard", pattern) - RETIRED_KEYS
        assert expected - read_stored_keys(upgraded.state_directory, pattern) == set(), pattern
    expected = read_stored_keys(FIXTURE / "guard", "diffs/*.jsonl")
    assert expected <= read_stored_keys(upgraded.state_directory, "diffs/*/*.json")
