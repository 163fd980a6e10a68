"""What goes into an attempt, what comes out, and the totals of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nanobot_dreamguard.causes import Category, Cause, ProviderFailure, has_category
from nanobot_dreamguard.detection.run_monitor import RunLimits, Usage
from nanobot_dreamguard.history.batching import Batch
from nanobot_dreamguard.storage.state import ModelRole


@dataclass(frozen=True)
class AttemptPlan:
    batch: Batch
    role: ModelRole = ModelRole.PRIMARY
    attempt_number: int = 1
    limits: RunLimits = field(default_factory=RunLimits)
    uses_default_prompt: bool = False  # nanobot's own prompt asks for exactly this batch
    is_retry: bool = False  # the model's last attempt failed, in this run or an earlier one
    previous_failure: Cause | None = None  # that the prompt warns of
    #: If set, there is no read tool, and the prompt holds these files.
    inlined_paths: Sequence[str] | None = None
    #: If set, this attempt only probes the model with later records, and is always rolled back.
    #: Success shows that this earlier batch is at fault, so it goes to the dead-letter queue.
    suspect_batch: Batch | None = None


class ServerWindow(NamedTuple):
    """The size at which a server cuts a prompt."""

    tokens: int
    overhead_tokens: int  # of the prompt without its records


@dataclass(frozen=True)
class AttemptResult:
    plan: AttemptPlan
    failure_cause: Cause | None = None  # None if the attempt committed
    usage: Usage = field(default_factory=Usage)
    model: str | None = None  # that answered most requests, which may be a fallback model
    has_note_changes: bool = False
    longest_idle_seconds: float = 0
    window: ServerWindow | None = None
    max_prompt_tokens: int = 0  # as the provider reported them
    provider_failure: ProviderFailure | None = None
    reread_paths: Sequence[str] | None = None  # set if the attempt looped on reads alone

    @property
    def advances_cursor(self) -> bool:
        return self.failure_cause in (None, Cause.OUT_OF_TURN)


@dataclass
class RunHistory:
    """The attempts of one run, with running totals so that a long drain stays linear."""

    results: list[AttemptResult] = field(default_factory=list)
    failures: list[AttemptResult] = field(default_factory=list)  # that count against a model
    usage: Usage = field(default_factory=Usage)
    wasted_requests: int = 0
    commit_streak: int = 0
    has_skipped_untrusted_batch: bool = False

    @property
    def last(self) -> AttemptResult:
        return self.results[-1]

    def add_result(self, result: AttemptResult) -> None:
        cause = result.failure_cause
        if cause is Cause.OUT_OF_TURN:  # the earlier failures were the suspect batch's
            self.failures.clear()
            previous_cause = self.last.failure_cause
            self.has_skipped_untrusted_batch |= has_category(previous_cause, Category.UNTRUSTED)
        elif has_category(cause, Category.MODEL):
            self.failures.append(result)
        self.results.append(result)
        self.usage += result.usage
        self.wasted_requests += result.usage.requests if cause else 0
        self.commit_streak = 0 if cause else self.commit_streak + 1
