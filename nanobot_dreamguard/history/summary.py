"""Counts pending records without decoding their content, so that `status` stays fast."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.files import get_stat_fingerprint
from nanobot_dreamguard.history.records import HISTORY, parse_day, parse_records, read_cursor
from nanobot_dreamguard.size_limits import MAX_HISTORY_BYTES, check_file_size

#: The start of a record as nanobot writes it. Any other line goes through the JSON parser.
_RECORD_HEADER = re.compile(
    rb'\{"cursor": (\d{1,18}), "timestamp": "([ -!#-\[\]-~]*)", "content": "'
)
_RECORD_ENDINGS = (b'"}\n', b'"}\r\n')


class PendingSummary(NamedTuple):
    record_count: int
    oldest_day: str | None


def summarize_pending(workspace: Path, is_excluded: Callable[[int], bool]) -> PendingSummary:
    cursor = read_cursor(workspace)
    timestamps = [
        timestamp
        for record_cursor, timestamp in read_timestamps(workspace).items()
        if record_cursor > cursor and not is_excluded(record_cursor)
    ]
    return PendingSummary(len(timestamps), min(map(parse_day, set(timestamps)), default=None))


def read_timestamps(workspace: Path) -> dict[int, str]:
    """Return the timestamp of every record, by cursor."""
    path = workspace / HISTORY
    check_file_size(path, MAX_HISTORY_BYTES)
    return _read_timestamps(path, get_stat_fingerprint(path))


@lru_cache(maxsize=1)
def _read_timestamps(path: Path, _fingerprint: object) -> dict[int, str]:
    return dict(_scan_headers(path))


def _scan_headers(path: Path) -> Iterator[tuple[int, str]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            header = _RECORD_HEADER.match(line)
            if header and line.endswith(_RECORD_ENDINGS) and line.find(b'{"cursor"', 1) < 0:
                yield int(header[1]), header[2].decode()
            else:
                text = line.decode("utf-8-sig", errors="replace")
                yield from ((record.cursor, record.time) for record in parse_records([text]))
