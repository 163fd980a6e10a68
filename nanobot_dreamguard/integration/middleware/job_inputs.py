"""A subagent's report continues its job, and a person's message lifts the job's limits."""

from dataclasses import replace
from functools import wraps
from typing import Any

from nanobot_dreamguard.detection.tool_calls import ToolOperation
from nanobot_dreamguard.integration.dialect import SUBAGENT_STARTED, SUBAGENT_TASK_ID
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
from nanobot_dreamguard.integration.middleware.base import CallNext, JobMiddleware, Turn

_CALLBACKS = ("injection_callback", "terminal_injection_callback")
_MAX_TRACKED_SUBAGENTS = 1000


class JobInputs(JobMiddleware):
    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        if self.job.kind == "subagent":  # its inputs come from its parent, not from a person
            return await call_next(spec)
        callbacks = {name: getattr(spec, name, None) for name in _CALLBACKS}
        observed = {
            name: self._observe_inputs(callback) for name, callback in callbacks.items() if callback
        }
        return await call_next(replace(spec, **observed))

    async def after_turn(self, turn: Turn) -> None:
        jobs = self.guard.jobs_by_subagent
        for call in turn.calls:
            if call.operation is ToolOperation.SPAWN and (
                started := SUBAGENT_STARTED.search(call.result)
            ):
                self.job.subagent_ids.add(started[1])
                jobs[started[1]] = self.job
        while len(jobs) > _MAX_TRACKED_SUBAGENTS:  # a cancelled subagent may never report
            del jobs[next(iter(jobs))]

    def _observe_inputs(self, callback: Any) -> Any:
        @wraps(callback)  # nanobot 0.3.5 inspects the signature
        async def drain_inputs(*args: Any, **kwargs: Any) -> Any:
            messages = list(await callback(*args, **kwargs) or ())
            with capture_internal_errors("a watched run", self.run.log):
                for message in messages:
                    self._handle_input(message)
            return messages

        return drain_inputs

    def _handle_input(self, message: Any) -> None:
        if task_id := message.get(SUBAGENT_TASK_ID):
            self.job.subagent_ids.discard(task_id)
            self.guard.jobs_by_subagent.pop(task_id, None)
        elif self.job.is_unattended:
            self.job.kind = "chat"
            self.job.stop_cause = None
            self.monitor.lift_limits()
