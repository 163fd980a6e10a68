"""Words each problem and its next step, for `status` and for notices."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from enum import StrEnum, auto
from typing import NamedTuple

from nanobot_dreamguard.causes import Category, Cause
from nanobot_dreamguard.integration.config import LoadedConfig
from nanobot_dreamguard.settings import SECTION, Settings, is_notify_problem
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.job_history import JobRecord
from nanobot_dreamguard.storage.state import Pruning, State
from nanobot_dreamguard.times import format_local_time


class HealthStatus(StrEnum):
    """The worst first."""

    UNGUARDED = auto()
    FAILING = auto()
    IDLE = auto()
    ATTENTION = auto()
    HEALTHY = auto()

    @property
    def is_failure(self) -> bool:
        return self in (HealthStatus.UNGUARDED, HealthStatus.FAILING)


class HealthIssue(NamedTuple):
    status: HealthStatus
    reason: str
    next_step: str

    @property
    def text(self) -> str:
        return f"{self.reason} {self.next_step}"


_PROVIDER_REMEDIES = frozendict(
    bad_key="Check the provider's API key in nanobot's config.",
    empty_balance="Add credit to the provider's account.",
    rate_limit="Check the account's rate limits.",
    outage="Check the provider's status, and this machine's connection to it.",
    other="Check the model's name and the provider's settings.",
)


@dataclass(frozen=True)
class RemediationFormatter:
    config: LoadedConfig
    budget: DailyBudget
    time_zone: tzinfo
    cli_options: tuple[str, ...] = ()  # that choose this instance on the command line
    #: The chat that will read the text, or None for the operator's terminal and the log.
    reader: str | None = None

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def shows_names(self) -> bool:
        """Any chat but `notify` may be a guest's, so it gets no name of a job, model or path."""
        return self.reader in (None, self.settings.notify)

    def format_command(self, words: str) -> str:
        options = self.cli_options if self.shows_names else ()
        return f"`{shlex.join(['dreamguard', *words.split(), *options])}`"

    def format_time(self, seconds: float) -> str:
        return format_local_time(seconds, self.time_zone)

    def format_dream_step(self) -> str:
        if self.budget.is_spent():
            return f"Dream continues after {self.format_time(self.budget.get_reset_time())}."
        return "The next Dream continues, and /dream starts it now."

    def describe_open_circuit(self, state: State) -> HealthIssue:
        cause = state.rescue.cause or state.primary.cause or Cause.NOTHING_SAVED
        reason = (
            f"The model is resting, because {cause.text} ({cause}). "
            "It is tried again once a day, and new history waits."
        )
        return HealthIssue(
            HealthStatus.FAILING,
            reason + self._format_model_change(state),
            self._get_remedy(cause, state),
        )

    def describe_failures(self, state: State) -> HealthIssue:
        cause = state.cause or Cause.INTERNAL_ERROR
        runs = "The last run" if state.failures == 1 else f"The last {state.failures} runs"
        detail = f"{cause}: {state.provider_failure.text}" if state.provider_failure else cause
        reason = f"{runs} failed: {cause.text} ({detail}). No history is lost."
        return HealthIssue(
            HealthStatus.FAILING,
            reason + self._format_model_change(state),
            self._get_remedy(cause, state),
        )

    def describe_backlog(self, state: State, cause: Cause) -> HealthIssue:
        reason = f"The last run left records waiting: {cause.text}."
        if cause.category is not Category.UNTRUSTED:
            return HealthIssue(HealthStatus.ATTENTION, reason, self.format_dream_step())
        next_step = f"They are offered again with the next record. {self._get_remedy(cause, state)}"
        return HealthIssue(
            HealthStatus.ATTENTION, reason + self._format_model_change(state), next_step
        )

    def describe_dead_letters(self, record_count: int) -> HealthIssue:
        reason = f"{record_count} record(s) were skipped, and are kept in the dead-letter queue."
        next_step = (
            f"Hand them back to Dream with {self.format_command('requeue')}, or delete them with "
            f"{self.format_command('dismiss')}."
        )
        return HealthIssue(HealthStatus.ATTENTION, reason, next_step)

    def describe_pruning(self, pruning: Pruning) -> HealthIssue:
        command = self.format_command(f"diff {pruning.run}")
        next_step = (
            f"See the change with {command}. To reverse it, send /dream guard undo {pruning.run}"
        )
        return HealthIssue(HealthStatus.ATTENTION, f"{pruning.message}.", next_step)

    def describe_window(self, tokens: int) -> HealthIssue:
        reason = f"The model's server cuts prompts to {tokens} tokens."
        return HealthIssue(
            HealthStatus.ATTENTION, reason, self._get_remedy(Cause.PROMPT_CUT, State())
        )

    def describe_config_problems(self, problems: Iterable[str]) -> Iterator[HealthIssue]:
        for problem in problems:
            status = HealthStatus.FAILING if is_notify_problem(problem) else HealthStatus.ATTENTION
            yield HealthIssue(status, f"{problem}.", "Correct that in nanobot's config.")

    def describe_spent_budget(self) -> HealthIssue:
        setting = self.budget.get_binding_setting()
        heartbeat = "waits" if "heartbeat" in self.settings.watch else "runs once in three hours"
        reason = f"{setting} is spent. Dream waits, the heartbeat {heartbeat}, "
        reason += "and cron jobs still start."
        reset_time = self.format_time(self.budget.get_reset_time())
        return HealthIssue(
            HealthStatus.ATTENTION,
            reason,
            f"Wait until {reset_time}, or raise {SECTION}.{setting}.",
        )

    def describe_low_budget(self) -> HealthIssue:
        setting = self.budget.get_binding_setting()
        reason = f"Over 80% of {setting} is spent, so the heartbeat runs once in three hours."
        return HealthIssue(
            HealthStatus.ATTENTION,
            reason,
            f"See where it goes with {self.format_command('usage')}.",
        )

    def describe_unpriced_models(self, models: Sequence[str]) -> HealthIssue:
        names = ", ".join(models) if self.shows_names else f"{len(models)} model(s)"
        reason = f"No price is known for {names}, so dailyCost does not count those requests."
        return HealthIssue(
            HealthStatus.ATTENTION, reason, f"Set {SECTION}.dailyTokens to limit them."
        )

    def describe_job(self, record: JobRecord, *, is_running: bool = False) -> HealthIssue:
        title = self._format_job_title(record)
        if record.failed:
            failure = record.provider_failure
            detail = f" ({failure.text})" if failure else ""
            reason = (
                f"{title} has failed {record.in_a_row} times in a row: {record.cause.text}{detail}."
            )
            next_step = (
                _PROVIDER_REMEDIES[failure.kind] if failure else "See its runs in nanobot's log."
            )
            return HealthIssue(HealthStatus.FAILING, reason, next_step)
        action = "was stopped" if record.stopped else "is looping" if is_running else "looped"
        streak = f", {record.in_a_row} runs in a row" if record.in_a_row > 1 else ""
        reason = (
            f"{title} {action}: {record.cause.text}. That run cost {record.requests:,} requests "
            f"and {record.tokens:,} tokens ({self.format_time(record.time)}{streak})."
        )
        will_recur = record.in_a_row > 0 and record.kind != "subagent"
        is_unstopped = not record.stopped and (is_running or will_recur)
        is_failing = is_unstopped or record.is_stopped_repeatedly
        status = HealthStatus.FAILING if is_failing else HealthStatus.ATTENTION
        return HealthIssue(status, reason, self._get_job_remedy(record))

    def _format_job_title(self, record: JobRecord) -> str:
        if record.name and (self.shows_names or self.reader == record.chat):
            prefix = "A subagent of the" if record.kind == "subagent" else "The"
            return f'{prefix} cron job "{record.name}"'
        return {"heartbeat": "The heartbeat", "cron": "A cron job"}.get(record.kind, "A subagent")

    def _get_job_remedy(self, record: JobRecord) -> str:
        if record.stopped:
            return "Fix what it is stuck on, or reword its task; nanobot's log shows its calls."
        if not self.settings.is_enforcing:
            return f'To stop such runs, set {SECTION}.mode to "enforce".'
        if record.kind != "subagent":
            return f"To stop such runs, set {SECTION}.jobMaxIdleTurns to 20."
        return f'To stop such runs, add "subagent" to {SECTION}.watch.'

    def _format_model_change(self, state: State) -> str:
        if not state.last_working_model:
            return ""
        if not self.shows_names:
            return " This began with a change of model."
        change = f"the change to {state.primary.name}"
        return f" This began with {change}; {state.last_working_model} worked."

    def _get_remedy(self, cause: Cause, state: State) -> str:
        match cause:
            case Cause.PROVIDER_ERROR:
                failure = state.provider_failure
                return _PROVIDER_REMEDIES[failure.kind if failure else "outage"]
            case Cause.UNVERIFIED:
                return f"It is repeated in a day. To see why, run {self.format_command('try')}."
            case Cause.STORAGE_ERROR:
                return "Check the free space and permissions of nanobot's home and workspace."
            case Cause.TOO_LARGE:
                events = self.format_command("events")
                return f"{events} names it. Shorten a file, or pass a record with `skip`."
            case Cause.NOT_UTF8:
                return f"Save it as UTF-8; {self.format_command('status')} names the file."
            case Cause.INTERNAL_ERROR | Cause.CRASHED:
                return f"See the error in {self.format_command('events')} and report it."
            case Cause.STALLED_CHECKPOINT:
                return f"If the model is just slow, raise {SECTION}.stallMinutes."
            case Cause.CUT_OFF:
                return "Raise the Dream model's maxTokens."
            case Cause.CONTEXT_OVERFLOW:
                return "Shorten the memory files, or give Dream a model with a larger window."
            case Cause.PROMPT_CUT:
                return (
                    "Raise the server's context window (for Ollama, OLLAMA_CONTEXT_LENGTH), "
                    f"then run {self.format_command('resume')}."
                )
            case Cause.BUDGET:  # a runaway spends any budget, so raising it is not the first step
                return f"See what it spent that on with {self.format_command('events --run last')}."
        return self._recommend_model(state)

    def _recommend_model(self, state: State) -> str:
        if state.last_working_model:
            return "Give Dream the earlier model again, with agents.defaults.dream.modelOverride."
        failed_models = (state.primary.name, state.rescue.name)
        presets = [
            name for name, model in self.config.presets.items() if model not in failed_models
        ]
        if not presets:
            return f"Add a stronger model to modelPresets, and name it in {SECTION}.rescuePreset."
        if not self.shows_names:
            return f"Name a stronger entry of modelPresets in {SECTION}.rescuePreset."
        command = self.format_command(f"try --preset {presets[0]}")
        return f"Test another preset, as with {command}, and name it in {SECTION}.rescuePreset."
