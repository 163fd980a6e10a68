"""The records of `memory/history.jsonl`, and Dream's cursor into them.

Read here rather than through nanobot's `MemoryStore`, which creates and migrates files when it is
built, skips records that share a line, and does not give the lines that a model must be shown.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.size_limits import MAX_HISTORY_BYTES, check_file_size

HISTORY = Path("memory/history.jsonl")
CURSOR = Path("memory/.dream_cursor")
COUNTER = Path("memory/.cursor")  # the last number that nanobot gave to a record

REQUEUED_SESSION = "dreamguard:"  # begins the session key of a record that `requeue` added

_START = re.compile(r'\{\s*"(?:cursor|timestamp|content)"')
_DAY = re.compile(r"\d{4}-(?:0[1-9]|1[0-2])-\d\d", re.ASCII)
_FIELDS = ("cursor", "timestamp", "content", "session_key")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    cursor: int
    time: str
    content: str
    text: str  # as a prompt gives it
    raw: str  # as the file has it
    first_line: int = 0  # as `read_file` counts lines, which also end at U+2028
    last_line: int = 0
    session: str = ""
    is_addressable: bool = True  # nanobot's prompt can send the model to its lines

    @property
    def day(self) -> str:
        return parse_day(self.time)


def parse_day(timestamp: str) -> str:
    day = _DAY.match(timestamp)
    return day[0] if day else "undated"


def read_cursor(workspace: Path, name: Path = CURSOR) -> int:
    with suppress(OSError, ValueError):
        return int((workspace / name).read_text(encoding="utf-8-sig"))
    return 0


def get_last_cursor(workspace: Path, cursors: Iterable[int]) -> int:
    """Return the highest cursor that nanobot has assigned."""
    return max([read_cursor(workspace, COUNTER), *cursors])


def read_pending_records(workspace: Path) -> list[Record]:
    return read_records(workspace / HISTORY, read_cursor(workspace))


def read_records(path: Path, after: int = -1) -> list[Record]:
    """Return the records with a cursor above `after`, in order. Lines that share one are joined."""
    check_file_size(path, MAX_HISTORY_BYTES)
    records: dict[int, Record] = {}
    with suppress(FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
        for record in parse_records(file):
            if record.cursor > after:
                previous = records.get(record.cursor)
                records[record.cursor] = _join_records(previous, record) if previous else record
    return [records[cursor] for cursor in sorted(records)]


def parse_records(lines: Iterable[str]) -> Iterator[Record]:
    last_line = 0
    for line in lines:
        first_line = last_line + 1
        last_line += len(line.splitlines())
        for entry, raw in _parse_entries(line):
            if record := _build_record(entry, raw, first_line, last_line):
                yield record if raw is line else record._replace(is_addressable=False)


def _parse_entries(line: str) -> Iterator[tuple[object, str]]:
    """Yield each JSON value of `line` with its text. A lost newline joins two records."""
    try:
        yield json.loads(line.strip()), line
    except ValueError, RecursionError:
        for start in _START.finditer(line):
            with suppress(ValueError, RecursionError):
                entry, end = _DECODER.raw_decode(line, start.start())
                yield entry, line[start.start() : end] + "\n"


def _build_record(entry: object, raw: str, first_line: int, last_line: int) -> Record | None:
    """Return None unless `entry` meets nanobot's rule for a well-formed record."""
    if not isinstance(entry, dict):
        return None
    cursor, time, content, session = map(entry.get, _FIELDS)
    if not (type(cursor) is int and type(time) is str and type(content) is str):
        return None
    if not (session is None or type(session) is str):
        return None
    text = f"[{time}] {content}"
    if not text.isascii():
        # A lone surrogate, which JSON allows, could not be sent to a provider.
        time, content, text = (s.encode(errors="replace").decode() for s in (time, content, text))
    return Record(cursor, time, content, text, raw, first_line, last_line, session or "")


def _join_records(first: Record, second: Record) -> Record:
    return first._replace(
        content=f"{first.content}\n{second.content}",
        text=f"{first.text}\n{second.text}",
        raw=first.raw + second.raw,
        last_line=second.last_line,
        is_addressable=first.is_addressable and second.is_addressable,
    )
