"""Validates each write of a Dream attempt, and logs the before-image that makes it undoable."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nanobot.agent.tools.base import ToolResult

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import Edit, FileChange
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.integration.dialect import get_write_targets, parse_edits
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ToolExecution,
)
from nanobot_dreamguard.integration.prompts import format_violation
from nanobot_dreamguard.integration.write_repair import repair_write
from nanobot_dreamguard.memory.notes import decode_text
from nanobot_dreamguard.memory.write_validator import Violation
from nanobot_dreamguard.worker import run_in_worker, run_in_worker_if_large

type Contents = dict[Path, bytes | None]
type Targets = dict[Path, list[Edit]]

_INLINE_CHARS = 20_000


class _PreparedWrite(NamedTuple):
    before: Contents  # as the undo log holds them
    expected_changes: list[FileChange]


class WriteGuard(Middleware):
    """Must be innermost: nothing may yield between its last read of a file and nanobot's write."""

    def __init__(self, run: AgentRun, attempt: Attempt) -> None:
        super().__init__(run)
        self._attempt = attempt
        self._memory = attempt.memory

    async def wrap_tool_call(self, call: ToolExecution, call_next: CallNext[ToolExecution]) -> Any:
        notes = [] if self._attempt.is_passive else repair_write(self._memory, call)
        targets = self._find_targets(call)
        prepared = await self._prepare_write(targets)
        if isinstance(prepared, Violation):
            call.violation = prepared
            return ToolResult.error(format_violation(prepared))
        result = None
        try:
            result = await call_next(call)
        finally:
            has_failed = getattr(result, "is_error", not result)
            call.changes = await self._record_write(targets, prepared, has_failed)
        return "\n".join([str(result), *notes]) if notes and not has_failed else result

    async def _prepare_write(self, targets: Targets) -> _PreparedWrite | Violation:
        while True:  # until no file has changed while the worker thread ran
            before = _read_files(targets)
            size = sum(len(content or b"") for content in before.values())
            size += sum(len(edit.new) for edits in targets.values() for edit in edits)
            if size < _INLINE_CHARS and self._attempt.undo_log.covers_contents(before):
                return self._validate_and_log(targets, before)  # no disk sync, so it is quick
            prepared = await run_in_worker(self._validate_and_log, targets, before)
            if isinstance(prepared, Violation) or prepared.before == _read_files(targets):
                return prepared

    def _validate_and_log(self, targets: Targets, before: Contents) -> _PreparedWrite | Violation:
        expected = {path: _predict_content(edits, before[path]) for path, edits in targets.items()}
        changes = self._build_changes(targets, before, {**expected})
        if violation := self._attempt.validate_write(changes, self._list_reply_edits):
            return violation
        logged = {path: self._attempt.log_before_image(path, expected[path]) for path in targets}
        return _PreparedWrite(logged, changes)

    async def _record_write(
        self, targets: Targets, prepared: _PreparedWrite, has_failed: bool
    ) -> list[FileChange]:
        after = _read_files(targets)
        self._attempt.log_after_images(after)
        changes = self._build_changes(targets, prepared.before, after)
        if has_failed and after != prepared.before:  # a short write, as on a full disk
            self.monitor.abort(Cause.STORAGE_ERROR)
        elif not has_failed:
            record_write = partial(
                self._attempt.record_write, was_predicted=changes == prepared.expected_changes
            )
            await run_in_worker_if_large(
                sum(change.size for change in changes), record_write, changes
            )
        return changes

    def _list_reply_edits(self) -> list[Edit]:
        """Return the edits of all calls in the reply that is being executed."""
        edits = []
        for tool_call in self.run.messages[-1].get("tool_calls") or ():
            with suppress(ValueError, TypeError, AttributeError):
                edits += parse_edits(json.loads(tool_call["function"]["arguments"]))
        return edits

    def _build_changes(
        self, targets: Targets, before: Contents, after: Contents
    ) -> list[FileChange]:
        return [
            FileChange(
                self._memory.get_relative_path(path),
                decode_text(before[path]),
                decode_text(after[path]),
                is_overwrite=any(edit.old is None for edit in targets[path]),
            )
            for path in before
        ]

    def _find_targets(self, call: ToolExecution) -> Targets:
        """Return each file that nanobot permits this call to write, with its edits."""
        memory = self._memory
        edits = [(memory.resolve_path(edit.path), edit) for edit in parse_edits(call.params)]
        return {
            path: [edit for name, edit in edits if name == memory.get_relative_path(path)]
            for path in get_write_targets(call.tool, call.params, memory.workspace)
        }


def _read_files(paths: Iterable[Path]) -> Contents:
    return {path: read_or_none(path) for path in paths}


def _predict_content(edits: list[Edit], current: bytes | None) -> bytes:
    """A patch whose old text is missing fails, and leaves the file as it is."""
    text = (current or b"").decode(errors="replace")
    for edit in edits:
        if not edit.matches_text(text):
            return current or b""
        text = edit.apply_to(text)[1]
    return text.encode(errors="replace")
