"""Monitors one run of a model: its turns, requests and timeouts. It hints, and then aborts."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.loop_detector import LoopDetector
from nanobot_dreamguard.detection.tool_calls import CallLabel, ClassifiedCall, Decision, ToolCall
from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.events import Aborted, Warned
from nanobot_dreamguard.settings import DEFAULT_MAX_IDLE_TURNS


@dataclass(frozen=True)
class Usage:
    turns: int = 0
    requests: int = 0  # those of the turns, and those for summaries
    tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.turns + other.turns, self.requests + other.requests, self.tokens + other.tokens
        )


@dataclass(frozen=True)
class RunLimits:
    max_idle_turns: int = DEFAULT_MAX_IDLE_TURNS
    stall_timeout_seconds: float = math.inf  # of the model's time without progress
    max_hints: float = math.inf
    max_turns: float = math.inf  # maxIterations
    max_tokens: float = math.inf  # what is left of maxTokens
    timeouts: Mapping[str, float] = frozendict()  # in seconds, by the name of the setting
    wasted_requests: int = 0  # of earlier failed attempts, which count towards nanobot's cap


class RunMonitor:
    """A passive monitor logs what it would do, and never has a hint or an `abort_cause`."""

    def __init__(
        self,
        limits: RunLimits,
        log: EventLog | None,
        *,
        is_passive: bool,
        detector: LoopDetector | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.is_passive = is_passive
        self.usage = Usage()
        self.iteration_cap = math.inf  # nanobot's, for a run whose attempts must share it
        self.cause: Cause | None = None  # for which it aborted, or would have
        self.longest_idle_seconds = 0.0
        self.on_abort: Callable[[], None] | None = None
        self.detector = detector or LoopDetector(limits.max_idle_turns)
        self._limits = limits
        self._log = log
        self._clock = clock
        self._started_at = clock()
        self._hinted_call: ClassifiedCall | None = None
        self._hint_count = 0
        # Idle time accrues only while the model has a request: not during tool calls, and not
        # while nanobot waits to retry the provider.
        self._idle_seconds = 0.0
        self._request_started_at: float | None = None

    @property
    def abort_cause(self) -> Cause | None:
        return None if self.is_passive else self.cause

    @property
    def event_fields(self) -> dict[str, float]:
        seconds = round(self._clock() - self._started_at, 1)
        return {"turn": self.usage.turns, "tokens": self.usage.tokens, "seconds": seconds}

    def begin_request(self) -> None:
        """Send the request only if there is still no `abort_cause` afterwards."""
        limits = self._limits
        usage = self.usage
        capped_count = (
            limits.wasted_requests + usage.requests if limits.wasted_requests else usage.turns
        )
        if usage.turns >= limits.max_turns:
            self.abort(Cause.BUDGET, budget="maxIterations")
        elif usage.tokens >= limits.max_tokens:
            self.abort(Cause.BUDGET, budget="maxTokens")
        elif capped_count >= self.iteration_cap:
            self.abort(Cause.ITERATION_CAP)
        self._request_started_at = self._clock()
        self.check_timeouts()

    def end_request(self, tokens: int) -> None:
        self._idle_seconds = self._get_idle_seconds()
        self._request_started_at = None
        self.usage += Usage(requests=1, tokens=tokens)

    def pause_for_retry(self, seconds: float) -> None:
        self._idle_seconds = self._get_idle_seconds()
        self._request_started_at = self._clock() + seconds

    def get_seconds_until_timeout(self) -> float:
        """Return how long it is until `check_timeouts` could next abort."""
        elapsed_seconds = self._clock() - self._started_at
        remaining = [seconds - elapsed_seconds for seconds in self._limits.timeouts.values()]
        until_stall = self._limits.stall_timeout_seconds - self._get_idle_seconds()
        return (
            math.inf
            if self.cause
            else min([until_stall + self._get_retry_wait_seconds(), *remaining])
        )

    def check_timeouts(self) -> None:
        for setting, seconds in self._limits.timeouts.items():
            if self._clock() - self._started_at >= seconds:
                is_outage = self._get_retry_wait_seconds() > 0
                self.abort(Cause.PROVIDER_ERROR if is_outage else Cause.BUDGET, budget=setting)
        if self._get_idle_seconds() >= self._limits.stall_timeout_seconds:
            self.abort(Cause.STALLED_CHECKPOINT)

    def count_turn(self) -> None:
        self.usage += Usage(turns=1)
        self.longest_idle_seconds = max(self.longest_idle_seconds, self._get_idle_seconds())

    def evaluate_turn(
        self,
        calls: Sequence[ToolCall],
        withheld_indexes: Collection[int] = (),
        *,
        is_compacted: bool = False,
    ) -> list[ClassifiedCall]:
        """`withheld_indexes` are those of the previous turn's results that were never sent."""
        earlier = self.detector.mark_withheld(withheld_indexes) if withheld_indexes else None
        if not calls:
            return []
        is_overdue = self._get_idle_seconds() > self._limits.stall_timeout_seconds / 2
        latest = self.detector.observe_turn(calls, is_compacted=is_compacted, is_overdue=is_overdue)
        turn = self.detector.last_turn
        assert turn is not None
        if not turn.weight:
            self._idle_seconds = 0.0
        decision = earlier if earlier and earlier.should_abort else latest or earlier
        if decision and not self.cause:
            self._apply_decision(decision)
        return turn.calls

    def take_hint(self) -> ClassifiedCall | None:
        """Return the call to hint about, if a hint is due."""
        call = self._hinted_call
        self._hinted_call = None
        return call

    def abort(
        self, cause: Cause, label: CallLabel | None = None, budget: str | None = None
    ) -> None:
        """Only the first call has an effect."""
        if self.cause:
            return
        self.cause = cause
        if self.is_passive:
            self._log_decision(Warned, cause, "; would abort", label, budget)
            return
        self._log_decision(Aborted, cause, "", label, budget)
        if self.on_abort:
            self.on_abort()

    def lift_limits(self) -> None:
        """From now on, neither hint, abort nor log."""
        self.is_passive = True
        self.cause = self._hinted_call = self._log = None

    def _get_idle_seconds(self) -> float:
        if self._request_started_at is None:
            return self._idle_seconds
        return self._idle_seconds + max(self._clock() - self._request_started_at, 0)

    def _get_retry_wait_seconds(self) -> float:
        return max((self._request_started_at or 0) - self._clock(), 0)

    def _apply_decision(self, decision: Decision) -> None:
        label = decision.call.label
        if decision.should_abort or self._hint_count >= self._limits.max_hints:
            self.abort(decision.cause, label)
        elif self.is_passive:
            self._log_decision(Warned, decision.cause, "; would send it a hint", label)
        else:
            self._hinted_call = decision.call
            self._hint_count += 1
            self._log_decision(Warned, decision.cause, "; sent it a hint", label)

    def _log_decision(
        self,
        event_class: type[Warned],
        cause: Cause,
        action: str,
        label: CallLabel | None,
        budget: str | None = None,
    ) -> None:
        if self._log:
            tool, path = label or (None, None)
            event = event_class(
                message=cause.text + action, cause=cause, tool=tool, path=path, budget=budget
            )
            self._log.bind(**self.event_fields)(event)
