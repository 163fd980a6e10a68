"""Cancels a reply that repeats itself while it streams, and keeps that text from any chat."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import replace
from functools import partial
from typing import Any

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.repetition import RepetitionDetector
from nanobot_dreamguard.integration.messages import get_text
from nanobot_dreamguard.integration.middleware.base import (
    AgentRun,
    CallNext,
    Middleware,
    ProviderCall,
)

type Callback = Callable[[Any], Awaitable[None]]

_CHAT_DELAY_CHARS = 64  # enough to see a repetition begin


class RepetitionGuard(Middleware):
    """Nobody reads an unattended reply as it streams, so all of it is held back until it ends."""

    def __init__(self, run: AgentRun, *, is_unattended: bool = True) -> None:
        super().__init__(run)
        self._delay_chars = sys.maxsize if is_unattended else _CHAT_DELAY_CHARS

    async def wrap_provider_call(
        self, call: ProviderCall, call_next: CallNext[ProviderCall]
    ) -> Any:
        if self.monitor.is_passive or self.run.request_timeout is None:
            return await call_next(call)
        detectors: defaultdict[object, RepetitionDetector] = defaultdict(RepetitionDetector)
        text = _DelayedStream(call.arguments.get("on_content_delta"), self._delay_chars)
        reasoning = _DelayedStream(call.arguments.get("on_thinking_delta"), self._delay_chars)
        forward_tool_call = call.arguments.get("on_tool_call_delta")
        is_cut = False

        def check_delta(stream_key: object, delta: str) -> None:
            nonlocal is_cut
            if not is_cut and detectors[stream_key].add_text(delta):
                is_cut = True
                self.monitor.abort(Cause.REPETITIVE_REPLY)
                self.run.cancel_request()

        async def handle_text(stream: _DelayedStream, delta: str) -> None:
            check_delta(stream, delta)
            stream.add_text(delta)
            if stream.is_releasable and not (is_cut or detectors[stream].may_be_repeating):
                await stream.release_text()

        async def handle_tool_call(event: dict[str, Any]) -> None:
            check_delta(
                event.get("index", event.get("call_id")), event.get("arguments_delta") or ""
            )
            if forward_tool_call and not is_cut:
                await forward_tool_call(event)

        callbacks = {
            "on_content_delta": partial(handle_text, text),
            "on_thinking_delta": partial(handle_text, reasoning),
            "on_tool_call_delta": handle_tool_call,
        }
        response = await call_next(replace(call, arguments={**call.arguments, **callbacks}))
        if not detectors:  # the provider does not stream
            check_delta(text, get_text(response.content))
        if is_cut:  # the reply ended before the cancellation took effect
            await asyncio.Future()
        if response.finish_reason != "error" or self._delay_chars == _CHAT_DELAY_CHARS:
            await reasoning.release_text(is_final=True)
            await text.release_text(is_final=True)
        return response


class _DelayedStream:
    """Forwards text to nanobot's callback, except for the last `delay_chars`."""

    def __init__(self, forward: Callback | None, delay_chars: int) -> None:
        self._forward = forward
        self._delay_chars = delay_chars
        self._held_text = ""

    @property
    def is_releasable(self) -> bool:
        return len(self._held_text) > self._delay_chars

    def add_text(self, delta: str) -> None:
        if self._forward:
            self._held_text += delta

    async def release_text(self, *, is_final: bool = False) -> None:
        released = self._held_text if is_final else self._held_text[: -self._delay_chars]
        self._held_text = self._held_text[len(released) :]
        if self._forward and released:
            await self._forward(released)
