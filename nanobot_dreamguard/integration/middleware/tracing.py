"""Adds a run's token usage to its OpenTelemetry span."""

from typing import Any

from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ProviderCall,
)
from nanobot_dreamguard.integration.providers import count_tokens
from nanobot_dreamguard.telemetry import add_span_usage, is_tracing_available, trace_run


class Tracing(Middleware):
    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        if self.run.job is None:  # the span of a Dream covers all of its attempts
            return await call_next(spec)
        with trace_run(self._run_id, self.run.job.kind, str(spec.runtime.model)):
            return await call_next(spec)

    async def wrap_provider_call(
        self, call: ProviderCall, call_next: CallNext[ProviderCall]
    ) -> Any:
        response = await call_next(call)
        counts = count_tokens(call.arguments, response)
        add_span_usage(self._run_id, counts.input, counts.output)
        return response

    @property
    def _run_id(self) -> str:
        return str(self.run.log.context["run"])


def list_tracing_middleware(run: AgentRun) -> list[Middleware]:
    return [Tracing(run)] if is_tracing_available() else []
