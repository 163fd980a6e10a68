"""One attempt at one batch. The middleware tells it what happens, and it keeps the evidence."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path

from nanobot_dreamguard.causes import Category, Cause, ProviderFailure, has_category
from nanobot_dreamguard.detection.run_monitor import RunMonitor
from nanobot_dreamguard.detection.tool_calls import (
    CallClass,
    ClassifiedCall,
    Edit,
    FileChange,
    ToolOperation,
)
from nanobot_dreamguard.dream.io_quota import IoQuota, split_statements
from nanobot_dreamguard.dream.result import AttemptPlan, AttemptResult, ServerWindow
from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.events import FORMAT_VERSION, Event, WriteRefused
from nanobot_dreamguard.files import append_line, read_or_none
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.memory.malformed_text import ViolationReason
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import Memory, Note, decode_text
from nanobot_dreamguard.memory.write_validator import Violation, WriteValidator
from nanobot_dreamguard.storage.undo_log import UndoLog


class Attempt:
    is_passive = False

    def __init__(
        self,
        plan: AttemptPlan,
        memory: Memory,
        undo_log: UndoLog,
        timeline_path: Path,
        log: EventLog,
    ) -> None:
        self.plan = plan
        self.memory = memory
        self.undo_log = undo_log
        self.run_id = undo_log.header.run
        self.changes = NetChanges(memory)
        statements = split_statements(plan.batch.records)
        self.quota = IoQuota(len(statements), self.changes)
        limits = replace(plan.limits, max_hints=self.quota.max_hints)
        self.monitor = RunMonitor(limits, log, is_passive=self.is_passive)
        self._validator = WriteValidator(self.changes, statements)
        self._timeline_path = timeline_path
        self._log = log

        # What the provider did.
        self.answering_models = Counter[str]()
        self.window: ServerWindow | None = None
        self.max_prompt_tokens = 0
        self.provider_failure: ProviderFailure | None = None  # of the last request

        # What the model did. History lines are compared by text, since their numbers can shift.
        records = () if plan.batch.inline else plan.batch.records
        self.unread_lines = {line for record in records for line in record.raw.splitlines()}
        self.warning_causes: set[Cause] = set()  # CUT_OFF, REFUSED or GAVE_UP
        self.unresolved_causes: set[Cause] = set()  # those that no edit came after
        self.refused_paths: set[str] = set()  # with no successful write since the refusal
        self.unwritten_notes: set[Note] = (
            set()
        )  # of failed writes, with no write to that file since
        self.has_confirmed_wipe = False
        self._wipe_turns: dict[str, int] = {}  # the turn in which each wipe was refused

    def log_event(self, event: Event) -> None:
        self._log.bind(**self.monitor.event_fields)(event)

    def add_warning(self, cause: Cause) -> None:
        self.warning_causes.add(cause)
        self.unresolved_causes.add(cause)

    def record_cut_off(self) -> None:
        """nanobot asks up to three times for the rest of a reply, which rarely holds the work."""
        is_repeated = Cause.CUT_OFF in self.unresolved_causes
        self.add_warning(Cause.CUT_OFF)
        # Only an attempt that stock nanobot would not have made is aborted to save tokens.
        if is_repeated and not self.plan.uses_default_prompt and not self.changes.files:
            self.monitor.abort(Cause.CUT_OFF)

    def list_unread_records(self) -> list[Record]:
        records = self.plan.batch.records if self.unread_lines else ()
        return [
            record
            for record in records
            if not self.unread_lines.isdisjoint(record.raw.splitlines())
        ]

    def validate_write(
        self, changes: Sequence[FileChange], list_reply_edits: Callable[[], Sequence[Edit]]
    ) -> Violation | None:
        """`list_reply_edits` returns the edits of all calls in the same reply."""
        violation = self._validator.find_accident(changes)
        if violation is None and (wipe := self._validator.find_wipe(changes, list_reply_edits)):
            turn = self.monitor.usage.turns
            if self._wipe_turns.setdefault(wipe.path, turn) == turn:
                violation = wipe
            else:  # sent again after the refusal
                self.has_confirmed_wipe = True
        return violation and self._refuse_write(violation, changes)

    def log_before_image(self, path: Path, expected: bytes) -> bytes | None:
        """Make a write undoable, and return the content that the undo log now covers."""
        return self.undo_log.log_before_image(path, lambda _: expected)

    def log_after_images(self, contents: Mapping[Path, bytes | None]) -> None:
        for path, content in contents.items():
            if not self.undo_log.log_after_image(path, content):
                self.undo_log.save_after_image(path)

    def record_write(self, changes: Sequence[FileChange], *, was_predicted: bool) -> None:
        """A loose match in `edit_file` can write something other than what was validated."""
        if not was_predicted:
            self.has_confirmed_wipe |= self._validator.find_wipe(changes, list) is not None
        changes = [change for change in changes if change.before != change.after]
        if changes:
            self.quota.charge_write(changes)
        for change in changes:
            self.changes.add_write(change)
            self.refused_paths.discard(change.path)
            self.unwritten_notes = {
                note for note in self.unwritten_notes if note.path != change.path
            }

    def record_failed_write(self, edits: Sequence[Edit]) -> None:
        self.add_warning(Cause.REFUSED)
        for edit in edits:
            path = self.memory.resolve_path(edit.path) or ""
            current_text = decode_text(read_or_none(self.memory.workspace / path))
            existing = self.memory.count_notes(path, f"{current_text}\n{edit.old or ''}")
            self.unwritten_notes |= self.memory.count_notes(path, edit.new).keys() - existing.keys()

    def record_turn(self, timestamp: str, calls: Sequence[ClassifiedCall]) -> None:
        self.quota.end_turn(min((call.call_class.weight for call in calls), default=0))
        if any(call.call_class is CallClass.EDIT for call in calls):
            self.unresolved_causes.clear()
        line = {
            "v": FORMAT_VERSION,
            "time": timestamp,
            "attempt": self.plan.attempt_number,
            "model": self._log.context.get("model"),
            **self.monitor.event_fields,
            "calls": [
                {**call.label._asdict(), "mark": call.call_class.label} for call in calls[:20]
            ],
        }
        with suppress(OSError):  # the event log reports a directory that cannot be written
            append_line(self._timeline_path, json.dumps(line))

    def build_result(self, failure_cause: Cause | None) -> AttemptResult:
        plan = self.plan
        reread_paths = (
            self._find_reread_paths() if has_category(failure_cause, Category.MODEL) else None
        )
        if reread_paths is not None and plan.inlined_paths is not None:
            # It keeps calling the read tool that it no longer has, which is the same loop.
            failure_cause = plan.previous_failure or failure_cause
            reread_paths = None
        return AttemptResult(
            plan,
            failure_cause,
            usage=self.monitor.usage,
            model=max(self.answering_models, key=self.answering_models.__getitem__, default=None),
            has_note_changes=bool(self.changes.added_notes or self.changes.removed_notes),
            longest_idle_seconds=self.monitor.longest_idle_seconds,
            window=self.window,
            max_prompt_tokens=self.max_prompt_tokens,
            reread_paths=reread_paths,
            provider_failure=self.provider_failure,
        )

    def _find_reread_paths(self) -> list[str] | None:
        """Return the files of the loop that the attempt ended in, if it had only reads."""
        calls = self.monitor.detector.list_looping_calls()
        if not calls or any(call.operation is not ToolOperation.READ for call in calls):
            return None
        # Only a read that has succeeded shows that nanobot lets the model see the file.
        paths = (call.path for call in calls if call.call_class.cause is not Cause.ERROR_STREAK)
        return list(dict.fromkeys(filter(None, paths)))

    def _refuse_write(
        self, violation: Violation, changes: Sequence[FileChange]
    ) -> Violation | None:
        """Until a later write replaces this one, the attempt cannot commit without its notes."""
        for change in changes:
            notes = self.memory.count_notes(change.path, change.after)
            if notes.keys() - self.memory.count_notes(change.path, change.before).keys():
                self.refused_paths.add(change.path)
        if violation.reason is ViolationReason.WIPE:
            self.refused_paths.add(violation.path)
        # The name of a file that does not exist yet is the model's own text.
        path = violation.path if self.memory.has_file(violation.path) else None
        message = "refused a write that would damage memory"
        self.log_event(WriteRefused(message=message, reason=violation.reason, path=path))
        return violation
