"""nanobot's versions and wordings, and how to read its tools' calls.

tests/unit/test_dialect.py checks each wording against every supported version.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import nanobot

lazy from nanobot_dreamguard.detection.tool_calls import CallClass, Edit, ToolCall, ToolOperation
lazy from nanobot_dreamguard.memory.notes import get_note_key

VERSION = str(nanobot.__version__)
MIN_VERSION = "0.3.5"  # 0.3.0 moves the cursor after an unfinished run
TESTED_VERSIONS = ("0.3.5", "0.5.0")

_TEMPLATES = files("nanobot") / "templates"
RANGE_TEMPLATE = "agent/dream_history.md"

#: 0.5.0 names a range of lines for the model to read. 0.3.5 puts the records in the prompt.
READS_HISTORY = (_TEMPLATES / RANGE_TEMPLATE).is_file()
#: 0.3.5 has no summary for Dream or a subagent: its compaction drops the task itself.
COMPACTION_DROPS_THE_TASK = not READS_HISTORY
#: 0.3.5 logs a heartbeat or cron job as ok, whatever its stop reason, unless it raises.
JOBS_FAIL_BY_RAISING = not READS_HISTORY
#: The `LLMProvider` method that sends one try of a streamed request.
PROVIDER_TRY_METHOD = "_observed_chat_attempt" if READS_HISTORY else "_safe_chat_stream"

DREAM_SESSION = "dream:"
HEARTBEAT_SESSION = "heartbeat"
#: Keys of a turn's metadata, each with how the keys of the job's id and name begin.
JOB_TRIGGERS = frozendict(_cron_trigger="job", _local_trigger="trigger")

READ_RANGE = re.compile(r"Read lines (\d+)-(\d+)")
HISTORY_HEADING = "## Conversation History"
WITHHELD = "Error: read_file result was not sent"  # 0.5.0
RESTORE_COMMIT = "revert: undo"

TOKEN_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
COMPLETED = "completed"
CAPPED = "max_iterations"
EMPTY_REPLY = "empty_final_response"
OVERFLOW_ERROR = "ContextWindowExceededError"
SUMMARY_ERROR = "ArchiveError"  # 0.5.0, for any failure of a summary request

READ_TOOL = "read_file"
WRITE_TOOLS = frozenset({"apply_patch", "edit_file", "write_file"})
#: These poll by design: each tool, with the arguments that make the call a wait.
WAITING_TOOLS = frozendict(exec_session={}, list_exec_sessions={}, subagent={"action": "check"})
SPAWNING_TOOLS = frozendict(spawn={}, subagent={"action": "create"})
SUBAGENT_STARTED = re.compile(r"\] started \(id: ([\w-]+)\)")
SUBAGENT_TASK_ID = "subagent_task_id"  # in the metadata of a subagent's report
WRITE_TARGETS = (
    "agent.tools.filesystem:WriteFileTool.file_edit_targets",  # 0.5.0
    "utils.file_edit_events:resolve_file_edit_paths",  # 0.3.5
)

NUMBERED_LINE = re.compile(r"^(\d{1,7})\| (.*)$", re.MULTILINE)
UNCHANGED_FILE = "[File unchanged"
END_OF_FILE = "\n\n(End of file"
DEFAULT_READ_LIMIT = 2000
_EMPTY_FILE = "(Empty file"
_MISSING_FILE = "Error: File not found"
_NO_SUCH_TOOL = re.compile(r"Error: Tool '.*' not found")
_MAX_READ_LINES = 20_000  # that one read is taken to show; nanobot's limit on size allows fewer


def describe_call(
    call: ToolCall, resolve_path: Callable[[str], str | None] | None = None
) -> ToolCall:
    """Return `call` with its operation, path and edits filled in.

    With `resolve_path`, which returns canonical paths, the detector tracks each file by line.
    Omit it for a run with shell commands, since those can change files unobserved.
    """
    args = call.args if isinstance(call.args, dict) else {}
    result = call.result
    if call.error and _NO_SUCH_TOOL.match(result):
        if call.tool == READ_TOOL:  # withdrawn after a loop of reads
            return call._replace(operation=ToolOperation.READ)
        return call._replace(
            tool="unknown", result="", operation=ToolOperation.INVENTED, edits=parse_edits(args)
        )
    if call.tool in WAITING_TOOLS and WAITING_TOOLS[call.tool].items() <= args.items():
        return call._replace(operation=ToolOperation.WAIT)
    if call.tool in SPAWNING_TOOLS and SPAWNING_TOOLS[call.tool].items() <= args.items():
        task = " ".join(str(args.get("task")).split())  # its label does not make it other work
        return call if call.error else call._replace(operation=ToolOperation.SPAWN, args=task)
    if not resolve_path and call.tool == READ_TOOL and result.startswith(UNCHANGED_FILE):
        return call._replace(call_class=CallClass.SEEN)
    if not resolve_path or call.tool not in (READ_TOOL, *WRITE_TOOLS):
        return call
    edits = parse_edits(args)
    path = resolve_path(edits[0].path) if edits else None
    call = call._replace(path=path, is_missing=result.startswith(_MISSING_FILE))
    if call.tool != READ_TOOL:
        return call._replace(
            operation=ToolOperation.DRY_RUN if is_dry_run(args) else ToolOperation.WRITE,
            edits=edits,
        )
    is_elided = result.startswith(UNCHANGED_FILE)
    return call._replace(
        operation=ToolOperation.READ, lines=_parse_line_range(args, result), is_elided=is_elided
    )


def _parse_line_range(args: dict[str, object], result: str) -> range:
    if numbered := NUMBERED_LINE.match(result):
        first = int(numbered[1])
        count = result.partition("\n\n")[0].count("\n") + 1
    elif result.startswith(UNCHANGED_FILE):
        first = _get_int_argument(args, "offset", 1)
        count = _get_int_argument(args, "limit", DEFAULT_READ_LIMIT)
    else:
        return range(1 if result.startswith(_EMPTY_FILE) else 0)  # line 0 stands for "it is empty"
    return range(first, first + min(count, _MAX_READ_LINES))


def _get_int_argument(args: dict[str, object], name: str, default: int) -> int:
    value = str(args.get(name))
    return int(value[:9]) if value.isdecimal() else default


def parse_edits(args: dict[str, Any]) -> list[Edit]:
    """Return one `Edit` for each entry of `args["edits"]`, or one for `args` itself."""
    if "content" in args and isinstance(args.get("path"), str):  # inside a patch it means nothing
        return [Edit(args["path"], None, str(args["content"]))]
    return [
        Edit(
            part["path"],
            "" if part.get("action") == "add" else str(part.get("old_text") or ""),
            str(part.get("new_text") or ""),
            bool(part.get("replace_all")),
        )
        for part in (args["edits"] if isinstance(args.get("edits"), list) else [args])
        if isinstance(part, dict) and isinstance(part.get("path"), str)
    ]


def is_dry_run(args: dict[str, Any]) -> bool:
    return args.get("dry_run") is True


@cache
def get_template_keys() -> frozenset[str]:
    """Return the note keys of the memory files as nanobot creates them."""
    paths = (_TEMPLATES / name for name in ("SOUL.md", "USER.md", "memory/MEMORY.md"))
    texts = (path.read_text(encoding="utf-8") for path in paths if path.is_file())
    return frozenset(get_note_key(line) for text in texts for line in text.splitlines())


def is_loadable_skill(text: str) -> bool:
    metadata = resolve_name("nanobot.agent.skills:parse_skill_metadata")(text) or {}
    return bool(metadata.get("description"))


def get_write_targets(tool: Any, params: Any, workspace: Path) -> list[Path]:
    """Return the permitted paths that `tool` will write with `params`."""
    if hasattr(tool, "file_edit_targets"):
        return [target.path for target in tool.file_edit_targets(params)]
    if tool.name not in WRITE_TOOLS:
        raise LookupError("a tool that writes, but does not say where")
    return list(resolve_name(f"nanobot.{WRITE_TARGETS[1]}")(tool.name, tool, workspace, params))


def was_just_restored(workspace: Path) -> bool:
    """Return whether the last commit of the memory is one that `/dream-restore` made."""
    commits = resolve_name("nanobot.utils.gitstore:GitStore")(workspace, []).log(max_entries=1)
    return any(commit.message.startswith(RESTORE_COMMIT) for commit in commits)


def parse_dream_command(message: str) -> list[str] | None:
    """Return the words after `/dream`, or None for any other message."""
    words = message[:1000].lower().split()
    return words[1:] if words and words[0].partition("@")[0] == "/dream" else None
