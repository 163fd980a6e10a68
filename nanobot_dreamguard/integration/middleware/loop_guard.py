"""Detects a loop, hints once, then aborts. This is the feature that the plugin exists for.

After each turn, the monitor classifies the tool calls and counts the turns without progress.
Two turns before the limit, a hint is added to the last tool result. At the limit, the next
request is refused. The rules themselves are in `detection/`, which does no I/O.
"""

from collections.abc import Callable
from typing import Any

from nanobot_dreamguard.detection.tool_calls import CallClass, ClassifiedCall, ToolCall
from nanobot_dreamguard.integration.hints import HintWriter
from nanobot_dreamguard.integration.messages import get_text
from nanobot_dreamguard.integration.middleware.base import (
    AbortError,
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
    Turn,
)
from nanobot_dreamguard.integration.prompts import REPLY, format_hint
from nanobot_dreamguard.worker import run_in_worker_if_large

#: Returns the next step that a hint about this call recommends, or None for the general one.
type NextStep = Callable[[ClassifiedCall], str | None]


class LoopGuard(Middleware):
    def __init__(self, run: AgentRun, get_next_step: NextStep = lambda _: None) -> None:
        super().__init__(run)
        self._get_next_step = get_next_step
        self._hints = HintWriter(run)
        self._plain_reply: str | None = None  # of the previous turn, if it called no tool

    async def after_turn(self, turn: Turn) -> None:
        self._plain_reply = None if turn.calls else get_text(turn.response.content)
        size = sum(call.size for call in turn.calls)
        turn.classified_calls = await run_in_worker_if_large(size, self._evaluate_turn, turn)

    def before_turn(self) -> None:
        # A goal continues after a plain reply, so the same reply again is a repeated call.
        if self._plain_reply is not None and self.run.memory is None:
            reply = ToolCall(REPLY, None, self._plain_reply, call_class=CallClass.WAIT)
            self.monitor.evaluate_turn([reply])
        if call := self.monitor.take_hint():
            self._hints.add_hint(format_hint(call, self._get_next_step(call)))

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        if call.is_final:
            return await call_next(call)
        if self.monitor.abort_cause:
            raise AbortError
        return await call_next(self._hints.restore_hints(call))

    def _evaluate_turn(self, turn: Turn) -> list[ClassifiedCall]:
        return self.monitor.evaluate_turn(
            turn.calls, turn.withheld_indexes, is_compacted=turn.is_compacted
        )
