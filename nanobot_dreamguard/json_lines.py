"""Reads files of versioned JSON lines."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

from nanobot_dreamguard.events import StoredEvent

type DamagedLineHandler = Callable[[bytes], None] | None


def parse_json_lines(
    data: bytes, on_damaged: DamagedLineHandler = None, max_version: int = 1
) -> Iterator[StoredEvent]:
    """Yield the records up to `max_version`. `find_newer_files` reports the later ones."""
    for line in filter(bytes.strip, data.splitlines()):
        record = None
        with suppress(ValueError):
            record = json.loads(line)
        if isinstance(record, dict) and type(record.get("v")) is int:
            if record["v"] <= max_version:
                yield cast(StoredEvent, record)
        elif on_damaged:
            on_damaged(line)


class FileTailer:
    """Reads each line of growing files once, even if a file is renamed."""

    def __init__(self, max_version: int = 1) -> None:
        self._max_version = max_version
        self.offsets: dict[tuple[int, bytes], int] = {}
        self.incomplete_line_count = 0  # lines without their end, in the last read
        self.has_missing_files = False  # a file of an earlier read was not in the last one

    def read(self, paths: list[Path], on_damaged: DamagedLineHandler = None) -> list[StoredEvent]:
        records: list[StoredEvent] = []
        self.incomplete_line_count = 0
        missing_identities = set(self.offsets)
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
                # A file is known by its first line too, since a new one may reuse an inode.
                identity = (os.fstat(file.fileno()).st_ino, file.readline())
                missing_identities.discard(identity)
                start = file.seek(self.offsets.get(identity, 0))
                lines, newline, rest = file.read().rpartition(b"\n")
                self.offsets[identity] = start + len(lines) + len(newline)
                self.incomplete_line_count += bool(rest)
                records += parse_json_lines(lines, on_damaged, self._max_version)
        self.has_missing_files = bool(missing_identities)
        return records
