"""nanobot's wordings, checked against the nanobot that is installed. CI runs each version."""

import asyncio
import json
import re
from pathlib import Path

import nanobot
import pytest
from nanobot.agent.memory import MemoryStore
from nanobot.agent.runner import AgentRunner

from nanobot_dreamguard.detection.tool_calls import (
    CallClass,
    CallLabel,
    ClassifiedCall,
    ToolCall,
    ToolOperation,
)
from nanobot_dreamguard.history import facts
from nanobot_dreamguard.history.records import read_pending_records
from nanobot_dreamguard.integration import dialect, patches, prompts
from nanobot_dreamguard.integration.compatibility import find_incompatibility
from nanobot_dreamguard.plugin import uninstall_guard

NEW = dialect.READS_HISTORY


def test_this_nanobot_is_one_that_we_claim():
    assert (find_incompatibility(), dialect.VERSION in dialect.TESTED_VERSIONS) == (None, True)


@pytest.fixture
def memory(tmp_path):
    memory = MemoryStore(tmp_path)
    memory.append_history("A fact.")
    return memory


@pytest.fixture
def call(memory):
    """Runs one of Dream's real tools, and reads the call as the guard does."""
    tools = memory.build_dream_tools()

    def call(tool, **args):
        result = asyncio.run(tools.execute(tool, args))
        return dialect.describe_call(ToolCall(tool, args, result, result.startswith("Error")), str)

    return call


def test_the_prompt_and_the_tools_are_named_as_we_read_them(memory):
    prompt, tools = memory.build_dream_prompt()[0], memory.build_dream_tools()
    assert dialect.HISTORY_HEADING in prompt
    assert bool(dialect.READ_RANGE.search(prompt)) is NEW
    assert memory.dream_session_key().startswith(dialect.DREAM_SESSION)
    known = {dialect.READ_TOOL, *dialect.WRITE_TOOLS}
    assert {*tools.tool_names} == known - ({"edit_file"} if NEW else set())


def test_reads_are_understood(call, tmp_path):
    (tmp_path / "a").write_text("w\n\ny\nz\n")
    (tmp_path / "empty").touch()
    assert call("read_file", path="a", offset=2, limit=2).lines == range(2, 4)
    whole = call("read_file", path="a")
    assert (whole.operation, whole.path, whole.lines) == (ToolOperation.READ, "a", range(1, 5))
    assert dialect.END_OF_FILE in whole.result
    assert call("read_file", path="empty").lines == range(1)
    assert call("read_file", path="none").is_missing
    assert call("invented", path="a").operation is ToolOperation.INVENTED


@pytest.mark.parametrize("text", ["x\nx\n", "x\r\nx\r\n", "x\nx"])
def test_each_write_does_what_we_predict(call, tmp_path, text):
    name = "memory/MEMORY.md"
    add = {"path": name, "action": "add", "new_text": "y"}
    swap = {"path": name, "action": "replace", "old_text": "x\nx", "new_text": "y\nz"}
    writes = [
        ("write_file", {"path": name, "content": "y\n"}),
        ("apply_patch", {"edits": [add]}),
        ("apply_patch", {"edits": [{**add, "content": "y", "old_text": "x", "replace_all": True}]}),
        *[("apply_patch", {"edits": [swap]})] * text.endswith("\n"),
        *[("edit_file", {"path": name, "old_text": "x", "new_text": "y", "replace_all": True})]
        * (not NEW),
    ]
    for tool, args in writes:
        (tmp_path / name).write_bytes(text.encode())
        (edit,) = call(tool, **args).edits
        assert edit.apply_to(text)[1] == (tmp_path / name).read_bytes().decode(), args
    before = (tmp_path / name).read_bytes()
    assert call("apply_patch", edits=[add], dry_run=True).operation is ToolOperation.DRY_RUN
    assert (tmp_path / name).read_bytes() == before


def test_the_calls_that_a_hint_spells_out_work(call, tmp_path):
    text = prompts.format_dream_next_step(
        ClassifiedCall("a", None, CallClass.SEEN, 0, CallLabel()), read_pending_records(tmp_path)
    )
    spelled_calls = re.findall(r"(\w+) with (\{.*?\})[ .]", text)
    read, write = (call(tool, **json.loads(args)) for tool, args in spelled_calls)
    assert "A fact." in read.result and not write.error
    assert "- <the fact>" in (tmp_path / "memory/MEMORY.md").read_text()


def test_we_know_each_mark_that_the_archiver_is_told_to_use():
    path = Path(nanobot.__file__).parent / "templates/agent/consolidator_archive.md"
    marks = set(re.findall(r"\[(\w+)\]", path.read_text(encoding="utf-8"))) - {"mark"}
    assert {*facts.LASTING_MARKS} <= marks <= {*facts.MARKS}


@pytest.mark.parametrize(
    ("file", "phrases"),
    [
        (
            "agent/tools/filesystem.py",
            [dialect.UNCHANGED_FILE, f"LIMIT = {dialect.DEFAULT_READ_LIMIT}"],
        ),
        ("agent/tools/exec_session.py", [f'"{name}"' for name in [*dialect.WAITING_TOOLS][:2]]),
        ("agent/memory.py", ["[RAW]", *[f"class {dialect.SUMMARY_ERROR}"] * NEW]),
        ("agent/runner.py", [f'"{dialect.CAPPED}"', f'"{dialect.EMPTY_REPLY}"']),
        (
            "llm_usage/context.py",
            [f'"{n}"' for n in (dialect.HEARTBEAT_SESSION, *dialect.JOB_TRIGGERS)],
        ),
        ("utils/gitstore.py", [dialect.RESTORE_COMMIT]),
    ],
)
def test_the_other_phrases_are_in_nanobots_source(file, phrases):
    source = (Path(nanobot.__file__).parent / file).read_text(encoding="utf-8")
    assert phrases
    assert [phrase for phrase in phrases if phrase not in source] == []


def test_only_a_version_that_reads_history_withholds_results():
    path = Path(nanobot.__file__).parent / "agent/context_governance.py"
    assert (dialect.WITHHELD in path.read_text(encoding="utf-8")) is NEW


def test_installing_twice_and_uninstalling_twice_leaves_nanobot_as_it_was():
    original = AgentRunner.run
    for _ in range(2):
        patches.install_patches()
    assert AgentRunner.run.__wrapped__ is original
    for _ in range(2):
        uninstall_guard()
    assert AgentRunner.run is original
