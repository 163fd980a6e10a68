"""`AgentRunner.run`: gives a run the guard's hook."""

from functools import partial
from typing import Any

from nanobot.agent.runner import AgentRunner

from nanobot_dreamguard.integration.context import CURRENT_HOOK
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
lazy from nanobot_dreamguard.integration.job_hook import build_job_hook


def _wrap_run(original: Any) -> Any:
    async def run(self: Any, spec: Any, **kwargs: Any) -> Any:
        hook = None
        with capture_internal_errors("AgentRunner.run"):
            parent = CURRENT_HOOK.get()
            is_reserved = parent and parent.pending_session_key == (spec.session_key or "")
            hook = parent if is_reserved else build_job_hook(spec, parent)
        run_original = partial(original, self, **kwargs)
        with CURRENT_HOOK.set(hook):  # also when None: a subagent must not inherit its parent's
            return await (hook.run_agent(spec, run_original) if hook else run_original(spec))

    return run


PATCHES = [(AgentRunner, "run", _wrap_run)]
