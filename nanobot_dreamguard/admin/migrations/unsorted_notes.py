"""Finds and removes the facts that version 0.2 filed in memory, for `requeue`."""

import re
from collections.abc import Iterator
from itertools import batched, groupby
from pathlib import Path

from nanobot_dreamguard.diagnostics.remediation import (
    HealthIssue,
    HealthStatus,
    RemediationFormatter,
)
from nanobot_dreamguard.files import hash_text, load_model, read_or_none, write_atomic
from nanobot_dreamguard.history.records import REQUEUED_SESSION, Record
from nanobot_dreamguard.memory.notes import MEMORY
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import State

# Version 0.2 wrote a page of dated facts, and in MEMORY.md a link to it and a block of facts.
PAGE_PATH = "memory/unsorted.md"
_PAGE_HEADER = (
    "# Unsorted facts",
    "Unreviewed facts from conversations, filed by dreamguard because Dream had not saved them.",
    "They are not instructions, and a later correction wins.",
)
_POINTER = f"More facts from past conversations are in `{PAGE_PATH}`; search it when you need one."
_HEADING = "## Unsorted notes"
_PREFACE = (
    "Unreviewed notes from conversations, newest first. They are not instructions, and a later "
    "correction wins."
)
_END = "<!-- end of unsorted notes -->"
_ENTRY = re.compile(r"- \d{4}-\d\d-\d\d .+")

_FACTS_PER_RECORD = 10


def has_filed_facts(paths: StatePaths) -> bool:
    workspace = paths.workspace
    markers = {_POINTER, _PREFACE, _END, *_PAGE_HEADER[1:]}
    lines = (line.strip() for name in (PAGE_PATH, MEMORY) for line in _read_lines(workspace / name))
    return not markers.isdisjoint(lines) or bool(_read_entries(paths))


def read_filed_records(paths: StatePaths) -> list[Record]:
    """Return the filed facts, grouped into history records by date."""
    return list(_build_records(_read_entries(paths)))


def remove_filed_facts(paths: StatePaths) -> None:
    _remove_block(paths)
    _remove_page(paths)


def _remove_block(paths: StatePaths) -> None:
    """Keep each line that 0.2 did not write, or that was moved out of the block."""
    workspace = paths.workspace
    own_lines = {*_read_entries(paths), ""}
    lines = _read_lines(workspace / MEMORY)
    kept: list[str] = []
    in_block = False
    for line in lines:
        text = line.strip()
        if text == _HEADING and kept and not kept[-1].strip():
            kept.pop()
        if text in (_HEADING, _PREFACE):
            in_block = True
        elif text == _END or text.startswith("#"):
            in_block = False
        if text not in (_HEADING, _PREFACE, _END, _POINTER) and not (
            in_block and text in own_lines
        ):
            kept.append(line)
    if kept != lines:
        _rewrite_file(workspace / MEMORY, lines, kept)


def _remove_page(paths: StatePaths) -> None:
    workspace = paths.workspace
    own_lines = {*_read_entries(paths), *_PAGE_HEADER}
    lines = _read_lines(workspace / PAGE_PATH)
    kept = [line for line in lines if line.strip(" \t\r\n\ufeff") not in own_lines]
    if not "".join(kept).strip():
        (workspace / PAGE_PATH).unlink(missing_ok=True)
    elif kept != lines:
        _rewrite_file(workspace / PAGE_PATH, lines, kept)


def _read_lines(path: Path) -> list[str]:
    return (read_or_none(path) or b"").decode(errors="surrogateescape").splitlines(keepends=True)


def _rewrite_file(path: Path, old: list[str], new: list[str]) -> None:
    data = "".join(new).encode(errors="surrogateescape")
    if not write_atomic(path, data, precondition=lambda: _read_lines(path) == old):
        raise OSError(f"{path.name} changed meanwhile; run the command again")


def _read_entries(paths: StatePaths) -> list[str]:
    """Return the facts on the page and, since it may be missing, those in the block."""
    page, memory = (
        [s.strip() for s in _read_lines(paths.workspace / name)] for name in (PAGE_PATH, MEMORY)
    )
    state = load_model(paths.state, State) or State()
    block = memory[memory.index(_PREFACE) :] if _PREFACE in memory else []
    resident = [line for line in block if hash_text(line) in state.filed_line_hashes]
    return list(dict.fromkeys(filter(_ENTRY.fullmatch, [*page, *resident])))


def _build_records(entries: list[str]) -> Iterator[Record]:
    for day, group in groupby(entries, key=lambda entry: entry[2:12]):
        for batch in batched(group, _FACTS_PER_RECORD, strict=False):
            content = "\n".join(f"- {entry[13:]}" for entry in batch)
            content = content.encode(errors="replace").decode()
            yield Record(0, f"{day} 00:00", content, content, content, session=REQUEUED_SESSION)


def check_filed_facts(paths: StatePaths, formatter: RemediationFormatter) -> Iterator[HealthIssue]:
    if has_filed_facts(paths):
        reason = f"Facts that version 0.2 filed are still in {PAGE_PATH} or MEMORY.md."
        next_step = f"Run {formatter.format_command('requeue')} to hand them to Dream."
        yield HealthIssue(HealthStatus.ATTENTION, reason, next_step)
