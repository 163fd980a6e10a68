"""Sends the guard's text to a chat."""

from dataclasses import dataclass
from typing import Any

lazy from nanobot.bus.events import OutboundMessage

from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.job import Chat

#: With `_command`, nanobot shows a message but keeps it out of prompts and summaries.
_SESSION_MARKS = frozendict(_channel_delivery=True, _command=True)


@dataclass(frozen=True)
class Notifier:
    bus: Any = None
    sessions: Any = None  # nanobot's `SessionManager`

    async def deliver_text(self, chat: Chat, text: str, *, is_in_session: bool = False) -> None:
        if self.bus is None or chat.channel == "cli":
            return
        if chat.channel == "websocket" and not is_in_session:  # a closed tab would miss it
            with capture_internal_errors("recording a notice"):
                await self._record_message(chat.address, text)
        metadata = {key: value for key, value in chat.metadata.items() if not key.startswith("_")}
        metadata["render_as"] = "text"
        await self.bus.publish_outbound(
            OutboundMessage(chat.channel, chat.chat_id, text, metadata=metadata)
        )

    async def _record_message(self, session_key: str, text: str) -> None:
        if state := getattr(self.sessions, "state", None):  # 0.5.0
            if session := await state.read(session_key):
                await state.record_delivery(
                    session_key, text, _SESSION_MARKS, expected_generation=session.generation
                )
        elif self.sessions.read_session_metadata(session_key):
            session = self.sessions.get_or_create(session_key)
            session.add_message("assistant", text, **_SESSION_MARKS)
            self.sessions.save(session)
