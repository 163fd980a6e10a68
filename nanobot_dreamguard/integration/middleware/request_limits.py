"""Counts each request against the run's limits, and cancels one that reaches a timeout."""

import asyncio
import math
from typing import Any

from nanobot_dreamguard.integration.middleware.base import (
    AbortError,
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
)
from nanobot_dreamguard.integration.providers import count_tokens


class RequestLimits(Middleware):
    def __init__(self, run: AgentRun) -> None:
        super().__init__(run)
        self._timer: asyncio.TimerHandle | None = None

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        if not call.is_final:
            self.monitor.begin_request()
            if self.monitor.abort_cause:
                raise AbortError
        response = None
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self.run.request_timeout = timeout
                self.monitor.on_abort = self.run.cancel_request
                self._schedule_timeout_check()
                response = await call_next(call)
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self.run.request_timeout = self.monitor.on_abort = None
            self._schedule_timeout_check()
            self.monitor.end_request(count_tokens(call.arguments, response).total)
        if response is None:
            raise AbortError
        return response

    def handle_retry_wait(self, seconds: float) -> None:
        self.monitor.pause_for_retry(seconds)
        self._schedule_timeout_check()

    def _schedule_timeout_check(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.run.request_timeout:
            self.monitor.check_timeouts()
            delay = self.monitor.get_seconds_until_timeout()
            if delay < math.inf:
                loop = asyncio.get_running_loop()
                self._timer = loop.call_later(delay, self._schedule_timeout_check)
