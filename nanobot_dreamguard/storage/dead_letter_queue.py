"""`skipped/`: a copy of each record that the cursor passed without a committed attempt."""

from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.files import hash_text, write_atomic
from nanobot_dreamguard.history.records import Record, read_records
from nanobot_dreamguard.storage.paths import StatePaths


class DeadLetter(NamedTuple):
    path: Path
    records: list[Record]  # empty if the file is damaged


def add_dead_letter(paths: StatePaths, record: Record) -> Path:
    copy = paths.skipped / f"{record.cursor}-{hash_text(record.raw)}.jsonl"
    write_atomic(copy, record.raw.encode())
    return copy


def list_dead_letters(paths: StatePaths) -> list[Path]:
    return sorted(paths.skipped.glob("*.jsonl"), key=lambda path: (len(path.name), path.name))


def read_dead_letters(paths: StatePaths) -> list[DeadLetter]:
    return [DeadLetter(path, read_records(path)) for path in list_dead_letters(paths)]
