"""`spend/`: the tokens of all unattended work, by job, and the times of the daily notices.

It has one file of JSON lines for each UTC day. Other processes may append to the same files.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from nanobot_dreamguard.files import append_line
from nanobot_dreamguard.json_lines import FileTailer
from nanobot_dreamguard.pricing import RequestGroup
from nanobot_dreamguard.times import DAY_SECONDS, format_timestamp
from nanobot_dreamguard.tokens import TokenCounts

LEDGER_VERSION = 2
_RETENTION_DAYS = 35
_FLUSH_INTERVAL_SECONDS = 5
_MAX_CLOCK_SKEW_SECONDS = 300  # by which an entry may lie in the future, and still count


class Account(NamedTuple):
    """Whose request it is."""

    job: str  # "dream", "heartbeat" or "cron"
    name: str | None = None  # of the cron job
    part: str = "run"  # or "summary", "evaluator", "subagent" or "evaluation"


class LedgerEntry(BaseModel, defer_build=True):
    """Some requests of one account to one model, or one notice. Version 1 has no account."""

    v: int = LEDGER_VERSION
    time: float
    tokens: int = 0
    notice: str | bool | None = None  # its subject
    job: str | None = None
    name: str | None = None
    part: str = "run"
    source: str = ""  # nanobot's label for these requests
    provider: str = ""
    model: str = ""
    requests: int = 0
    counts: TokenCounts = TokenCounts()

    @property
    def request_group(self) -> RequestGroup:
        return RequestGroup(
            self.provider, self.model, int(self.time * 1000), self.requests, *self.counts
        )


class UsageLedger:
    def __init__(self, directory: Path, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self._directory = directory
        self._tailer = FileTailer(LEDGER_VERSION)
        self._entries: list[LedgerEntry] = []
        self._unwritable = deque[LedgerEntry](maxlen=20_000)
        self._unwritten: dict[tuple[object, ...], LedgerEntry] = {}
        self._flushed_at = clock()

    def add_request(
        self, account: Account, source: str, provider: str, model: str, counts: TokenCounts
    ) -> None:
        """Quick requests are merged into one entry, so that counting costs no noticeable time."""
        now = self.clock()
        key = (account, source, provider, model)
        if key not in self._unwritten:
            self._unwritten[key] = LedgerEntry(
                time=now, **account._asdict(), source=source, provider=provider, model=model
            )
        entry = self._unwritten[key]
        entry.requests += 1
        entry.tokens += counts.total
        entry.counts = TokenCounts(*map(add, entry.counts, counts, strict=True))
        if abs(now - self._flushed_at) > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        while self._unwritten:
            self._append_entry(self._unwritten.popitem()[1])
        self._flushed_at = self.clock()

    def list_recent_entries(self) -> list[LedgerEntry]:
        """Return the entries of the last 24 hours."""
        now = self.clock()
        with suppress(OSError):
            self._read_new_entries([self._get_path(now - DAY_SECONDS), self._get_path(now)])
        entries = (*self._entries, *self._unwritable, *self._unwritten.values())
        return [
            entry
            for entry in entries
            if now - DAY_SECONDS < entry.time < now + _MAX_CLOCK_SKEW_SECONDS
        ]

    def _read_new_entries(self, paths: list[Path]) -> None:
        self._entries += _parse_entries(self._tailer.read(paths))
        if self._tailer.has_missing_files:  # the day has changed, or a file was deleted
            self._tailer = FileTailer(LEDGER_VERSION)
            self._entries = list(_parse_entries(self._tailer.read(paths)))

    def read_entries(self, since: float) -> list[LedgerEntry]:
        first_path = self._get_path(since)
        paths = sorted(path for path in self._directory.glob("*.jsonl") if path >= first_path)
        return [
            entry
            for entry in _parse_entries(FileTailer(LEDGER_VERSION).read(paths))
            if entry.time >= since
        ]

    def claim_notice(self, subject: str) -> bool:
        """Return True once in 24 hours for each subject."""
        if any(entry.notice == subject for entry in self.list_recent_entries()):
            return False
        self._append_entry(LedgerEntry(time=self.clock(), notice=subject))
        return True

    def _get_path(self, seconds: float) -> Path:
        return self._directory / f"{format_timestamp(seconds)[:10]}.jsonl"

    def _append_entry(self, entry: LedgerEntry) -> None:
        path = self._get_path(self.clock())
        try:
            if not path.exists():
                oldest_path = self._get_path(self.clock() - _RETENTION_DAYS * DAY_SECONDS)
                for expired in filter(oldest_path.__gt__, self._directory.glob("*.jsonl")):
                    expired.unlink(missing_ok=True)
            fields = entry.model_dump(exclude_defaults=True)
            append_line(path, json.dumps({"v": LEDGER_VERSION, **fields}))
        except OSError:  # the budget then holds for as long as this process lives
            self._unwritable.append(entry)


def _parse_entries(records: Iterable[object]) -> Iterator[LedgerEntry]:
    for record in records:
        with suppress(ValidationError):
            yield LedgerEntry.model_validate(record)
