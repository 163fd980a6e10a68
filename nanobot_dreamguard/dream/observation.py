"""Observe mode: nanobot's own Dream, with warnings for what the guard would have done.

It takes no lock, evaluates no model, and writes neither memory, cursor nor state.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.postconditions import check_postconditions
from nanobot_dreamguard.dream.result import AttemptPlan
from nanobot_dreamguard.dream.run import DreamRun
from nanobot_dreamguard.events import Warned
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.history.batching import Batch, BatchLimits, Position
from nanobot_dreamguard.history.records import read_pending_records
from nanobot_dreamguard.memory.write_validator import Violation
from nanobot_dreamguard.worker import run_in_worker


class _ObservedAttempt(Attempt):
    is_passive = True

    def log_before_image(self, path: Path, expected: bytes) -> bytes | None:
        return read_or_none(path)

    def log_after_images(self, contents: Mapping[Path, bytes | None]) -> None:
        """There is no undo log to update."""

    def _refuse_write(self, violation: Violation, changes: Sequence[FileChange]) -> None:
        path = violation.path if self.memory.has_file(violation.path) else None
        message = f"a write damages memory ({violation.reason}); would refuse it"
        self.log_event(Warned(message=message, path=path))


class ObservedDreamRun(DreamRun):
    attempt_class = _ObservedAttempt

    async def _run_locked(self) -> Cause | None:
        host = self._host
        pending = await run_in_worker(read_pending_records, self._paths.workspace)
        records = self._policy.backlog = [r for r in pending if r.cursor <= host.target_cursor]
        batch = Batch(records, Position(cursor=host.target_cursor), inline=not host.reads_history)
        limits = self._policy.build_limits(BatchLimits())
        result = await self._run_attempt(
            AttemptPlan(batch, limits=limits, uses_default_prompt=True)
        )
        return result.failure_cause

    async def _commit_if_valid(self, attempt: Attempt) -> None:
        if cause := await run_in_worker(check_postconditions, attempt):
            attempt.log_event(Warned(message=f"{cause.text}; would hold the cursor", cause=cause))

    def _finalize_attempt(self, attempt: Attempt, cause: Cause | None) -> None:
        self._changes.merge_with(attempt.changes)
        self.history.add_result(attempt.build_result(cause))
