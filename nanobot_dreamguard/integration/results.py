"""Builds what nanobot expects back from a run or a Dream that the guard ended."""

from typing import Any

from nanobot.agent.runner import AgentRunResult
from nanobot.bus.events import OutboundMessage

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.integration.dialect import COMPLETED
from nanobot_dreamguard.integration.middleware.base import AgentRun


def build_aborted_result(run: AgentRun, text: str, error: str | None = None) -> Any:
    """With `error`, nanobot treats the run as failed, and a cron job shows it as its last error."""
    return AgentRunResult(
        final_content=text,
        messages=[*run.messages, {"role": "assistant", "content": text}],  # saved in the session
        stop_reason="error" if error else "dreamguard",
        error=text if error else None,
        failure_error_kind=error,
    )


def build_dream_reply(cause: Cause | None) -> OutboundMessage:
    """nanobot's Dream job sees `completed` exactly when `cause` is None."""
    reason = f"dreamguard {cause}: {cause.text}" if cause else COMPLETED
    return OutboundMessage("cli", "direct", reason, metadata={"_stop_reason": reason})


def build_text_reply(message: Any, text: str) -> OutboundMessage:
    """Return an answer to the inbound `message` that no channel renders as markup."""
    metadata = {**message.metadata, "render_as": "text"}
    return OutboundMessage(message.channel, message.chat_id, text, metadata=metadata)
