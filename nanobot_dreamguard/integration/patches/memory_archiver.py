"""`MemoryArchiver.archive`: counts the summary of the heartbeat's session under the heartbeat."""

from typing import Any

from nanobot.agent.memory import MemoryArchiver

from nanobot_dreamguard.integration.context import CURRENT_HOOK
from nanobot_dreamguard.integration.dialect import HEARTBEAT_SESSION
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.job_hook import build_heartbeat_accounting_hook


def _wrap_archive(original: Any) -> Any:
    async def archive(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = CURRENT_HOOK.get()
        with capture_internal_errors("archive"):
            if kwargs.get("session_key") == HEARTBEAT_SESSION and not (hook and hook.is_open):
                hook = build_heartbeat_accounting_hook("summary", self.store.workspace)
        with CURRENT_HOOK.set(hook):
            return await original(self, *args, **kwargs)

    return archive


PATCHES = [(MemoryArchiver, "archive", _wrap_archive)]
