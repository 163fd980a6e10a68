"""nanobot's stored Dream transcripts, with the requests that each made."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import ToolCall
from nanobot_dreamguard.diagnostics.usage_database import read_dream_requests
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.instance import Instance
from nanobot_dreamguard.integration.prompts import ABORT_NOTE, HINT_PREFIX
from nanobot_dreamguard.integration.sessions import DATABASE, get_session_file_name, query_database
from nanobot_dreamguard.pricing import Request

_ATTEMPT = re.compile(r"-[0-9a-f]{4}\.\d+$")  # ends the session key of each attempt


@dataclass
class Transcript:
    name: str
    turns: list[list[ToolCall]]
    guarded: bool = False  # it was an attempt of ours
    aborted: str | None = None  # the cause, if the guard ended it
    unread_lines: int | None = None  # of the history range that its prompt named
    requests: list[Request] = field(default_factory=list)


def read_transcripts(instance: Instance) -> list[Transcript]:
    """Return the transcripts, oldest first. Raise `sqlite3.Error` or `OSError`."""
    directory = instance.paths.sessions
    sessions = {
        key: rest
        for key, *rest in (*_read_session_files(directory), *_read_session_database(directory))
    }
    transcripts = []
    for key, (created, updated, messages) in sorted(sessions.items(), key=lambda item: item[1][0]):
        transcript = _parse_transcript(key, messages)
        start, end = (
            datetime.fromisoformat(timestamp).timestamp() for timestamp in (created, updated)
        )
        transcript.requests = read_dream_requests(instance.data_dir, start, end)
        transcripts.append(transcript)
    return transcripts


def _read_session_files(directory: Path) -> Iterator[tuple[Any, ...]]:
    """0.3.5: a JSONL file for each session, named by its key in base64."""
    for path in directory.glob(f"{get_session_file_name(dialect.DREAM_SESSION)}*.jsonl"):
        records = []
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # a torn line
                records.append(json.loads(line))
        match records:
            case [{"key": key, "created_at": created, "updated_at": updated}, *messages]:
                yield key, created, updated, messages


def _read_session_database(directory: Path) -> Iterator[tuple[Any, ...]]:
    """0.5.0: one SQLite file."""
    path = directory / DATABASE
    sessions = "SELECT key, created_at, updated_at FROM sessions WHERE key GLOB 'dream:*'"
    for key, created, updated in query_database(path, sessions):
        rows = query_database(
            path, "SELECT record FROM messages WHERE session_key = ? ORDER BY position", key
        )
        yield key, created, updated, [json.loads(record) for (record,) in rows]


def _parse_transcript(name: str, messages: list[dict[str, Any]]) -> Transcript:
    transcript = Transcript(name, [], guarded=bool(_ATTEMPT.search(name)))
    calls_by_id: dict[str, Any] = {}
    for message in messages:
        content = message.get("content")
        text, _, _ = (content if isinstance(content, str) else "").partition(f"\n\n{HINT_PREFIX}")
        if message.get("role") == "assistant" and text.removeprefix(ABORT_NOTE) in set(Cause):
            transcript.aborted = text.removeprefix(ABORT_NOTE)
        if message.get("tool_calls"):
            calls_by_id = {call["id"]: call["function"] for call in message["tool_calls"]}
            transcript.turns.append([])
        elif function := calls_by_id.get(message.get("tool_call_id", "")):
            args = function["arguments"]
            with suppress(ValueError, TypeError):  # broken arguments stay text
                args = json.loads(args)
                if list(args) == ["arguments"]:  # nanobot unwraps these
                    args = args["arguments"]
                    args = json.loads(args)
            transcript.turns[-1].append(
                ToolCall(function["name"], args, text, text.startswith("Error"))
            )
    transcript.turns = [turn for turn in transcript.turns if turn]
    range_match = dialect.READ_RANGE.search(str(messages[0].get("content"))) if messages else None
    if range_match:
        calls = (dialect.describe_call(call, str) for turn in transcript.turns for call in turn)
        history_reads = (c for c in calls if "history.jsonl" in str(c.path) and not c.is_elided)
        read_line_numbers = {number for call in history_reads for number in call.lines}
        lines = range(int(range_match[1]), int(range_match[2]) + 1)
        transcript.unread_lines = len(lines) - sum(number in lines for number in read_line_numbers)
    return transcript
