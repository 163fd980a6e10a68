"""Counts every unattended request, and applies the daily budget to the run."""

from typing import Any

from nanobot.llm_usage.context import current_llm_usage_source

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import ToolOperation
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
    ProviderCall,
    Turn,
)
from nanobot_dreamguard.integration.providers import count_tokens
from nanobot_dreamguard.storage.daily_budget import WARNING_SHARE
from nanobot_dreamguard.storage.usage_ledger import Account
lazy from nanobot_dreamguard.integration.guard import Guard
lazy from nanobot_dreamguard.integration.job import Job

_MAX_WATCHED_CRON_REQUESTS = 3  # over budget; the last asks for the final answer


class BudgetGuard(Middleware):
    """Must be inside `LoopGuard` and outside `RequestLimits`."""

    def __init__(self, run: AgentRun, guard: Guard, account: Account) -> None:
        super().__init__(run)
        self._guard = guard
        self._account = account

    @property
    def _is_counted(self) -> bool:
        return self.run.job is None or self.run.job.is_unattended  # a person may have joined

    async def wrap_provider_call(
        self, call: ProviderCall, call_next: CallNext[ProviderCall]
    ) -> Any:
        response = None
        try:
            response = await call_next(call)
        finally:
            if self._is_counted:
                source = current_llm_usage_source()
                is_summary = source == "dream" and self._account.job != "dream"
                account = self._account._replace(part="summary") if is_summary else self._account
                counts = count_tokens(call.arguments, response)
                self._guard.ledger.add_request(
                    account, source, call.provider_name, call.model, counts
                )
        if self.run.spec is None:  # a request outside a run, which nothing else would flush
            self._guard.ledger.flush()
        return response

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        budget = self._guard.budget
        if self._is_counted and not call.is_final and budget.get_spent_share() >= WARNING_SHARE:
            await self._guard.supervisor.report_budget()
            if budget.is_spent() and (self.run.job is None or self._restrict_job(self.run.job)):
                self.monitor.abort(Cause.DAILY_BUDGET, budget=budget.get_binding_setting())
        return await call_next(call)

    async def after_turn(self, turn: Turn) -> None:
        """A chain of subagents with ever new tasks is no loop, so the budget has to end it."""
        job = self.run.job
        if job and any(call.operation is ToolOperation.SPAWN for call in turn.calls):
            job.spawning_turn_count += 1
            budget = self._guard.budget
            if job.spawning_turn_count > 1 and self._is_counted and budget.is_spent():
                self.monitor.abort(Cause.DAILY_BUDGET, budget=budget.get_binding_setting())

    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        try:
            result = await call_next(spec)
        finally:
            self._guard.ledger.flush()
        await self._guard.supervisor.report_budget()
        return result

    def _restrict_job(self, job: Job) -> bool:
        """Apply the strict limit, and return whether the next request must be the job's last."""
        detector = job.detector
        detector.max_idle_turns = min(detector.max_idle_turns, self._guard.settings.max_idle_turns)
        if not job.is_watched:
            return False
        request_count = job.request_count + self.monitor.usage.requests
        return job.kind == "heartbeat" or request_count + 1 >= _MAX_WATCHED_CRON_REQUESTS
