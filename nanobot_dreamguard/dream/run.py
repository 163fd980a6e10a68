"""One scheduled or manual Dream: it takes the pending records batch by batch."""

import secrets
import time
from bisect import bisect_right
from copy import replace
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter

from filelock import Timeout

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.circuit_breaker import are_all_tripped
from nanobot_dreamguard.dream.cursor import advance_cursor, skip_records
from nanobot_dreamguard.dream.host import DreamHost
from nanobot_dreamguard.dream.postconditions import check_postconditions, find_trust_requirement
from nanobot_dreamguard.dream.report import (
    build_cursor_held_event,
    build_finished_event,
    build_pruned_event,
)
from nanobot_dreamguard.dream.result import AttemptPlan, AttemptResult, RunHistory
from nanobot_dreamguard.dream.retry_policy import RetryPolicy
from nanobot_dreamguard.dream.state_updates import apply_attempt, apply_config, apply_run
from nanobot_dreamguard.dream.trust import TrustVerifier
from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.events import Deferred, Retried
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.history.records import read_cursor, read_pending_records
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import check_memory_sizes
from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.size_limits import MAX_RECORD_BYTES, check_size
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.evaluations import read_trust
from nanobot_dreamguard.storage.state import ModelRole, Pruning
from nanobot_dreamguard.storage.state_store import StateStore
from nanobot_dreamguard.storage.transaction import (
    begin_transaction,
    finalize_transaction,
    log_failure,
    recover_transaction,
)
from nanobot_dreamguard.times import format_timestamp
from nanobot_dreamguard.worker import run_in_worker

_MAX_PRUNINGS = 7


