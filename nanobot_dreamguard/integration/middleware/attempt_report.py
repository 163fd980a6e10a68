"""Tells a Dream attempt what each turn did, and gives nanobot a result after an abort."""

import re
from collections import Counter
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.tool_calls import ToolOperation
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.integration.dialect import COMPACTION_DROPS_THE_TASK, READ_TOOL, WRITE_TOOLS
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
    ProviderCall,
    Turn,
)
from nanobot_dreamguard.integration.prompts import ABORT_NOTE
from nanobot_dreamguard.integration.providers import describe_failure
from nanobot_dreamguard.integration.results import build_aborted_result

#: A write that the provider did not parse as a tool call, and passed on as text.
_WRITE_AS_TEXT = re.compile(
    rf"""({"|".join(WRITE_TOOLS)})\W.{{0,200}}?\b(path|edits|content)["']?\s*+[:=>]""", re.DOTALL
)


class AttemptReport(Middleware):
    """Must come after `LoopGuard`, which classifies the calls."""

    def __init__(self, run: AgentRun, attempt: Attempt) -> None:
        super().__init__(run)
        self.last_response: Any = None
        self._attempt = attempt
        self._offered_tools = True

    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        self.monitor.iteration_cap = spec.max_iterations
        result = await call_next(spec)
        return result or build_aborted_result(self.run, f"{ABORT_NOTE}{self.monitor.abort_cause}")

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        self._offered_tools = bool(call.arguments.get("tools"))
        self.last_response = await call_next(call)
        self._attempt.provider_failure = describe_failure(self.last_response)
        return self.last_response

    async def wrap_provider_call(
        self, call: ProviderCall, call_next: CallNext[ProviderCall]
    ) -> Any:
        self._attempt.answering_models[call.model] += 1  # also if the request is cancelled
        response = await call_next(call)
        if response.finish_reason == "error":
            self._attempt.answering_models -= Counter([call.model])
        return response

    async def after_turn(self, turn: Turn) -> None:
        response = self.last_response = turn.response
        if response.finish_reason == "error":
            return
        attempt = self._attempt
        if response.finish_reason == "length":
            attempt.record_cut_off()
        if not self._offered_tools:  # nanobot's last request after empty or malformed replies
            attempt.add_warning(Cause.GAVE_UP)
        if not turn.calls and _has_unexecuted_write(response):
            attempt.add_warning(Cause.REFUSED)
        attempt.record_turn(turn.timestamp, turn.classified_calls)
        for call in turn.calls:
            if call.error and call.operation is not ToolOperation.READ and not call.is_refused:
                attempt.record_failed_write(call.edits)
        if (
            turn.is_compacted
            and COMPACTION_DROPS_THE_TASK
            and not response.provider_compaction_applied
        ):
            self.monitor.abort(Cause.CONTEXT_OVERFLOW)


def _has_unexecuted_write(response: Any) -> bool:
    if any(call.name != READ_TOOL for call in response.tool_calls):
        return True
    return bool(_WRITE_AS_TEXT.search((response.content or "")[:50_000]))
