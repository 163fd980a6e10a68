"""The protocol between the hook and the policies, and the values that they exchange."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanobot_dreamguard.detection.tool_calls import ClassifiedCall, FileChange, ToolCall
from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.times import format_timestamp
lazy from nanobot_dreamguard.detection.run_monitor import RunMonitor
lazy from nanobot_dreamguard.integration.guard import Guard
lazy from nanobot_dreamguard.integration.job import Job
lazy from nanobot_dreamguard.memory.notes import Memory
lazy from nanobot_dreamguard.memory.write_validator import Violation

type Message = dict[str, Any]
type CallNext[T] = Callable[[T], Awaitable[Any]]


class AbortError(Exception):
    """Carries an abort out of nanobot's runner."""


@dataclass
class AgentRun:
    """The state that all middleware of one `AgentRunner.run` call share."""

    monitor: RunMonitor
    log: EventLog
    #: Set for Dream only. A run that has `exec` can change files unseen, so its reads are opaque.
    memory: Memory | None = None
    job: Job | None = None  # set for every run but Dream
    spec: Any = None  # nanobot's `AgentRunSpec`
    messages: list[Message] = field(default_factory=list)  # nanobot's live transcript
    request_timeout: asyncio.Timeout | None = None  # of the request in flight

    def cancel_request(self) -> None:
        """An exception in a stream callback becomes an error response, so this cancels instead."""
        if self.request_timeout and not self.request_timeout.expired():
            self.request_timeout.reschedule(0)


@dataclass(frozen=True)
class ModelCall:
    """One request of the run, before nanobot's retries and fallback models."""

    arguments: dict[str, Any]
    is_final: bool = False  # it asks for the answer of an aborted run, so no limit applies


@dataclass(frozen=True)
class ProviderCall:
    """One try of a request, on the provider and model that really receive it."""

    provider_name: str
    model: str
    arguments: dict[str, Any]


@dataclass
class ToolExecution:
    """One call of a tool that writes. `write_guard` fills in its effect."""

    request: Any  # nanobot's `ToolCallRequest`
    tool: Any
    params: Any  # after nanobot has repaired malformed arguments
    changes: Sequence[FileChange] = ()
    violation: Violation | None = None


@dataclass
class Turn:
    """One reply of the model, with its tool calls and their results."""

    response: Any
    calls: list[ToolCall]
    call_ids: list[str]
    is_compacted: bool  # the context was compacted since the previous turn with calls
    timestamp: str = field(default_factory=format_timestamp)  # before any event of this turn
    withheld_indexes: Sequence[int] = ()  # results of the previous turn that were never sent
    classified_calls: Sequence[ClassifiedCall] = ()  # set by `loop_guard`


class Middleware:
    """Override only what the policy needs.

    `wrap_*` methods nest, with the first middleware outermost. The others run in list order.
    """

    def __init__(self, run: AgentRun) -> None:
        self.run = run
        self.monitor = run.monitor

    async def wrap_run(self, spec: Any, call_next: CallNext[Any]) -> Any:
        """`call_next` returns nanobot's `AgentRunResult`, or None after an abort."""
        return await call_next(spec)

    async def wrap_model_call(self, call: ModelCall, call_next: CallNext[ModelCall]) -> Any:
        return await call_next(call)

    async def wrap_provider_call(
        self, call: ProviderCall, call_next: CallNext[ProviderCall]
    ) -> Any:
        return await call_next(call)

    async def wrap_tool_call(self, call: ToolExecution, call_next: CallNext[ToolExecution]) -> Any:
        """Only for a run that has its own tool objects, as each Dream attempt does."""
        return await call_next(call)

    def before_turn(self) -> None:
        """Tool results at the end of `run.messages` have not been sent yet, so they may change."""

    async def after_turn(self, turn: Turn) -> None:
        """Also called for unknown tools and invalid arguments, which never execute."""

    def handle_retry_wait(self, seconds: float) -> None:
        """nanobot waits `seconds` before it retries the provider."""


class JobMiddleware(Middleware):
    """For a run that is not Dream."""

    def __init__(self, run: AgentRun, job: Job, guard: Guard) -> None:
        super().__init__(run)
        self.job = job
        self.guard = guard
