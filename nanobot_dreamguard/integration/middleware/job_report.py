"""Records a job that loops or keeps failing, and tells the supervisor."""

import os
import time
from copy import replace
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.events import Looped
from nanobot_dreamguard.integration.middleware.base import CallNext, JobMiddleware, Turn
from nanobot_dreamguard.integration.providers import describe_failure
from nanobot_dreamguard.storage.job_history import (
    REPORT_AFTER_FAILURES,
    JobRecord,
    record_job_failure,
    record_job_problem,
    record_job_success,
)

#: By nanobot's stop reason.
_FAILURE_CAUSES = frozendict(
    error=Cause.PROVIDER_ERROR,
    empty_final_response=Cause.GAVE_UP,
    max_iterations=Cause.ITERATION_CAP,
)


class JobReport(JobMiddleware):
    """Must come after `LoopGuard`."""

    _is_reported = False
    _last_response: Any = None

    async def after_turn(self, turn: Turn) -> None:
        self._last_response = turn.response
        if self.monitor.is_passive and self.monitor.cause and not self._is_reported:
            await self._report_loop(self.monitor.cause, os.getpid())  # it may run for hours yet

    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        job = self.job
        self._is_reported = job.stop_cause is not None
        try:
            result = await call_next(spec)
        except Exception:
            await self._report_failure(Cause.INTERNAL_ERROR)
            raise
        job.stop_cause = self.monitor.abort_cause
        if cause := self.monitor.cause:
            await self._report_loop(cause, None)
        elif result.stop_reason in _FAILURE_CAUSES:
            await self._report_failure(_FAILURE_CAUSES[result.stop_reason])
        elif not job.subagent_ids:
            record_job_success(self.guard.paths, job.id)
        job.request_count += self.monitor.usage.requests
        job.token_count += self.monitor.usage.tokens
        return result

    async def _report_loop(self, cause: Cause, pid: int | None) -> None:
        """A second call only updates the stored record."""
        job = self.job
        if job.kind == "chat" or cause is Cause.DAILY_BUDGET:
            return
        record = replace(self._build_record(cause), stopped=not self.monitor.is_passive, pid=pid)
        record = record_job_problem(self.guard.paths, job.id, record, job.previous_record)
        if self._is_reported:
            return
        self._is_reported = True
        message = f"the run {'was stopped' if record.stopped else 'is looping'}: {cause.text}"
        event = Looped(
            message=message, cause=cause, stopped=record.stopped, requests=record.requests
        )
        self.run.log.bind(**self.monitor.event_fields)(event)
        if self.guard.ledger.claim_notice(f"job {job.id}"):
            await self.guard.supervisor.report_job(job, record)

    async def _report_failure(self, cause: Cause) -> None:
        if self.job.kind in ("heartbeat", "cron"):
            failure = describe_failure(self._last_response)
            record = replace(self._build_record(cause), failed=True, provider_failure=failure)
            record = record_job_failure(self.guard.paths, self.job.id, record)
            if record.in_a_row == REPORT_AFTER_FAILURES:
                await self.guard.supervisor.report_job(self.job, record)

    def _build_record(self, cause: Cause) -> JobRecord:
        job = self.job
        return JobRecord(
            kind=job.kind,
            name=job.name,
            cause=cause,
            stopped=False,
            requests=job.request_count + self.monitor.usage.requests,
            tokens=job.token_count + self.monitor.usage.tokens,
            time=time.time(),
            chat=job.chat.address if job.chat else None,
        )
