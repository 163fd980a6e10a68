"""Removes from pending records the lines that 0.3.0's `forget` command had hidden from Dream.

`forgotten.jsonl` holds CRC-32 hashes of each fact's terms, so `_hash_terms` must keep producing
the hashes that 0.3.0 produced.
"""

import json
import re
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from copy import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
lazy from base64 import urlsafe_b64encode

from pydantic import BaseModel

from nanobot_dreamguard.files import create_private_directory, hash_text, write_atomic
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.history.facts import LABEL, Fact, parse_facts
from nanobot_dreamguard.history.records import HISTORY, Record, read_cursor, read_records
from nanobot_dreamguard.json_lines import parse_json_lines
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.text import BULLET, normalize_text, split_words

_OWNER = "(owner)"  # 0.3.0's name for the terminal and WebUI sessions together
_SYNONYMS_OF_LIKE = frozenset({"prefer", "want", "love", "enjoy"})
_NEGATION = re.compile(
    r"\b(?:not?|never|none|without|cannot|(?:dislike|hate|avoid)s?|nicht|nie|kein\w*|pas|non|não"
    r"|nunca|ikke|inte|niet|не|нет|никогда|без|không|chưa|tidak|नहीं|لا|לא)(?!\w)"
    r"|n't|!=|[不没沒无無未别안않]|ไม่|ない"
)


class _Entry(BaseModel, defer_build=True):
    conversation: str | None  # None matches every session
    terms: frozenset[int]


def remove_forgotten_facts(store: StateStore) -> None:
    """Rewrite the affected records, then move `forgotten.jsonl` to `migrated/`.

    The caller holds the lock. The move comes last, so an interrupted migration runs again.
    """
    paths = store.paths
    entries = list(map(_Entry.model_validate, parse_json_lines(paths.forgotten.read_bytes())))
    is_forgotten = partial(_is_forgotten, entries, cache(partial(_is_owner_session, paths)))
    if store.state.position.offset:  # removing lines would shift the offset within a record
        store.write(replace(store.state, position=Position(cursor=store.get_position().cursor)))
    _rewrite_file(paths, paths.workspace / HISTORY, read_cursor(paths.workspace), is_forgotten)
    for path in paths.skipped.glob("*.jsonl"):
        _rewrite_file(paths, path, -1, is_forgotten)
    paths.forgotten.replace(create_private_directory(paths.migrated) / paths.forgotten.name)


def _rewrite_file(
    paths: StatePaths, path: Path, after_cursor: int, is_forgotten: Callable[[Fact], bool]
) -> None:
    """Replace each affected record in `path`, after copying it to `migrated/`."""
    if not path.exists():
        return
    original = path.read_bytes()
    replacements: dict[int, str] = {}
    for record in read_records(path, after_cursor):
        content = _remove_lines(record, is_forgotten)
        if content != record.content:
            copy = paths.migrated / f"{record.cursor}-{hash_text(record.raw)}.jsonl"
            write_atomic(copy, record.raw.encode())
            replacements[record.cursor] = content
    if not replacements:
        return
    text = _replace_contents(original.decode(errors="surrogateescape"), replacements)
    data = text.encode(errors="surrogateescape")
    if not write_atomic(path, data, lambda: path.read_bytes() == original):
        raise OSError(f"{path.name} changed during the migration")


def _replace_contents(text: str, contents: dict[int, str]) -> str:
    """Set the content of the records in `contents`, and leave all other bytes as they are."""
    decoder = json.JSONDecoder()
    parts = []
    copied_until = 0
    for start in re.finditer(r'\{\s*"(?:cursor|timestamp|content)"', text):
        with suppress(ValueError):
            entry, end = decoder.raw_decode(text, start.start())
            cursor = entry.get("cursor")
            if type(cursor) is int and cursor in contents:
                entry["content"] = contents[cursor] or "(nothing)"
                contents[cursor] = ""  # `Record` joins the lines that share a cursor
                parts += [text[copied_until : start.start()], json.dumps(entry, ensure_ascii=False)]
                copied_until = end
    return "".join([*parts, text[copied_until:]])


def _remove_lines(record: Record, is_forgotten: Callable[[Fact], bool]) -> str:
    """Return the content without forgotten lines, or headings that have only such lines."""
    facts = list(parse_facts(record))
    removed = {fact.number for fact in facts if is_forgotten(fact)}
    for label in reversed([fact for fact in facts if removed and fact.mark == LABEL]):
        children = {f.number for f in facts if f.parent and f.parent.number == label.number}
        if children and children <= removed:
            removed.add(label.number)
    numbered = enumerate(record.content.split("\n"))
    return "\n".join(line for number, line in numbered if number not in removed)


def _is_forgotten(entries: list[_Entry], is_owner: Callable[[str], bool], fact: Fact) -> bool:
    """Match a forgotten line, a repeat of it with a few more terms, or a line nested under one."""
    line_terms = _hash_terms(fact.line)
    all_terms = _hash_terms(fact.text) if fact.parent else line_terms
    session = fact.record.session
    for entry in entries:
        if entry.terms <= all_terms and 2 * len(line_terms - entry.terms) <= len(line_terms):
            if entry.conversation in (None, session):
                return True
            if entry.conversation == _OWNER and is_owner(session):
                return True
    return fact.parent is not None and _is_forgotten(entries, is_owner, fact.parent)


def _hash_terms(text: str) -> frozenset[int]:
    terms = {word.removesuffix("s") for word in split_words(BULLET.sub("", text))}
    if terms & _SYNONYMS_OF_LIKE:
        terms = (terms - _SYNONYMS_OF_LIKE) | {"like"}
    if _NEGATION.search(normalize_text(text)):
        terms.add("¬")
    return frozenset(zlib.crc32(term.encode()) for term in terms or {normalize_text(text)})


def _is_owner_session(paths: StatePaths, session: str) -> bool:
    if not session.startswith("websocket:"):
        return not session or session.startswith("cli:")
    metadata = _read_session_metadata(paths, session)
    return metadata is None or metadata.get("webui") is True


def _read_session_metadata(paths: StatePaths, session: str) -> Any:
    """Return None if the session does not exist."""
    database = paths.sessions / "sessions.sqlite3"
    if database.exists():
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            sql = "SELECT metadata FROM sessions WHERE key = ?"
            for (text,) in connection.execute(sql, [session]):
                return json.loads(text)
    name = urlsafe_b64encode(session.encode()).decode().rstrip("=")
    with (
        suppress(FileNotFoundError, ValueError),
        (paths.sessions / f"{name}.jsonl").open("rb") as file,
    ):
        return json.loads(file.readline()).get("metadata", {})
    return None