class DreamRun:
    """Enforce mode. `observation.py` has all that observe mode does differently."""

    attempt_class = Attempt

    def __init__(
        self, host: DreamHost, settings: Settings, store: StateStore, budget: DailyBudget
    ) -> None:
        self.id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self.settings = settings
        self.history = RunHistory()
        self.initial_state = self.final_state = store.state
        self.pruning: Pruning | None = None
        self.skipped_count = 0
        self._host = host
        self._store = store
        self._paths = store.paths
        self._budget = budget
        self._log = store.log.bind(run=self.id)
        self._changes = NetChanges(host.memory)
        self._policy = RetryPolicy(
            settings,
            self.history,
            store.state,
            [],
            Position(),
            host.max_batch_bytes,
            reads_history=host.reads_history,
            is_manual=host.is_manual,
        )
        self._is_stopped = False
        self._attempt: Attempt | None = None

    def stop(self) -> None:
        self._is_stopped = True
        if self._attempt:
            self._attempt.monitor.abort(Cause.STOPPED)

    async def execute(self) -> Cause | None:
        """Return None exactly when the cursor has reached nanobot's target."""
        cause: Cause | None = Cause.CANCELLED
        try:
            cause = await self._run_locked()
        except Timeout:
            cause = Cause.BUSY
        except Exception as error:
            cause = log_failure(error, self._log)
        finally:
            await run_in_worker(self._log_outcome, cause)
        return cause

    async def _run_locked(self) -> Cause | None:
        with self._paths.create_lock():
            cause: Cause | None = Cause.CANCELLED
            try:
                is_current = await run_in_worker(self._load_backlog)
                cause = await self._process_batches() if is_current else Cause.BUSY
            except Exception as error:
                cause = log_failure(error, self._log)
            finally:
                await run_in_worker(self._save_state, cause)
            return cause

    def _load_backlog(self) -> bool:
        """Return False if another Dream has made nanobot's prompt stale."""
        host = self._host
        store = self._store
        store.load()
        self.initial_state = store.state
        recover_transaction(store)
        self._check_storage()
        if read_cursor(self._paths.workspace) != host.start_cursor:
            return False
        records = read_pending_records(self._paths.workspace)
        if not any(record.cursor == host.target_cursor for record in records):
            raise LookupError("nanobot's target is not a pending record")
        get_trust = partial(read_trust, self._paths)
        store.state = apply_config(store.state, host.config_hash, host.models, get_trust)
        self._policy.backlog = host.select_backlog(records, store.state)
        self._policy.default_batch = host.build_default_batch(self._policy.backlog)
        self._refresh_policy()
        return True

    def _check_storage(self) -> None:
        """Fail before the first request, and not after paying for it."""
        check_memory_sizes(self._paths.workspace)
        self._paths.write_probe()

    async def _process_batches(self) -> Cause | None:
        policy = self._policy
        if policy.backlog and not policy.list_available_roles():
            return Cause.RESTING if are_all_tripped(policy.state) else Cause.NO_NEW_RECORD
        while policy.backlog:
            if interruption := self._find_interruption():
                return interruption
            if self.history.results and not policy.has_budget:
                return Cause.BUDGET
            record = policy.backlog[0]
            check_size(f"record {record.cursor}", len(record.raw.encode()), MAX_RECORD_BYTES)
            retrying = policy.build_retrying(self._find_interruption, self._log_retry)
            result: AttemptResult = await retrying(self._run_next_attempt)
            retrying.iter_state.reset()  # a reference cycle, which would keep the backlog alive
            if not result.advances_cursor:
                return self._get_failure_cause(result)
        if read_cursor(self._paths.workspace) < self._host.target_cursor:
            # Only records that were written while Dream was off are left.
            await run_in_worker(
                skip_records, self._store, Position(cursor=self._host.target_cursor), []
            )
        return None

    async def _run_next_attempt(self) -> AttemptResult:
        return await self._run_attempt(self._policy.plan_attempt())

    async def _run_attempt(self, plan: AttemptPlan) -> AttemptResult:
        """Run one attempt, and commit it or roll it back."""
        attempt = self._attempt = await run_in_worker(self._begin_attempt, plan)
        cause: Cause | None = Cause.CANCELLED
        if self._is_stopped:
            self.stop()
        try:
            host_cause = await self._host.run_attempt(attempt)
            cause = attempt.monitor.abort_cause if host_cause is None else host_cause
            cause = cause or await self._commit_if_valid(attempt)
        except Exception as error:
            cause = log_failure(error, self._log.bind(attempt=plan.attempt_number))
        finally:
            self._attempt = None
            await run_in_worker(self._finalize_attempt, attempt, cause)
        return self.history.last

    def _begin_attempt(self, plan: AttemptPlan) -> Attempt:
        if not self.history.results:
            self._paths.begin_run(self.id)
        return self.attempt_class(
            plan,
            self._host.memory,
            begin_transaction(self._store, self.id, plan.attempt_number),
            self._paths.get_timeline(self.id),
            self._bind_log(plan.role).bind(attempt=plan.attempt_number),
        )

    async def _commit_if_valid(self, attempt: Attempt) -> Cause | None:
        if cause := await run_in_worker(check_postconditions, attempt):
            return cause
        if untrusted_cause := await run_in_worker(find_trust_requirement, attempt):
            verifier = TrustVerifier(
                self._paths, self._host.evaluate_model, self._find_interruption, self._log
            )
            if cause := await verifier.verify_models(attempt, untrusted_cause):
                return cause
        if attempt.monitor.abort_cause or attempt.plan.suspect_batch:
            return attempt.monitor.abort_cause or Cause.OUT_OF_TURN
        batch = attempt.plan.batch
        arguments = (self._paths, attempt.undo_log, batch.end, self._policy.backlog, batch.records)
        self.skipped_count += len(await run_in_worker(advance_cursor, *arguments))
        return None

    def _finalize_attempt(self, attempt: Attempt, cause: Cause | None) -> None:
        store = self._store
        if attempt.undo_log.header.committed:  # an error after the commit does not undo it
            cause = None
            self._changes.merge_with(attempt.changes)
        self.history.add_result(attempt.build_result(cause))
        store.state = apply_attempt(store.state, self.history, time.time())
        finalize_transaction(store, attempt.undo_log, cause)
        if cause and not attempt.monitor.abort_cause:
            attempt.log_event(build_cursor_held_event(attempt, cause))
        if cause is Cause.OUT_OF_TURN and (suspect_batch := attempt.plan.suspect_batch):
            position = Position(cursor=suspect_batch.records[-1].cursor)
            self.skipped_count += len(skip_records(store, position, self._policy.backlog, self.id))
        self._refresh_policy()

    def _refresh_policy(self) -> None:
        policy = self._policy
        policy.state = self._store.state
        policy.position = self._store.get_position()
        done_count = bisect_right(policy.backlog, policy.position.cursor, key=attrgetter("cursor"))
        policy.backlog = policy.backlog[done_count:]

    def _find_interruption(self) -> Cause | None:
        if self._is_stopped:
            return Cause.STOPPED
        return Cause.DAILY_BUDGET if self._budget.is_spent() else None

    def _get_failure_cause(self, result: AttemptResult) -> Cause | None:
        """A probe that fails leaves the cause of the batch that it tested."""
        if result.plan.suspect_batch and has_category(
            result.failure_cause, Category.MODEL, Category.UNTRUSTED
        ):
            return self.history.results[-2].failure_cause
        return result.failure_cause

    def _save_state(self, cause: Cause | None) -> None:
        state = apply_run(self._store.state, self.history, cause, self._policy.backlog, time.time())
        if event := build_pruned_event(self._changes):
            self._bind_log(self.history.last.plan.role)(event)
            self.pruning = Pruning(
                run=self.id,
                time=time.time(),
                notes=event.notes,
                rules=event.rules,
                message=event.message,
            )
            state = replace(state, prunings=(*state.prunings, self.pruning)[-_MAX_PRUNINGS:])
        self.final_state = state
        self._store.save(state)

    def _bind_log(self, role: ModelRole) -> EventLog:
        return self._log.bind(
            model=self._host.models[role], cursor=read_cursor(self._paths.workspace)
        )

    def _log_retry(self, plan: AttemptPlan) -> None:
        record_count = len(plan.batch.records)
        event = Retried(
            message=f"trying again in a fresh context with {record_count} record(s)",
            cause=self.history.last.failure_cause,
            records=record_count,
            inline=plan.batch.inline,
        )
        self._bind_log(plan.role)(event)

    def _log_outcome(self, cause: Cause | None) -> None:
        results = self.history.results
        event = build_finished_event(self.history, self._changes, cause, len(self._policy.backlog))
        if event.outcome == "deferred" and cause:
            until = (
                format_timestamp(self._budget.get_reset_time())
                if cause is Cause.DAILY_BUDGET
                else None
            )
            self._log(Deferred(message=cause.text, cause=cause, until=until))
        log = self._bind_log(results[-1].plan.role if results else ModelRole.PRIMARY)
        if results and results[-1].model:
            log = log.bind(model=results[-1].model)
        if not self.settings.is_enforcing:  # nanobot moves the cursor after the run
            event = replace(event, mode=self.settings.mode)
            log = log if cause else log.bind(cursor=self._host.target_cursor)
        seconds = round(time.monotonic() - self._policy.started_at, 1)
        log = log.bind(tokens=self.history.usage.tokens, seconds=seconds)
        log(event, "warning" if event.outcome == "failed" else None)
        self._paths.end_run(self.id)
        self._paths.enforce_retention()
