"""Reads and extends messages and requests in nanobot's chat format."""

from collections.abc import Callable, Sequence
from copy import replace
from itertools import takewhile
from typing import Any

from nanobot_dreamguard.integration.middleware.base import Message


def get_text(content: object) -> str:
    """Return the text of a message's content. An image block is represented by its hash."""
    if isinstance(content, list):
        parts = (block.get("text") if isinstance(block, dict) else None for block in content)
        return "\n".join(part or str(hash(str(content))) for part in parts)
    return "" if content is None else str(content)


def add_note(message: Message, note: str) -> Message:
    """Return a copy of `message` that ends with `note`."""
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": note}]}
    return {**message, "content": f"{content}\n\n{note}"}


def fit_note(message: Message, note: str, max_chars: int) -> Message:
    """Like `add_note`, but shorten the content so that nanobot does not truncate the note."""
    content = message["content"]
    available_chars = max_chars - len(note) - len("...\n\n")
    if isinstance(content, str) and 0 < available_chars < len(content) <= max_chars:
        message = {**message, "content": f"{content[:available_chars]}..."}
    return add_note(message, note)


def edit_messages(
    request: dict[str, Any], edit: Callable[[Sequence[Message]], list[Message]]
) -> dict[str, Any]:
    """A copy of a request. A provider that keeps state is sent its pending messages instead."""
    request = {**request, "messages": edit(request["messages"])}
    context = request.get("provider_context")
    state = context.conversation_state if context else None
    if context and state and state.pending_messages:
        state = state.with_pending_messages(edit(state.pending_messages))
        request["provider_context"] = replace(context, conversation_state=state)
    return request


def join_request_text(messages: Sequence[Message], tools: object = None) -> str:
    texts = [m["content"] for m in messages if isinstance(m.get("content"), str)]
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    return "".join([str(tools or ""), *texts, *(str(c["function"]["arguments"]) for c in calls)])


def find_last_result(messages: Sequence[Message]) -> Message | None:
    """Return the last tool result since the model's last reply, which has not been sent yet."""
    unsent = takewhile(lambda message: message["role"] != "assistant", reversed(messages))
    return next((message for message in unsent if message["role"] == "tool"), None)


def build_final_request(request: dict[str, Any], prompt: str) -> dict[str, Any]:
    """Return `request` with `prompt` added, and with no tools, streaming or provider state.

    Thinking blocks are bound to the tools that were offered, so they are left out too.
    """
    messages = [
        {key: value for key, value in message.items() if key != "thinking_blocks"}
        for message in request["messages"]
    ]
    request = {key: value for key, value in request.items() if not key.startswith("on_")}
    if context := request.get("provider_context"):
        request["provider_context"] = replace(context, conversation_state=None)
    return {**request, "tools": None, "messages": [*messages, {"role": "user", "content": prompt}]}
