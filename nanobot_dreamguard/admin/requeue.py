"""Appends records to the history again: dead letters, an undone run's, and those filed by 0.2."""

import json
from collections.abc import Collection, Iterable
from copy import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.admin.migrations import unsorted_notes
from nanobot_dreamguard.admin.operations import LOCK_TIMEOUT_SECONDS
from nanobot_dreamguard.dream.state_updates import reset_failures
from nanobot_dreamguard.events import Requeued
from nanobot_dreamguard.files import append_line, sync_path, write_atomic
from nanobot_dreamguard.history.records import (
    COUNTER,
    HISTORY,
    REQUEUED_SESSION,
    Record,
    get_last_cursor,
    read_cursor,
    read_records,
)
from nanobot_dreamguard.history.summary import read_timestamps
from nanobot_dreamguard.storage.dead_letter_queue import read_dead_letters
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import recover_transaction


class RequeuePlan(NamedTuple):
    filed_records: list[Record]  # built from the facts that 0.2 filed
    skipped_records: list[Record]
    damaged_paths: list[Path]  # dead letters that cannot be read, and so stay

    @property
    def fact_count(self) -> int:
        return sum(record.content.count("\n") + 1 for record in self.filed_records)


def plan_requeue(paths: StatePaths) -> RequeuePlan:
    """Leave out what an interrupted earlier call has appended already."""
    history = read_records(paths.workspace / HISTORY)
    dead_letters = read_dead_letters(paths)
    skipped = {record.text: record for letter in dead_letters for record in letter.records}
    requeued_texts = {record.text for record in history if record.session == REQUEUED_SESSION}
    filed = unsorted_notes.read_filed_records(paths)
    return RequeuePlan(
        [record for record in filed if record.text not in requeued_texts],
        _exclude_requeued(skipped.values(), history),
        [letter.path for letter in dead_letters if not letter.records],
    )


def requeue_dead_letters(store: StateStore) -> RequeuePlan:
    """Nothing is removed until the history has it, so a kill loses nothing."""
    paths = store.paths
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        recover_transaction(store)
        plan = plan_requeue(paths)
        records = [*plan.filed_records, *plan.skipped_records]
        _append_records(store, sorted(records, key=attrgetter("time")))
        for letter in read_dead_letters(paths):
            if letter.records:
                letter.path.unlink()
        unsorted_notes.remove_filed_facts(paths)
    message = "an operator handed filed facts and skipped records back to Dream"
    store.log(Requeued(message=message, facts=plan.fact_count, records=len(plan.skipped_records)))
    return plan


def requeue_run_records(store: StateStore, cursors: Collection[int]) -> tuple[int, int]:
    """Return how many records were appended, and how many the history no longer has."""
    with store.acquire_lock(LOCK_TIMEOUT_SECONDS):
        history = read_records(store.paths.workspace / HISTORY)
        present = [record for record in history if record.cursor in cursors]
        records = _exclude_requeued(present, history)
        _append_records(store, records)
    message = "an operator handed the records of an undone run back to Dream"
    store.log(Requeued(message=message, facts=0, records=len(records)))
    return len(records), len(cursors) - len(present)


def _exclude_requeued(records: Iterable[Record], history: list[Record]) -> list[Record]:
    """A requeued record is in the history again, with a later cursor."""
    last_cursors = {record.text: record.cursor for record in history}
    return [record for record in records if last_cursors.get(record.text, 0) <= record.cursor]


def _append_records(store: StateStore, records: list[Record]) -> None:
    """This also closes the circuit, so that the next Dream asks the model."""
    if not records:
        return
    workspace = store.paths.workspace
    last_cursor = get_last_cursor(workspace, [*read_timestamps(workspace), read_cursor(workspace)])
    lines = []
    for cursor, record in enumerate(records, last_cursor + 1):
        entry = {"cursor": cursor, "timestamp": record.time, "content": record.content}
        if record.session:
            entry["session_key"] = record.session
        lines.append(json.dumps(entry, ensure_ascii=False))
    write_atomic(workspace / COUNTER, str(last_cursor + len(lines)).encode())
    append_line(workspace / HISTORY, "\n".join(lines))
    sync_path(workspace / HISTORY)
    store.write(replace(reset_failures(store.state), has_backlog=True))
