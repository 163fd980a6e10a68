"""Marks the calls of a Dream attempt that exceed its quota, so that they count as idle."""

from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.integration.middleware.base import AgentRun, Middleware, Turn


class QuotaGuard(Middleware):
    """Must come before `LoopGuard`."""

    def __init__(self, run: AgentRun, attempt: Attempt) -> None:
        super().__init__(run)
        self._attempt = attempt

    async def after_turn(self, turn: Turn) -> None:
        turn.calls = list(map(self._attempt.quota.apply_quota, turn.calls))
