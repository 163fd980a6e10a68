"""Runs attempts through nanobot's own `process_direct`, and answers nanobot's Dream job."""

from contextlib import closing, suppress
from functools import partial
from typing import Any

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.detection.tool_calls import ClassifiedCall
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.dream.host import DreamHost
from nanobot_dreamguard.dream.observation import ObservedDreamRun
from nanobot_dreamguard.dream.result import AttemptPlan
from nanobot_dreamguard.dream.run import DreamRun
from nanobot_dreamguard.events import Error
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.history.records import HISTORY
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.context import CURRENT_HOOK
from nanobot_dreamguard.integration.evaluation_process import EvaluationProcess, EvaluationRequest
from nanobot_dreamguard.integration.hook import GuardHook
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
from nanobot_dreamguard.integration.middleware.attempt_report import AttemptReport
from nanobot_dreamguard.integration.middleware.base import AgentRun
from nanobot_dreamguard.integration.middleware.budget import BudgetGuard
from nanobot_dreamguard.integration.middleware.duplicate_calls import DuplicateCallFilter
from nanobot_dreamguard.integration.middleware.io_quota import QuotaGuard
from nanobot_dreamguard.integration.middleware.loop_guard import LoopGuard
from nanobot_dreamguard.integration.middleware.prompt_cut import PromptCutGuard
from nanobot_dreamguard.integration.middleware.read_receipts import ReadReceipts
from nanobot_dreamguard.integration.middleware.repetition_guard import RepetitionGuard
from nanobot_dreamguard.integration.middleware.request_limits import RequestLimits
from nanobot_dreamguard.integration.middleware.tracing import list_tracing_middleware
from nanobot_dreamguard.integration.middleware.write_guard import WriteGuard
from nanobot_dreamguard.integration.prompts import build_batch_prompt, format_dream_next_step
from nanobot_dreamguard.integration.providers import (
    classify_error,
    classify_stop_reason,
    count_tokens,
)
from nanobot_dreamguard.integration.results import build_dream_reply
from nanobot_dreamguard.memory.notes import Memory, decode_text, find_non_utf8_file
from nanobot_dreamguard.pricing import Request, Spend, price_requests
from nanobot_dreamguard.settings import SECTION
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome
from nanobot_dreamguard.storage.state import ModelRole
from nanobot_dreamguard.storage.transaction import log_failure
from nanobot_dreamguard.storage.usage_ledger import Account
from nanobot_dreamguard.telemetry import trace_run
from nanobot_dreamguard.tokens import TokenCounts
from nanobot_dreamguard.worker import run_in_worker
lazy from nanobot_dreamguard.integration.dream_invocation import DreamInvocation

_MIN_BATCH_BYTES = 1000
_SELF_TEST = "You are running Dream's self-test. Reply: OK"


