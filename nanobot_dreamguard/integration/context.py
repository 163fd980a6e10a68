"""The two context variables through which the patches find the guard's state."""

from contextvars import ContextVar

lazy from nanobot_dreamguard.integration.dream_invocation import DreamInvocation
lazy from nanobot_dreamguard.integration.hook import GuardHook

#: The hook of the run that this task belongs to.
CURRENT_HOOK: ContextVar[GuardHook | None] = ContextVar("dreamguard_hook", default=None)
#: The call of nanobot's Dream job that this task belongs to.
CURRENT_DREAM: ContextVar[DreamInvocation | None] = ContextVar("dreamguard_dream", default=None)
