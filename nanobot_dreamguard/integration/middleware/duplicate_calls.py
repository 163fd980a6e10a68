"""Runs a call once when one reply holds it more than three times, and tells the model."""

import json
from collections import Counter
from typing import Any

from nanobot_dreamguard.integration.messages import find_last_result, fit_note
from nanobot_dreamguard.integration.middleware.base import AgentRun, CallNext, Middleware, ModelCall
from nanobot_dreamguard.integration.prompts import HINT_PREFIX

_MAX_COPIES = 3


class DuplicateCallFilter(Middleware):
    def __init__(self, run: AgentRun) -> None:
        super().__init__(run)
        self._dropped_count = 0

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        response = await call_next(call)
        if self.monitor.is_passive or len(response.tool_calls) <= _MAX_COPIES:
            return response
        keys = [
            (item.name, json.dumps(item.arguments, sort_keys=True)) for item in response.tool_calls
        ]
        copy_counts = Counter(keys)
        kept = [
            tool_call
            for index, (key, tool_call) in enumerate(zip(keys, response.tool_calls, strict=True))
            if copy_counts[key] <= _MAX_COPIES or keys.index(key) == index
        ]
        self._dropped_count = len(keys) - len(kept)
        if self._dropped_count:
            response.tool_calls = kept
            response.provider_state = None  # it still holds every copy
        return response

    def before_turn(self) -> None:
        if self._dropped_count and (message := find_last_result(self.run.messages)):
            note = (
                f"{HINT_PREFIX} Your reply held the same call more than {_MAX_COPIES} times. It "
                f"was run once, and {self._dropped_count} copies were dropped."
            )
            message.update(fit_note(message, note, self.run.spec.max_tool_result_chars))
        self._dropped_count = 0