class DreamAdapter:
    """`arguments` are those that nanobot passed to `process_direct`."""

    def __init__(
        self, invocation: DreamInvocation, process_direct: Any, arguments: dict[str, Any]
    ) -> None:
        guard = self._guard = invocation.guard
        loop = self._loop = arguments["self"]
        self._invocation = invocation
        self._process_direct = process_direct
        self._arguments = arguments
        self._original_reply: Any = None  # what nanobot's own call returned or raised
        self._runtimes = {ModelRole.PRIMARY: arguments.get("runtime") or loop.llm_runtime()}
        if preset := guard.settings.rescue_preset:
            with suppress(KeyError, ValueError):
                self._runtimes[ModelRole.RESCUE] = loop.runtime_resolver.resolve_preset(preset)

    async def run_dream(self) -> tuple[Any, Cause | None]:
        """Return the reply for nanobot's Dream job, and why records are left, if any are."""
        guard = self._guard
        run = self._build_run()  # not an attribute: a cycle would keep its backlog alive
        guard.runs.append(run)
        try:
            with trace_run(run.id, "dream", str(self._runtimes[ModelRole.PRIMARY].model)):
                cause = await run.execute()
        finally:
            guard.runs.remove(run)
        if not run.settings.is_enforcing:
            return self._original_reply or build_dream_reply(cause), cause
        if (
            cause
            and run.history.results
            and run.settings.rescue_preset
            and len(self._runtimes) == 1
        ):
            message = f"{SECTION}.rescuePreset names no usable entry of modelPresets"
            guard.log.bind(run=run.id)(Error(message=message))
        with capture_internal_errors("the notices of a Dream", guard.log):
            await guard.supervisor.report_dream_run(run)
        return build_dream_reply(cause), cause

    def _build_run(self) -> DreamRun:
        guard = self._guard
        invocation = self._invocation
        host = DreamHost(
            run_attempt=self._run_attempt,
            evaluate_model=self._evaluate_model,
            memory=Memory(guard.workspace, dialect.get_template_keys(), dialect.is_loadable_skill),
            models={role: str(runtime.model) for role, runtime in self._runtimes.items()},
            max_batch_bytes={
                role: _get_max_batch_bytes(runtime) for role, runtime in self._runtimes.items()
            },
            start_cursor=invocation.start_cursor,
            target_cursor=invocation.target_cursor,
            prompt=invocation.prompt or "",
            reads_history=dialect.READS_HISTORY and bool(invocation.prompt),
            is_manual=invocation.is_manual,
            config_hash=guard.loaded_config.hash_with_prompt(guard.workspace),
        )
        run_class = DreamRun if guard.settings.is_enforcing else ObservedDreamRun
        return run_class(host, guard.settings, guard.store, guard.budget)

    async def _run_attempt(self, attempt: Attempt) -> Cause | None:
        arguments = self._build_arguments(attempt)
        run = AgentRun(attempt.monitor, self._guard.log.bind(run=attempt.run_id), attempt.memory)
        report = AttemptReport(run, attempt)
        prompt_cut_guard = PromptCutGuard(run, attempt)
        middleware = [
            ReadReceipts(run, attempt),
            QuotaGuard(run, attempt),
            LoopGuard(run, partial(_prepare_hint, attempt)),
            BudgetGuard(run, self._guard, Account("dream")),
            RequestLimits(run),
            report,
            DuplicateCallFilter(run),
            RepetitionGuard(run),
            prompt_cut_guard,
            WriteGuard(run, attempt),
        ]
        hook = GuardHook(run, [*list_tracing_middleware(run), *middleware])
        hook.pending_session_key = arguments["session_key"]
        with CURRENT_HOOK.set(hook), closing(hook):
            cause = await self._call_nanobot(arguments, report)
            if attempt.is_passive:  # only nanobot's own verdict counts
                is_completed = self._loop.context.memory.dream_run_completed(self._original_reply)
                return None if is_completed else cause or Cause.INTERNAL_ERROR
            cause = await self._confirm_cause(attempt, cause, prompt_cut_guard)
        self._guard.ledger.flush()
        return cause

    def _build_arguments(self, attempt: Attempt) -> dict[str, Any]:
        arguments = dict(self._arguments)
        plan = attempt.plan
        memory_store = self._loop.context.memory
        if not plan.uses_default_prompt:
            arguments["content"] = build_batch_prompt(
                memory_store, plan, self._read_inlined_files(plan)
            )
        if not attempt.is_passive:  # 0.3.5 gives all Dreams in one second the same session
            arguments["session_key"] += f"-{attempt.run_id[-4:]}.{plan.attempt_number}"
        if plan.attempt_number > 1:  # tools that do not remember the last attempt's reads
            arguments["tools"] = memory_store.build_dream_tools()
        if plan.inlined_paths is not None:
            arguments["tools"].unregister(dialect.READ_TOOL)
        if plan.role is ModelRole.RESCUE:
            arguments["runtime"] = self._runtimes[ModelRole.RESCUE]
        return arguments

    def _read_inlined_files(self, plan: AttemptPlan) -> dict[str, str]:
        """Return as many of the plan's files as fit. The batch stands in for the history."""
        window_bytes = self._guard.store.state.get_model(plan.role).batch_limits.window_bytes
        available_bytes = window_bytes or _get_max_batch_bytes(self._runtimes[plan.role]) // 2
        files = {}
        for path in plan.inlined_paths or ():
            content = (
                None if path == HISTORY.as_posix() else read_or_none(self._guard.workspace / path)
            )
            if content is not None and len(content) <= available_bytes:
                files[path] = decode_text(content)
                available_bytes -= len(content)
        return files

    async def _call_nanobot(self, arguments: dict[str, Any], report: AttemptReport) -> Cause | None:
        try:
            reply = self._original_reply = await self._process_direct(**arguments)
        except Exception as error:
            self._original_reply = error
            return self._classify_exception(error, report)
        if report.monitor.abort_cause:
            return None
        return classify_stop_reason(
            reply and reply.metadata.get("_stop_reason"), report.last_response
        )

    def _classify_exception(self, error: Exception, report: AttemptReport) -> Cause:
        error_type = type(error).__name__
        response = report.last_response
        if error_type == dialect.SUMMARY_ERROR and response and response.finish_reason == "error":
            return classify_error(response)
        if error_type in (dialect.OVERFLOW_ERROR, dialect.SUMMARY_ERROR):
            return Cause.CONTEXT_OVERFLOW
        if isinstance(error, UnicodeDecodeError) and (
            file := find_non_utf8_file(self._guard.workspace)
        ):
            report.run.log(Error(message=file[1], cause=Cause.NOT_UTF8, path=file[0]))
            return Cause.NOT_UTF8
        return log_failure(error, report.run.log)

    async def _confirm_cause(
        self, attempt: Attempt, cause: Cause | None, prompt_cut_guard: PromptCutGuard
    ) -> Cause | None:
        """Two causes need one more request to be certain."""
        send_text = partial(self._send_self_test, attempt)
        if cause is Cause.REJECTED and (await send_text("")).finish_reason == "error":
            return Cause.PROVIDER_ERROR  # the provider takes no request at all
        if has_category(
            cause or attempt.monitor.abort_cause, Category.EXTERNAL, Category.INTERRUPTED
        ):
            return cause
        if await prompt_cut_guard.confirm_suspicion(send_text):
            attempt.monitor.abort(Cause.PROMPT_CUT)
            return Cause.PROMPT_CUT
        return cause

    async def _send_self_test(self, attempt: Attempt, prefix: str) -> Any:
        runtime = self._runtimes[attempt.plan.role]
        request = {"messages": [{"role": "user", "content": prefix + _SELF_TEST}]}
        response = await runtime.provider.chat_stream_with_retry(
            **request, model=runtime.model, max_tokens=64
        )
        attempt.monitor.end_request(count_tokens(request, response).total)
        return response

    async def _evaluate_model(
        self, model: str, attempt: Attempt
    ) -> tuple[EvaluationOutcome, Spend]:
        guard = self._guard
        request = EvaluationRequest(
            config_path=guard.config_path,
            data_directory=guard.paths.data_dir,
            preset=self._runtimes[attempt.plan.role].model_preset or "default",
            model=model,
            inline=attempt.plan.batch.inline,
            stall_minutes=attempt.plan.limits.stall_timeout_seconds / 60,
        )

        def count_request(request: Request) -> None:
            """nanobot's usage database has no row for these, so their source differs."""
            provider, model, _, *counts = request
            account = Account("dream", part="evaluation")
            guard.ledger.add_request(account, "evaluation", provider, model, TokenCounts(*counts))

        process = EvaluationProcess(request, count_request)
        attempt.monitor.on_abort = process.kill
        try:
            score = await process.evaluate_model()
        finally:
            attempt.monitor.on_abort = None
            guard.ledger.flush()
        return score.outcome, await run_in_worker(price_requests, process.requests)


def _prepare_hint(attempt: Attempt, call: ClassifiedCall) -> str:
    """Record that `attempt` got a hint, and return the next step for it."""
    attempt.add_warning(Cause.GAVE_UP)
    return format_dream_next_step(call, attempt.list_unread_records())


def _get_max_batch_bytes(runtime: Any) -> int:
    """A token is at least a byte, so the records take at most half of the input window."""
    window_tokens = runtime.context_window_tokens or 200_000
    return max(int(window_tokens - (runtime.generation.max_tokens or 0)) // 2, _MIN_BATCH_BYTES)
