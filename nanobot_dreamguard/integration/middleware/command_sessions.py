"""Lets `loop_guard` see each command by its final output, however many polls that took."""

from nanobot_dreamguard.integration.commands import CommandTracker
from nanobot_dreamguard.integration.middleware.base import AgentRun, Middleware, Turn


class CommandSessions(Middleware):
    """Must come before `LoopGuard`."""

    def __init__(self, run: AgentRun) -> None:
        super().__init__(run)
        self._commands = CommandTracker()

    async def after_turn(self, turn: Turn) -> None:
        turn.calls = list(map(self._commands.unwrap_call, turn.calls))
