"""Aborts an attempt whose server truncates the prompt in silence, as Ollama does.

One token count only raises a suspicion. The next request confirms or clears it, and if the attempt
ends first, `confirm_suspicion` sends one more.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.prompt_truncation import PromptSize, find_suspected_window
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.result import ServerWindow
from nanobot_dreamguard.integration.messages import join_request_text
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
    Turn,
)
from nanobot_dreamguard.tokens import estimate_tokens

_TOLERANCE = 8  # tokens
_FILLER = " window"  # at least one token in any vocabulary


class PromptCutGuard(Middleware):
    def __init__(self, run: AgentRun, attempt: Attempt) -> None:
        super().__init__(run)
        self._attempt = attempt
        self._request: dict[str, Any] = {}
        self._previous_size: PromptSize | None = None
        self._tool_definitions = ""
        self._server_compacts = False
        self._suspected_window: int | None = None

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        self._request = call.arguments
        return await call_next(call)

    async def after_turn(self, turn: Turn) -> None:
        self._server_compacts |= bool(turn.response.provider_compaction_applied)
        previous_size = self._previous_size
        size = self._previous_size = self._measure_prompt(turn.response.usage)
        if size is None:
            return
        attempt = self._attempt
        attempt.max_prompt_tokens = max(attempt.max_prompt_tokens, size.reported_tokens)
        task_chars = len(join_request_text(self._request["messages"][1:2]))
        window_tokens = find_suspected_window(size, previous_size, task_chars)
        if window_tokens and window_tokens == self._suspected_window:
            self._record_window(window_tokens)
            self.monitor.abort(Cause.PROMPT_CUT)
        elif window_tokens or size.reported_tokens > (self._suspected_window or 0) + _TOLERANCE:
            self._suspected_window = window_tokens

    async def confirm_suspicion(self, send_text: Callable[[str], Awaitable[Any]]) -> bool:
        """Send a text that exceeds the suspected window, and see whether all of it is counted."""
        window_tokens = self._suspected_window
        if window_tokens is None:
            return False
        response = await send_text(f"{_FILLER * (window_tokens + 512)}\n")
        reported_tokens = _get_reported_tokens(response.usage)
        if not 0 < reported_tokens <= window_tokens + _TOLERANCE:
            return False
        self._record_window(window_tokens)
        return True

    def _record_window(self, window_tokens: int) -> None:
        batch = self._attempt.plan.batch
        opening = join_request_text(self._request["messages"][:2], self._tool_definitions)
        overhead_tokens = estimate_tokens(opening)
        if batch.inline:
            overhead_tokens -= sum(estimate_tokens(record.text) for record in batch.records)
        self._attempt.window = ServerWindow(window_tokens, overhead_tokens)
        self._suspected_window = None

    def _measure_prompt(self, usage: Any) -> PromptSize | None:
        reported_tokens = _get_reported_tokens(usage)
        if not reported_tokens or self._server_compacts:
            return None
        self._tool_definitions = self._tool_definitions or str(self._request.get("tools"))
        text = join_request_text(self._request["messages"], self._tool_definitions)
        return PromptSize(len(text), estimate_tokens(text), reported_tokens)


def _get_reported_tokens(usage: Any) -> int:
    """Return the input tokens that the provider reported, or 0 if nanobot estimated them."""
    if not (usage and usage.reported_tokens):
        return 0
    cached_tokens = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
    is_reported_separately = cached_tokens > usage.input_tokens
    return int(usage.input_tokens + (cached_tokens if is_reported_separately else 0))
