"""How a run changes the stored state, as pure functions."""

from collections.abc import Callable, Mapping, Sequence
from copy import replace

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.dream.circuit_breaker import (
    CircuitBreaker,
    are_all_tripped,
    update_breakers,
)
from nanobot_dreamguard.dream.result import AttemptResult, RunHistory
from nanobot_dreamguard.history.batching import BatchLimits
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.storage.evaluations import Trust
from nanobot_dreamguard.storage.state import ModelRole, ModelState, State

ALERT_AFTER_FAILURES = 3  # consecutive failed runs
_GROW_AFTER_COMMITS = 2
_GROW_AFTER_COMMITS_SINCE_FAILURE = 16  # the size that failed would probably fail again
_MIN_WINDOW_BYTES = 500


def apply_config(
    state: State,
    config_hash: str,
    models: Mapping[ModelRole, str],
    get_trust: Callable[[str], Trust],
) -> State:
    """At the start of a run. A new config, or a new pass, makes an open circuit half-open."""
    primary = state.primary
    if primary.name not in ("", models.get(ModelRole.PRIMARY)) and not state.has_backlog:
        state = replace(state, last_working_model=None if primary.cause else primary.name)
    for role in ModelRole:
        name = models.get(role, "")
        model = state.get_model(role)
        model = replace(model, name=name) if model.name in ("", name) else ModelState(name=name)
        if model.tried_at and get_trust(name).passed_at > model.tried_at:
            model = CircuitBreaker(model).force_half_open()
        state = state.with_model(role, model)
    if state.config_hash not in ("", config_hash):
        state = update_breakers(state, CircuitBreaker.force_half_open)
    return replace(state, config_hash=config_hash, disabled_at_cursor=None)


def apply_attempt(state: State, history: RunHistory, now: float) -> State:
    """After the last attempt in `history`."""
    result = history.last
    cause = result.failure_cause
    if not _is_attributable(state, result):
        return state
    model = state.get_model(result.plan.role)
    model = replace(model, batch_limits=_update_batch_limits(model.batch_limits, history))
    if result.advances_cursor:
        model = CircuitBreaker(model).close()
        if result.plan.role is ModelRole.PRIMARY:
            state = replace(state, last_working_model=None)
        if cause is None and result.has_note_changes:
            model = replace(model, saved_at=now)
    elif cause and not result.plan.suspect_batch:
        model = CircuitBreaker(model).record_failed_attempt(cause)
    return state.with_model(result.plan.role, model)


def apply_run(
    state: State, history: RunHistory, cause: Cause | None, backlog: Sequence[Record], now: float
) -> State:
    """At the end of a run. `backlog` is what it leaves pending, and `cause` is why."""
    if has_category(cause, Category.NOT_ATTEMPTED):
        return replace(state, has_backlog=True) if cause is Cause.RESTING else state
    for role in state.available_roles:
        results = [r for r in history.results if r.plan.role is role and _is_attributable(state, r)]
        if results:
            state = state.with_model(role, _count_run(state.get_model(role), results, backlog, now))

    has_advanced = any(result.advances_cursor for result in history.results)
    if has_advanced or cause is None or has_category(cause, Category.UNTRUSTED):
        state = replace(state, failures=0)
    elif has_category(cause, Category.MODEL, Category.EXTERNAL):
        is_same_category = has_category(state.cause, cause.category)
        state = replace(state, failures=state.failures + 1 if is_same_category else 1)
        state = replace(
            state, provider_failure=history.last.provider_failure if history.results else None
        )
    if not (has_category(cause, Category.INTERRUPTED) and state.failures):
        state = replace(state, cause=cause)
    is_failing = are_all_tripped(state) or state.failures >= ALERT_AFTER_FAILURES
    alert_active = is_failing or (state.alert_active and cause is not None)
    return replace(state, has_backlog=cause is not None, alert_active=alert_active)


def reset_failures(state: State) -> State:
    """After an operator has changed what is pending, the failures on it no longer apply."""
    primary = replace(state.primary, batch_limits=state.primary.batch_limits.clear_sizes())
    state = replace(state, primary=primary, failures=0, cause=None)
    return update_breakers(state, CircuitBreaker.close)


def _is_attributable(state: State, result: AttemptResult) -> bool:
    """An outage, or an answer by a fallback model, says nothing about the model that was asked."""
    if has_category(result.failure_cause, Category.EXTERNAL, Category.INTERRUPTED):
        return False
    return result.model in (None, state.get_model(result.plan.role).name)


def _update_batch_limits(limits: BatchLimits, history: RunHistory) -> BatchLimits:
    result = history.last
    cause = result.failure_cause
    if limits.window_tokens and result.max_prompt_tokens > limits.window_tokens + 8:
        limits = replace(limits, window_tokens=None, window_bytes=None)  # it has been raised
    if window := result.window:
        window_bytes = max(2 * (window.tokens - window.overhead_tokens), _MIN_WINDOW_BYTES)
        limits = replace(
            limits, window_tokens=window.tokens, window_bytes=window_bytes, inline=True
        )
    if result.plan.suspect_batch:  # if it succeeded, the size of the batches was not the problem
        return limits.clear_sizes() if result.advances_cursor else limits
    if cause:
        is_read_loop = result.reread_paths is not None and cause is not Cause.STALLED_CHECKPOINT
        should_shrink = cause.category is Category.MODEL and not is_read_loop
        return limits.shrink_after(result.plan.batch, cause) if should_shrink else limits
    if result.longest_idle_seconds < result.plan.limits.stall_timeout_seconds / 4:
        limits = replace(limits, stall_count=max(limits.stall_count - 1, 0))
    has_failed = any(failure.failure_cause is not Cause.UNREAD for failure in history.failures)
    interval = _GROW_AFTER_COMMITS_SINCE_FAILURE if has_failed else _GROW_AFTER_COMMITS
    return limits if history.commit_streak % interval else limits.grow_after(result.plan.batch)


def _count_run(
    model: ModelState, results: Sequence[AttemptResult], backlog: Sequence[Record], now: float
) -> ModelState:
    has_committed = any(result.advances_cursor for result in results)
    limits = model.batch_limits
    if has_committed and len(results) == 1 and not backlog:
        limits = limits.clear_sizes()
    elif not has_committed and has_category(model.cause, Category.MODEL):
        # The next run decides whether the circuit opens, so it gets the easiest batch.
        failed = next(result for result in results if result.failure_cause)
        if model.cause is not Cause.UNREAD:
            limits = limits.shrink_to_minimum(failed.plan.batch)
    breaker = CircuitBreaker(replace(model, batch_limits=limits))
    return breaker.record_run(
        now, backlog[-1].cursor if backlog else None, has_committed=has_committed
    )
