"""`CommandRouter.dispatch`: answers `/dream guard`, and marks a `/dream` as manual."""

from contextvars import copy_context
from functools import partial
from typing import Any

from nanobot.command.router import CommandRouter

from nanobot_dreamguard.integration.context import CURRENT_DREAM
from nanobot_dreamguard.integration.dialect import parse_dream_command
from nanobot_dreamguard.integration.guard import find_guard
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.dream_invocation import DreamInvocation


def _wrap_dispatch(original: Any) -> Any:
    async def dispatch(self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        invocation = None
        with capture_internal_errors("dispatch"):
            words = parse_dream_command(ctx.raw)
            guard = None if words is None else find_guard(ctx.loop.workspace)
            if guard and words and words[0] == "guard":
                return await guard.supervisor.answer_command(ctx, words[1:])
            if guard and not words:
                invocation = DreamInvocation(guard, is_manual=True)
        if invocation is None:
            return await original(self, ctx, *args, **kwargs)
        with CURRENT_DREAM.set(invocation):
            reply = await original(self, ctx, *args, **kwargs)  # 0.3.5 starts its task in here
            if start_dream := getattr(ctx, "after_reply", None):  # 0.5.0 starts it from this
                ctx.after_reply = partial(copy_context().run, start_dream)
        return reply

    return dispatch


PATCHES = [(CommandRouter, "dispatch", _wrap_dispatch)]
