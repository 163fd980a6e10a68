"""Records which history lines really reached the model, since nanobot may withhold a result."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.integration.dialect import NUMBERED_LINE, READ_TOOL, WITHHELD
from nanobot_dreamguard.integration.messages import get_text
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Message,
    Middleware,
    ModelCall,
    Turn,
)
from nanobot_dreamguard.worker import run_in_worker_if_large


class ReadReceipts(Middleware):
    """Must come before `LoopGuard`, which treats a withheld result as a failed call."""

    def __init__(self, run: AgentRun, attempt: Attempt) -> None:
        super().__init__(run)
        self._attempt = attempt
        self._sent_messages: Sequence[Message] = ()
        self._previous_call_ids: Sequence[str] = ()

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        self._sent_messages = call.arguments["messages"]
        return await call_next(call)

    async def after_turn(self, turn: Turn) -> None:
        if turn.response.finish_reason == "error":
            return
        tail = takewhile(
            lambda message: message["role"] != "assistant", reversed(self._sent_messages)
        )
        withheld_ids = set()
        for message in tail:
            text = get_text(message["content"]) if message["role"] == "tool" else ""
            if text.startswith(WITHHELD):
                withheld_ids.add(message["tool_call_id"])
            elif message.get("name") == READ_TOOL and self._attempt.unread_lines:
                await run_in_worker_if_large(len(text), self._credit_lines, text)
        call_ids = enumerate(self._previous_call_ids)
        turn.withheld_indexes = [index for index, call_id in call_ids if call_id in withheld_ids]
        self._previous_call_ids = turn.call_ids

    def _credit_lines(self, result: str) -> None:
        self._attempt.unread_lines.difference_update(
            line for _, line in NUMBERED_LINE.findall(result)
        )
