"""Asks a stopped run once for its answer, and delivers that with one line from the guard."""

import asyncio
from contextlib import suppress
from copy import replace
from typing import Any

from nanobot.agent.hook import AgentHookContext
from nanobot.llm_usage.context import current_llm_usage_source
from nanobot.utils.helpers import strip_think

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.integration.dialect import JOBS_FAIL_BY_RAISING
from nanobot_dreamguard.integration.messages import build_final_request
from nanobot_dreamguard.integration.middleware.base import (
    AbortError,
    CallNext,
    JobMiddleware,
    ModelCall,
)
from nanobot_dreamguard.integration.prompts import HINT_PREFIX
from nanobot_dreamguard.integration.results import build_aborted_result

_FINAL_PROMPT = (
    f"{HINT_PREFIX} This run has been stopped, and you can call no more tools. From the results "
    "above, give the user your final answer. Say what is done and what is not."
)


class Delivery(JobMiddleware):
    """Must be outside every middleware that can abort a request."""

    _answer: str | None = None
    _should_deliver: bool | None = None

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        if current_llm_usage_source() == "dream":
            # A summary request. If it failed, 0.3.5 would dump the raw chat into the history.
            return await call_next(replace(call, is_final=bool(self.monitor.abort_cause)))
        try:
            return await call_next(call)
        except AbortError:
            if self._answer is None:
                self._answer = ""
                if self._claim_delivery():
                    self._answer = await self._request_answer(call, call_next)
            raise

    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        was_stopped = self.job.stop_cause is not None
        result = await call_next(spec)
        cause = self.monitor.abort_cause
        if cause is None:
            return result
        job = self.job
        line = self._format_stop_line(cause)
        text = f"{self._answer}\n\n{line}" if self._answer else line
        if job.kind == "chat" or was_stopped:
            await self._stream_text(spec.hook, text)
            return build_aborted_result(self.run, text)
        if job.kind == "subagent":  # nanobot tells its parent
            return build_aborted_result(self.run, text, error=line)
        if job.chat and self._claim_delivery():
            await self.guard.notifier.deliver_text(
                job.chat, text, is_in_session=job.kind == "cron" and not JOBS_FAIL_BY_RAISING
            )
        if JOBS_FAIL_BY_RAISING:
            raise AbortError(line)
        result = build_aborted_result(self.run, text, error=line)
        result.reply_delivered = job.kind == "cron"  # or nanobot adds an error message of its own
        return result

    def _claim_delivery(self) -> bool:
        """The chat of a job that was stopped twice in a row hears of it once a day."""
        if self._should_deliver is None:
            job = self.job
            self._should_deliver = True
            if job.kind in ("heartbeat", "cron") and self.monitor.cause is not Cause.DAILY_BUDGET:
                is_first_today = self.guard.ledger.claim_notice(f"chat of {job.id}")
                previous = job.previous_record
                self._should_deliver = is_first_today or not (
                    previous and previous.is_stopped_repeatedly
                )
        return self._should_deliver

    async def _request_answer(self, call: ModelCall, call_next: CallNext[ModelCall]) -> str:
        """Return "" if the request fails."""
        request = ModelCall(build_final_request(call.arguments, _FINAL_PROMPT), is_final=True)
        with suppress(AbortError, TimeoutError):
            async with asyncio.timeout(self.guard.settings.stall_minutes * 60):
                response = await call_next(request)
            if response.finish_reason != "error" and not response.tool_calls:
                return str(strip_think(response.content or "")).strip()
        return ""

    def _format_stop_line(self, cause: Cause) -> str:
        if self.job.kind == "chat":
            return f"I stopped because {cause.text}. Tell me how you would like to go on."
        subject = {"heartbeat": "the heartbeat", "cron": f'the cron job "{self.job.name}"'}
        return f"dreamguard stopped {subject.get(self.job.kind, 'this run')} because {cause.text}."

    async def _stream_text(self, hook: Any, text: str) -> None:
        """A channel that streams assumes that the final reply has been shown already."""
        if hook and hook.wants_streaming():
            context = AgentHookContext(self.monitor.usage.turns, self.run.messages)
            await hook.on_stream_end(context, resuming=True)
            await hook.on_stream(context, text)
            await hook.on_stream_end(context, resuming=False)
