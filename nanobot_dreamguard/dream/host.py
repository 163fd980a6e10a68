"""What a run needs from nanobot, and which records nanobot's prompt covers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.trust import Evaluate
from nanobot_dreamguard.history.batching import Batch, Position
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.memory.notes import Memory
from nanobot_dreamguard.storage.state import ModelRole, State


@dataclass(frozen=True)
class DreamHost:
    #: Returns the cause if nanobot or the provider ended the attempt, and otherwise None.
    run_attempt: Callable[[Attempt], Awaitable[Cause | None]]
    evaluate_model: Evaluate
    memory: Memory
    models: Mapping[ModelRole, str]
    max_batch_bytes: Mapping[ModelRole, int]
    start_cursor: int  # when nanobot built its prompt
    target_cursor: int  # of the last record that the prompt covers
    prompt: str = ""  # empty if nanobot could not build one
    reads_history: bool = False  # the prompt names lines for the model to read
    is_manual: bool = False
    config_hash: str = ""

    def select_backlog(self, pending: Sequence[Record], state: State) -> list[Record]:
        """Return the `pending` records that this run takes."""
        records = [record for record in pending if not state.is_excluded(record.cursor)]
        if not state.has_backlog:  # only what nanobot asked for, and what it would never see
            hidden_cursors = (record.cursor for record in records if not record.is_addressable)
            last_cursor = max([self.target_cursor, *hidden_cursors])
            records = [record for record in records if record.cursor <= last_cursor]
        if state.excluded_ranges:  # a range of lines would include the excluded records
            records = [record._replace(is_addressable=False) for record in records]
        return records

    def build_default_batch(self, backlog: Sequence[Record]) -> Batch | None:
        """Return the batch of nanobot's own prompt, unless that omits or truncates a record."""
        records = [record for record in backlog if record.cursor <= self.target_cursor]
        is_complete = all(
            record.is_addressable and (self.reads_history or record.text in self.prompt)
            for record in records
        )
        if not (records and is_complete):
            return None
        return Batch(records, Position(cursor=self.target_cursor), inline=not self.reads_history)
