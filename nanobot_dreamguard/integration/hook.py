"""The only `AgentHook`. It turns nanobot's callbacks into calls of the middleware."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from nanobot.agent.hook import AgentHook, AgentHookContext, CompositeHook
from nanobot.events import ContextCompactionEvent, EventSink, RetryStatusEvent

from nanobot_dreamguard.detection.tool_calls import CallLabel, ToolCall
from nanobot_dreamguard.integration.dialect import describe_call
from nanobot_dreamguard.integration.internal_errors import log_internal_error
from nanobot_dreamguard.integration.messages import get_text
from nanobot_dreamguard.integration.middleware.base import (
    AbortError,
    AgentRun,
    CallNext,
    Middleware,
    ModelCall,
    ProviderCall,
    ToolExecution,
    Turn,
)
from nanobot_dreamguard.integration.middleware.chain import build_chain, find_overrides
lazy from nanobot_dreamguard.storage.transaction import log_failure


class GuardHook(AgentHook):
    """After a fault of ours, a Dream attempt fails and any other run continues unguarded."""

    def __init__(self, run: AgentRun, middleware: Sequence[Middleware]) -> None:
        super().__init__(reraise=True)
        self.run = run
        self.pending_session_key: str | None = None  # of the run that this hook is reserved for
        self._middleware = middleware
        self._is_running = False
        self._is_in_request = False
        self._is_compacted = False
        self._tools_started_at = 0.0
        self._executions: list[ToolExecution] = []

    @property
    def is_open(self) -> bool:
        return bool(self._middleware)

    def close(self) -> None:
        """Release the run's data. HTTP connections keep this hook alive through their context."""
        self._middleware = ()
        self.run.spec = None
        self.run.messages = []

    # The patches call these three.

    async def run_agent(self, spec: Any, original: CallNext[Any]) -> Any:
        self.pending_session_key = None
        self.run.spec = spec
        try:
            return await self._call_chain("wrap_run", spec, partial(self._run_with_hook, original))
        finally:
            if self.run.job:  # Dream's adapter closes its own hook, after its self-tests
                self.close()

    async def call_model(self, provider: object, call: ModelCall, send: CallNext[ModelCall]) -> Any:
        """Requests by tools, and the nested requests of fallback models, pass straight through."""
        is_own_provider = self._is_running and provider is self.run.spec.runtime.provider
        if self._is_in_request or not is_own_provider:
            return await send(call)
        self._is_in_request = True
        try:
            return await self._call_chain("wrap_model_call", call, send)
        finally:
            self._is_in_request = False

    async def call_provider(self, call: ProviderCall, send: CallNext[ProviderCall]) -> Any:
        return await self._call_chain("wrap_provider_call", call, send)

    # nanobot calls these.

    async def before_iteration(self, context: AgentHookContext) -> None:
        self.run.messages = context.messages
        with self._capture_faults():
            for middleware in self._middleware:
                middleware.before_turn()

    async def before_execute_tools(self, context: AgentHookContext) -> None:
        self._tools_started_at = time.monotonic()

    async def before_execute_tool(
        self, context: AgentHookContext, tool_call: Any, tool: Any, params: Any
    ) -> None:
        self._executions.append(ToolExecution(tool_call, tool, params))

    async def after_iteration(self, context: AgentHookContext) -> None:
        with self._capture_faults():
            if self.is_open and context.response is not None:
                self.run.monitor.count_turn()
                turn = self._build_turn(context, context.response)
                for middleware in self._middleware:
                    await middleware.after_turn(turn)
        self._executions.clear()

    async def _run_with_hook(self, original: CallNext[Any], spec: Any) -> Any:
        with self._capture_faults():
            # A composite inside a composite would lose the exceptions of its hooks.
            hooks = spec.hook._hooks if type(spec.hook) is CompositeHook else [spec.hook]
            hook = CompositeHook([*filter(None, hooks), self])
            spec = replace(spec, hook=hook, events=self._observe_events(spec.events))
        self._is_running = True
        try:
            with self._wrap_write_tools(spec.tools):
                result = await original(spec)
        except Exception:  # nanobot may have wrapped `AbortError` in an exception of its own
            if not (self.is_open and self.run.monitor.abort_cause):
                raise
            return None
        finally:
            self._is_running = False
        return None if self.is_open and self.run.monitor.abort_cause else result

    @contextmanager
    def _wrap_write_tools(self, registry: Any) -> Iterator[None]:
        """A hook cannot turn a call into a tool error, so this replaces each tool's `execute`."""
        tools = []
        if find_overrides(self._middleware, "wrap_tool_call"):
            tools = [tool for tool in map(registry.get, registry.tool_names) if not tool.read_only]
        for tool in tools:
            tool.execute = partial(self._call_tool, tool.execute)
        try:
            yield
        finally:
            for tool in tools:
                del tool.execute

    async def _call_tool(self, execute: Any, /, **_params: Any) -> Any:
        """nanobot runs writes one at a time, so the last announced call is this one."""

        async def run_tool(call: ToolExecution) -> Any:
            if self.run.monitor.abort_cause:  # the undo log may not cover this write
                raise AbortError
            return await execute(**call.params)

        return await self._call_chain("wrap_tool_call", self._executions[-1], run_tool)

    def _build_turn(self, context: AgentHookContext, response: Any) -> Turn:
        requests = context.tool_calls if context.tool_results else []
        outcomes = zip(requests, context.tool_results, context.tool_events, strict=True)
        calls = [
            self._build_call(request, get_text(result), event["status"] != "ok")
            for request, result, event in outcomes
        ]
        is_compacted = self._is_compacted or bool(response.provider_compaction_applied)
        self._is_compacted = is_compacted and not calls
        return Turn(response, calls, [request.id for request in requests], is_compacted)

    def _build_call(self, request: Any, result: str, is_error: bool) -> ToolCall:
        executions = (execution for execution in self._executions if execution.request is request)
        execution = next(executions, ToolExecution(request, None, request.arguments))
        memory = self.run.memory
        seconds = time.monotonic() - self._tools_started_at
        call = ToolCall(request.name, execution.params, result, is_error, seconds=seconds)
        call = describe_call(call, memory.resolve_path if memory else None)
        # A tool or file that does not exist was named by the model, so events must not quote it.
        tool = request.name if request.name in self.run.spec.tools.tool_names else "unknown"
        path = call.path if memory and call.path and memory.has_file(call.path) else None
        is_refused = execution.violation is not None
        return call._replace(
            label=CallLabel(tool, path), changes=execution.changes, is_refused=is_refused
        )

    def _observe_events(self, sink: EventSink) -> EventSink:
        async def publish_event(event: Any) -> None:
            with self._capture_faults():
                if isinstance(event, ContextCompactionEvent) and event.phase == "succeeded":
                    self._is_compacted = True
                elif isinstance(event, RetryStatusEvent) and event.state == "waiting":
                    for middleware in self._middleware:
                        middleware.handle_retry_wait(
                            max((event.next_retry_at or 0) - time.time(), 0)
                        )
            if sink.publish and (sink.accepts(type(event)) or type(event) is not RetryStatusEvent):
                await sink.publish(event)

        return EventSink(publish_event, lambda kind: kind is RetryStatusEvent or sink.accepts(kind))

    async def _call_chain(self, name: str, value: Any, target: CallNext[Any]) -> Any:
        methods = find_overrides(self._middleware, name)
        return await build_chain(methods, target, self._handle_fault)(value)

    @contextmanager
    def _capture_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._handle_fault(error)

    def _handle_fault(self, error: Exception) -> None:
        if self.run.memory is None:
            log_internal_error("a watched run", error, self.run.log)
            self._middleware = ()
        elif not self.run.monitor.abort_cause:
            self.run.monitor.abort(log_failure(error, self.run.log))
