"""`TurnDelivery.fail` on nanobot 0.3.5: no "Sorry" after a stop that the guard has explained."""

import sys
from typing import Any

from nanobot.agent.turn_delivery import TurnDelivery

from nanobot_dreamguard.integration.dialect import JOBS_FAIL_BY_RAISING
lazy from nanobot_dreamguard.integration.middleware.base import AbortError


def _wrap_fail(original: Any) -> Any:
    async def fail(self: Any, *, publish_completion: bool) -> None:
        if not isinstance(sys.exception(), AbortError):
            await original(self, publish_completion=publish_completion)
        elif publish_completion:
            message = self.lifecycle_message
            await self.runtime_event_publisher.turn_completed(
                channel=message.channel,
                chat_id=message.chat_id,
                session_key=self.session_key,
                metadata=message.metadata,
                outcome="failed",
                failure_kind="internal",
            )

    return fail


PATCHES = [(TurnDelivery, "fail", _wrap_fail)] if JOBS_FAIL_BY_RAISING else []
