"""Plans each attempt of a run, and tells tenacity when to retry a batch and when to stop."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import islice

from tenacity import AsyncRetrying, RetryCallState, retry_if_result

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.detection.run_monitor import RunLimits
from nanobot_dreamguard.dream.circuit_breaker import CircuitBreaker
from nanobot_dreamguard.dream.result import AttemptPlan, AttemptResult, RunHistory
from nanobot_dreamguard.history.batching import (
    DEFAULT_BATCH_SIZE,
    Batch,
    BatchLimits,
    Position,
    build_batch,
)
from nanobot_dreamguard.history.facts import is_transient
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.storage.state import ModelRole, State

_MAX_WASTED_REQUESTS = 36  # after which a run does not retry with the same model


@dataclass
class RetryPolicy:
    """The run keeps `state`, `backlog` and `position` current. This class does no I/O."""

    settings: Settings
    history: RunHistory
    state: State
    backlog: Sequence[Record]
    position: Position
    max_batch_bytes: Mapping[ModelRole, int]
    default_batch: Batch | None = None  # what nanobot's own prompt asks for
    reads_history: bool = True  # a prompt may name lines for the model to read
    is_manual: bool = False
    started_at: float = field(default_factory=time.monotonic)

    @property
    def has_budget(self) -> bool:
        """No attempt starts after half of `max_run_minutes`, so each gets at least half."""
        elapsed_seconds = time.monotonic() - self.started_at
        return self._remaining_tokens > 0 and elapsed_seconds < self.settings.max_run_minutes * 30

    def list_available_roles(self) -> list[ModelRole]:
        cursors = self.backlog[0].cursor, self.backlog[-1].cursor
        return [
            role
            for role in self.state.available_roles
            if self.is_manual
            or CircuitBreaker(self.state.get_model(role)).allows_run(time.time(), *cursors)
        ]

    def build_retrying(
        self, is_interrupted: Callable[[], object], log_retry: Callable[[AttemptPlan], None]
    ) -> AsyncRetrying:
        """For one batch. When it stops, it returns the last result instead of raising."""

        def should_stop(_state: RetryCallState) -> bool:
            return not self.has_budget or bool(is_interrupted()) or self._plan_retry() is None

        return AsyncRetrying(
            retry=retry_if_result(_is_retryable),
            stop=should_stop,
            before_sleep=lambda _state: log_retry(self.plan_attempt()),
            retry_error_callback=lambda _state: self.history.last,
        )

    def plan_attempt(self) -> AttemptPlan:
        if not self.history.results:
            return self._build_plan(self.list_available_roles()[0])
        last = self.history.last
        plan = self._build_plan(last.plan.role) if last.advances_cursor else self._plan_retry()
        assert plan is not None
        return plan

    def build_limits(self, batch_limits: BatchLimits) -> RunLimits:
        settings = self.settings
        elapsed_seconds = time.monotonic() - self.started_at
        return RunLimits(
            max_idle_turns=settings.max_idle_turns,
            stall_timeout_seconds=settings.stall_minutes * 60 * 2**batch_limits.stall_count,
            max_turns=settings.max_iterations or math.inf,
            max_tokens=self._remaining_tokens,
            timeouts={
                "maxRunMinutes": settings.max_run_minutes * 60 - elapsed_seconds,
                "maxMinutes": (settings.max_minutes or math.inf) * 60,
            },
            wasted_requests=self.history.wasted_requests,
        )

    @property
    def _remaining_tokens(self) -> float:
        return (self.settings.max_tokens or math.inf) - self.history.usage.tokens

    def _plan_retry(self) -> AttemptPlan | None:
        """In order: the rescue preset, no read tool, a probe of later records, a smaller batch."""
        last = self.history.last
        role = last.plan.role
        may_retry = len(self.history.failures) < self.settings.max_failed_attempts
        if role is ModelRole.PRIMARY and ModelRole.RESCUE in self.list_available_roles():
            return self._build_plan(ModelRole.RESCUE) if may_retry else None
        if has_category(last.failure_cause, Category.UNTRUSTED):
            return None if self.history.has_skipped_untrusted_batch else self._plan_probe(last)
        may_retry &= self.history.wasted_requests < _MAX_WASTED_REQUESTS
        changes_the_prompt = last.failure_cause is Cause.UNREAD or last.reread_paths is not None
        if may_retry and changes_the_prompt:
            return self._build_plan(role)
        if self._is_stuck(last) and (probe := self._plan_probe(last)):
            return probe
        is_closed = CircuitBreaker(self.state.get_model(role)).is_closed
        return self._build_plan(role) if may_retry and is_closed else None

    def _is_stuck(self, last: AttemptResult) -> bool:
        """Return whether one record has failed twice in a row, and no batch could be smaller."""
        failures = [
            failure
            for failure in self.history.failures
            if failure.plan.role is last.plan.role and failure.plan.inlined_paths is None
        ]
        if len(failures) >= max(self.settings.max_failed_attempts, 2):
            return False
        is_inconclusive = last.failure_cause in (Cause.BUDGET, Cause.UNREAD)
        return last.plan.is_retry and last.plan.batch.is_minimal and not is_inconclusive

    def _plan_probe(self, failed: AttemptResult) -> AttemptPlan | None:
        """Offer the newest records, which are a fresh test each time."""
        batch = failed.plan.batch
        later = (
            record for record in reversed(self.backlog) if record.cursor > batch.records[-1].cursor
        )
        lasting = (record for record in later if not is_transient(record))
        records = list(islice(lasting, min(len(batch.records), DEFAULT_BATCH_SIZE)))[::-1]
        if not records:
            return None
        role = failed.plan.role
        limits = replace(self._get_batch_limits(role), max_records=None, inline=True)
        probe_batch = build_batch(records, Position(), limits, self.max_batch_bytes[role])
        return replace(
            self._build_plan(role), batch=probe_batch, suspect_batch=batch, previous_failure=None
        )

    def _build_plan(self, role: ModelRole) -> AttemptPlan:
        limits = self._get_batch_limits(role)
        results = self.history.results
        inlined_paths = self._find_inlined_paths(role)
        if inlined_paths is not None:
            limits = replace(
                limits, inline=True, max_records=limits.max_records or DEFAULT_BATCH_SIZE
            )
        default_batch = None if results else self._get_default_batch(limits)
        last_cause = results[-1].failure_cause if results else None
        return AttemptPlan(
            default_batch
            or build_batch(self.backlog, self.position, limits, self.max_batch_bytes[role]),
            role=role,
            attempt_number=len(results) + 1,
            limits=self.build_limits(limits),
            uses_default_prompt=default_batch is not None,
            is_retry=has_category(self.state.get_model(role).cause, Category.MODEL),
            previous_failure=last_cause if has_category(last_cause, Category.MODEL) else None,
            inlined_paths=inlined_paths,
        )

    def _find_inlined_paths(self, role: ModelRole) -> Sequence[str] | None:
        """After a loop of reads, the model gets no read tool for the rest of the run."""
        if not self.history.results or self.history.last.plan.role is not role:
            return None
        last = self.history.last
        return last.plan.inlined_paths if last.reread_paths is None else last.reread_paths

    def _get_batch_limits(self, role: ModelRole) -> BatchLimits:
        limits = self.state.get_model(role).batch_limits
        if self.state.has_backlog and limits.max_records is None:
            limits = replace(limits, max_records=DEFAULT_BATCH_SIZE)
        return replace(limits, inline=limits.inline or not self.reads_history)

    def _get_default_batch(self, limits: BatchLimits) -> Batch | None:
        batch = self.default_batch
        if batch is None or self.position.offset or limits.max_bytes or limits.window_bytes:
            return None
        if limits.inline and not batch.inline:
            return None
        return batch if len(batch.records) <= (limits.max_records or math.inf) else None


def _is_retryable(result: AttemptResult) -> bool:
    if result.plan.suspect_batch or result.failure_cause is Cause.ITERATION_CAP:
        return False
    return has_category(result.failure_cause, Category.MODEL, Category.UNTRUSTED)
