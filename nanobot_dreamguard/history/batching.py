"""How much of the pending history one attempt takes."""

from bisect import bisect_right
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from itertools import accumulate

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.history.records import Record

DEFAULT_BATCH_SIZE = 20  # records, as nanobot 0.3.5 takes them; a retry or a backlog starts here
_MAX_STALL_COUNT = 2
_MIN_CHUNK_BYTES = 4000
_MIN_CHUNK_BYTES_ON_OVERFLOW = 1000
_CONTINUED = "[continued from the last batch] "
_STORED_KEYS = frozendict(
    max_records="records",
    max_bytes="bytes",
    stall_count="stalls",
    window_tokens="window",
    window_bytes="room",
)


class Position(BaseModel, frozen=True):
    """The cursor and, within an oversized `record`, the `offset` in characters that is done."""

    cursor: NonNegativeInt = 0
    record: int | None = None
    offset: NonNegativeInt = 0


@dataclass(frozen=True)
class Batch:
    records: Sequence[Record]
    end: Position  # after this batch commits
    inline: bool  # the records are in the prompt; otherwise the model must read them

    @property
    def is_minimal(self) -> bool:
        max_bytes = _MIN_CHUNK_BYTES + len(_CONTINUED)
        return len(self.records) == 1 and get_record_bytes(self.records[0]) <= max_bytes


class BatchLimits(BaseModel, frozen=True):
    """What a model has proved able to handle. It is stored between runs."""

    model_config = ConfigDict(
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    max_records: PositiveInt | None = None
    max_bytes: PositiveInt | None = None
    inline: bool = False
    stall_count: NonNegativeInt = 0  # each doubles the stall timeout
    window_tokens: PositiveInt | None = None  # at which the model's server cuts a prompt
    window_bytes: PositiveInt | None = None  # of records, that fit in that window

    def shrink_after(self, failed: Batch, cause: Cause) -> BatchLimits:
        """Allow a third of the records in `failed`, or half of its only record."""
        if cause is Cause.UNREAD:
            return replace(self, inline=True)
        limits = self
        if cause is Cause.STALLED_CHECKPOINT:
            limits = replace(self, stall_count=min(self.stall_count + 1, _MAX_STALL_COUNT))
            if limits.stall_count == 1:
                return limits  # a slow model gets more time before it gets less work
        limits = replace(
            limits, max_records=min((len(failed.records) + 2) // 3, DEFAULT_BATCH_SIZE)
        )
        is_overflow = cause in (Cause.CONTEXT_OVERFLOW, Cause.PROMPT_CUT)
        min_bytes = _MIN_CHUNK_BYTES_ON_OVERFLOW if is_overflow else _MIN_CHUNK_BYTES
        record_bytes = get_record_bytes(failed.records[0])
        if len(failed.records) == 1 and record_bytes > min_bytes:
            return replace(limits, max_bytes=max(record_bytes // 2, min_bytes), inline=True)
        return limits

    def shrink_to_minimum(self, failed: Batch) -> BatchLimits:
        if get_record_bytes(failed.records[0]) <= _MIN_CHUNK_BYTES:
            return replace(self, max_records=1)
        max_bytes = min(self.max_bytes or _MIN_CHUNK_BYTES, _MIN_CHUNK_BYTES)
        return replace(self, max_records=1, max_bytes=max_bytes, inline=True)

    def clear_sizes(self) -> BatchLimits:
        return replace(self, max_records=None, max_bytes=None)

    def grow_after(self, committed: Batch) -> BatchLimits:
        """Double the limit that bounded `committed`."""
        max_records = self.max_records or DEFAULT_BATCH_SIZE
        if max_records <= len(committed.records):
            return replace(self, max_records=2 * len(committed.records))
        if self.max_bytes and self.max_bytes <= 2 * sum(map(get_record_bytes, committed.records)):
            return replace(self, max_bytes=2 * self.max_bytes)
        return self


def get_record_bytes(record: Record) -> int:
    return len(record.text.encode())


def build_batch(
    backlog: Sequence[Record], position: Position, limits: BatchLimits, max_batch_bytes: int
) -> Batch:
    """Return the first batch of `backlog`. A record over the byte limit is taken in chunks."""
    records = list(backlog[: limits.max_records])
    first = records[0]
    offset = position.offset if position.record == first.cursor else 0
    max_bytes = min(filter(None, (max_batch_bytes, limits.max_bytes, limits.window_bytes)))
    inline = limits.inline or offset > 0 or not all(record.is_addressable for record in records)
    if inline:
        remainder = first.text[offset:]
        chunk = remainder.encode()[:max_bytes].decode(errors="ignore")
        if chunk != remainder:
            chunk = chunk[: chunk.rfind(" ", len(chunk) // 2) + 1] or chunk
        content = chunk.removeprefix(f"[{first.time}] ")
        records[0] = first._replace(content=content, text=_CONTINUED + chunk if offset else chunk)
        if chunk != remainder:
            end = Position(cursor=position.cursor, record=first.cursor, offset=offset + len(chunk))
            return Batch(records[:1], end, inline=True)
    total_bytes = list(accumulate(map(get_record_bytes, records)))
    record_count = max(bisect_right(total_bytes, max_bytes), 1)
    return Batch(records[:record_count], Position(cursor=records[record_count - 1].cursor), inline)
