"""`MemoryStore`: finds the records that a Dream covers, and protects the cursor."""

from functools import partial
from typing import Any

from nanobot.agent.memory import MemoryStore

from nanobot_dreamguard.integration.guard import find_guard
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.dream_invocation import (
    begin_invocation,
    is_cursor_protected,
)


def _wrap_build_dream_prompt(original: Any) -> Any:
    def build_dream_prompt(self: Any, *args: Any, **kwargs: Any) -> Any:
        invocation = None
        build_prompt = partial(original, self, *args, **kwargs)
        with capture_internal_errors("build_dream_prompt"):
            invocation = begin_invocation(find_guard(self.workspace))
        return invocation.build_prompt(build_prompt) if invocation else build_prompt()

    return build_dream_prompt


def _wrap_set_last_dream_cursor(original: Any) -> Any:
    def set_last_dream_cursor(self: Any, *args: Any, **kwargs: Any) -> Any:
        with capture_internal_errors("set_last_dream_cursor"):
            if is_cursor_protected(find_guard(self.workspace)):
                return None
        return original(self, *args, **kwargs)

    return set_last_dream_cursor


PATCHES = [
    (MemoryStore, "build_dream_prompt", _wrap_build_dream_prompt),
    (MemoryStore, "set_last_dream_cursor", _wrap_set_last_dream_cursor),
]
