"""Chooses the middleware for a heartbeat, cron job, subagent or watched chat turn."""

import math
import secrets
from pathlib import Path
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.events import Deferred
from nanobot_dreamguard.integration.guard import GUARDS, Guard, find_guard
from nanobot_dreamguard.integration.hook import GuardHook
from nanobot_dreamguard.integration.job import Job, resolve_job
from nanobot_dreamguard.integration.middleware.base import AgentRun, Middleware
from nanobot_dreamguard.integration.middleware.tracing import list_tracing_middleware
from nanobot_dreamguard.storage.usage_ledger import Account
from nanobot_dreamguard.times import format_timestamp
lazy from nanobot_dreamguard.detection.run_monitor import RunLimits, RunMonitor
lazy from nanobot_dreamguard.integration.middleware.budget import BudgetGuard
lazy from nanobot_dreamguard.integration.middleware.command_sessions import CommandSessions
lazy from nanobot_dreamguard.integration.middleware.delivery import Delivery
lazy from nanobot_dreamguard.integration.middleware.duplicate_calls import DuplicateCallFilter
lazy from nanobot_dreamguard.integration.middleware.job_inputs import JobInputs
lazy from nanobot_dreamguard.integration.middleware.job_report import JobReport
lazy from nanobot_dreamguard.integration.middleware.loop_guard import LoopGuard
lazy from nanobot_dreamguard.integration.middleware.repetition_guard import RepetitionGuard
lazy from nanobot_dreamguard.integration.middleware.request_limits import RequestLimits


def build_job_hook(spec: Any, parent_hook: GuardHook | None) -> GuardHook | None:
    guard = _find_guard_of_run(spec.workspace)
    if guard is None or not guard.refresh_settings().enabled:
        return None
    job = resolve_job(guard, spec, parent_hook.run.job if parent_hook else None)
    if job is None:
        return None
    run = _build_run(guard, job, str(spec.runtime.model))
    middleware: list[Middleware] = [
        *list_tracing_middleware(run),
        JobInputs(run, job, guard),
        Delivery(run, job, guard),
        CommandSessions(run),
        LoopGuard(run),
        JobReport(run, job, guard),
        *([BudgetGuard(run, guard, job.account)] if job.is_unattended else []),
        RequestLimits(run),
        DuplicateCallFilter(run),
        RepetitionGuard(run, is_unattended=job.kind != "chat"),
    ]
    return GuardHook(run, middleware)


def _build_run(guard: Guard, job: Job, model: str) -> AgentRun:
    settings = guard.settings
    run_id = f"{job.kind}-{secrets.token_hex(3)}"
    log = guard.log.bind(run=run_id, kind=job.kind, job=job.name, model=model)
    limits = RunLimits(
        stall_timeout_seconds=settings.stall_minutes * 60 if job.is_watched else math.inf
    )
    monitor = RunMonitor(
        limits,
        log if job.is_stoppable else None,
        is_passive=not (job.is_stoppable and settings.is_enforcing),
        detector=job.detector,
    )
    monitor.cause = job.stop_cause  # a report to a stopped job gets only a final answer
    return AgentRun(monitor, log, job=job)


def build_heartbeat_accounting_hook(part: str, workspace: Path | None = None) -> GuardHook | None:
    """Return a hook that only counts requests, for those that a heartbeat causes after its run."""
    guard = _find_guard_of_run(workspace)
    if guard is None or not guard.settings.enabled:
        return None
    run = AgentRun(RunMonitor(RunLimits(), None, is_passive=True), guard.log)
    return GuardHook(run, [BudgetGuard(run, guard, Account("heartbeat", part=part))])


def should_defer_heartbeat(guard: Guard) -> bool:
    is_enforcing = guard.refresh_settings().is_enforcing
    next_time = guard.budget.find_next_heartbeat_time() if is_enforcing else None
    if next_time is not None:
        message = "the heartbeat is deferred, because the daily budget is low or spent"
        event = Deferred(
            message=message, cause=Cause.DAILY_BUDGET, until=format_timestamp(next_time)
        )
        guard.log.bind(kind="heartbeat")(event)
    return next_time is not None


def _find_guard_of_run(workspace: Path | None) -> Guard | None:
    """A chat may work in another directory than its workspace, or in none."""
    return next(iter(GUARDS.values())) if len(GUARDS) == 1 else find_guard(workspace)
