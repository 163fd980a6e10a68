"""What users have stored, and the manual's lists."""

import json
import os
import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from nanobot_dreamguard import events
from nanobot_dreamguard.admin.migrations.unsorted_notes import PAGE_PATH
from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.cli.app import COMMANDS
from nanobot_dreamguard.event_log import MAX_FILE_BYTES, open_event_log, read_events
from nanobot_dreamguard.memory.notes import MEMORY
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import State
from testbed.scenarios import SHORT_MEMORY

ROOT = Path(__file__).parents[2]


def test_version_1_of_every_format_opens(new_bot):
    """tests/v1 is what 0.1.0 left after a failed run, and a kill in the next."""
    new_bot.write(".nanobot/workspace-id", "0" * 32)
    shutil.copytree(ROOT / "tests/v1", new_bot.config_path.parent / "dreamguard" / ("0" * 32))
    new_bot.write("memory/MEMORY.md", SHORT_MEMORY.replace("tea", "coffee"))
    new_bot.write("skills/new/SKILL.md", "New.\n")

    code, status = new_bot.get_status()
    assert (code, status["slice_records"], status["runs"][0]["turns"]) == (1, 1, 18)
    assert "(cycle)" in status["reason"]
    timeline = new_bot.run_cli("events", "--run", status["runs"][0]["run"]).stdout
    assert (timeline.count(" turn "), timeline.count("dreamguard.aborted")) == (18, 2)
    assert new_bot.run_cli("skip", "--yes").returncode == 0  # which recovers first
    assert new_bot.read("memory/MEMORY.md") == SHORT_MEMORY
    assert not (new_bot.workspace / "skills/new").exists()


def test_version_1_of_the_state_keeps_what_was_learnt():
    kept = {
        "position": {"cursor": 7, "record": 8, "offset": 900},
        "failures": 2,
        "cause": "no_op_edits",
    }
    limits = {"records": 2, "bytes": 4000, "inline": True, "stalls": 1}
    state = State.model_validate({"v": 1, "pace": limits, **kept}).model_dump(mode="json")
    assert kept.items() <= state.items() and limits.items() <= state["own"]["pace"].items()


@pytest.fixture
def upgraded(new_bot):
    """tests/v2 is what 0.2.1 left after it had filed three facts and withheld a password."""
    new_bot.write(".nanobot/workspace-id", "0" * 32)
    shutil.copytree(ROOT / "tests/v2/guard", new_bot.config_path.parent / "dreamguard" / ("0" * 32))
    shutil.copytree(ROOT / "tests/v2/memory", new_bot.workspace / "memory", dirs_exist_ok=True)
    new_bot.write("memory/.dream_cursor", "3")
    return new_bot


def test_version_2_opens_and_its_page_is_pointed_out_but_untouched(upgraded):
    before = upgraded.read_memory_files()
    status = upgraded.get_status()[1]
    assert (status["fitness"]["failed_runs"], status["runs"][0]["outcome"]) == (2, "filed")
    assert any("requeue" in warning for warning in status["warnings"])
    assert "+- 2027-01-01 [permanent] Fact 1" in upgraded.run_cli("diff").stdout
    assert "Version 0.2 kept too little" in upgraded.run_cli("undo").stdout
    assert upgraded.read_memory_files() == before


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("page", [True, False])
def test_requeue_hands_the_page_over_once_and_keeps_the_users_lines(upgraded, newline, page):
    moved, own = "- 2027-01-01 [permanent] Fact 2: item 2 is noted.\n", "- 2020-01-01 My own.\n"
    text = upgraded.read(MEMORY).replace(moved, own).replace("tea.\n", f"tea.\n{moved}")
    upgraded.write(MEMORY, text.replace("\n", newline))
    if not page:
        (upgraded.workspace / PAGE_PATH).unlink()
    counts = [json.loads(upgraded.run_cli("requeue", "-y", "--json").stdout) for _ in range(2)]
    assert counts == [{"facts": 3 if page else 1, "records": 1}, {"facts": 0, "records": 0}]
    assert upgraded.read(MEMORY) == (SHORT_MEMORY + moved + own).replace("\n", newline)
    assert not (upgraded.workspace / PAGE_PATH).exists()
    assert "2027-01-01  dreamguard:  [permanent] Fact 1" in upgraded.run_cli("waiting").stdout


def test_the_manual_lists_every_event_field_cause_and_command():
    manual = (ROOT / "docs/events.md").read_text()
    rows = re.findall(r"^\| `(dreamguard\.\w+)` \|.*\|(.*)\|$", manual, re.MULTILINE)
    kinds = [
        kind for kind in vars(events).values() if events.Event in getattr(kind, "__mro__", ())[1:]
    ]
    assert {name: {*re.findall(r"`(\w+)`", own)} for name, own in rows} == {
        kind.name: {field.name for field in fields(kind)} - {"message", "cause"} for kind in kinds
    }
    assert [cause for cause in Cause if f"`{cause}`" not in manual] == []
    commands = (ROOT / "docs/commands.md").read_text()
    assert [
        name
        for panel in COMMANDS.values()
        for name in panel
        if f"`dreamguard {name}" not in commands
    ] == []


def test_the_state_directory_stays_bounded_and_drops_the_oldest(tmp_path):
    paths = StatePaths(tmp_path, tmp_path, "id")
    log = open_event_log(paths.events, lambda level, line: None)
    for n in range(150):
        log.bind(run=n)(events.Notice(message="x" * 20_000))
        for path in (paths.get_timeline(str(n)), paths.get_discarded_directory("run", n)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("x")
            os.utime(path, (n // 9, n // 9))
    paths.enforce_retention()
    assert sum(path.stat().st_size for path in paths.path.glob("events*")) < 2.1 * MAX_FILE_BYTES
    assert next(read_events(paths.events))["run"] == 149
    assert {int(path.stem) for path in paths.path.glob("timelines/*")} == {*range(50, 150)}
    assert paths.list_discarded_directories("run") == [
        paths.get_discarded_directory("run", n) for n in range(130, 150)
    ]
