"""`AgentLoop.process_direct`: turns a Dream into a run of attempts, and defers a heartbeat."""

import inspect
from typing import Any

from nanobot.agent.loop import AgentLoop

from nanobot_dreamguard.integration.dialect import DREAM_SESSION, HEARTBEAT_SESSION
from nanobot_dreamguard.integration.guard import find_guard
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.dream_invocation import match_invocation
lazy from nanobot_dreamguard.integration.job_hook import should_defer_heartbeat


def _wrap_process_direct(original: Any) -> Any:
    signature = inspect.signature(original)

    async def process_direct(self: Any, *args: Any, **kwargs: Any) -> Any:
        invocation = None
        with capture_internal_errors("process_direct"):
            arguments = signature.bind(self, *args, **kwargs).arguments
            session_key = str(arguments.get("session_key"))
            guard = find_guard(self.workspace)
            if guard and session_key == HEARTBEAT_SESSION and should_defer_heartbeat(guard):
                return None  # nanobot then neither evaluates nor summarizes the beat
            if guard and arguments.get("ephemeral") and session_key.startswith(DREAM_SESSION):
                invocation = match_invocation(guard, arguments["content"])
        if invocation is None:
            return await original(self, *args, **kwargs)
        return await invocation.run_dream(original, arguments)

    return process_direct


PATCHES = [(AgentLoop, "process_direct", _wrap_process_direct)]
