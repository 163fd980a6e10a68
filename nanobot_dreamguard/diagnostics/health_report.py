"""One verdict on a workspace, with its figures. `status` and `/dream guard` share it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.diagnostics.health_checks import find_issues, read_effective_state
from nanobot_dreamguard.diagnostics.remediation import (
    HealthIssue,
    HealthStatus,
    RemediationFormatter,
)
from nanobot_dreamguard.dream.circuit_breaker import CircuitBreaker, CircuitState, are_all_tripped
from nanobot_dreamguard.event_log import escape_text, read_events
from nanobot_dreamguard.events import Finished, StoredEvent
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.history.records import read_cursor
from nanobot_dreamguard.history.summary import PendingSummary, summarize_pending
from nanobot_dreamguard.json_lines import parse_json_lines
from nanobot_dreamguard.pricing import format_dollars
from nanobot_dreamguard.storage.evaluations import Trust, read_trust
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import State
from nanobot_dreamguard.storage.state_store import StateStore

type Row = tuple[str, str]

_LISTED_RUN_COUNT = 5
_NO_ISSUE = HealthIssue(HealthStatus.HEALTHY, "Nothing is wrong.", "There is nothing to do.")
_HEADLINES = frozendict(
    {
        HealthStatus.UNGUARDED: "Dream is unguarded.",
        HealthStatus.FAILING: "Dream is protected, but something is failing.",
        HealthStatus.IDLE: "Dream is protected, but idle.",
        HealthStatus.ATTENTION: "Dream is protected, but something needs attention.",
        HealthStatus.HEALTHY: "Dream is protected and healthy.",
    }
)


class LiveRun(NamedTuple):
    run: str
    attempt: int
    turns: int
    tokens: int
    seconds: int


@dataclass(frozen=True)
class HealthReport:
    issues: Sequence[HealthIssue]  # the worst first
    formatter: RemediationFormatter
    state: State
    cursor: int
    pending: PendingSummary
    trust: Trust  # of Dream's model at the last run
    live_run: LiveRun | None
    runs: Sequence[StoredEvent]  # the last that asked a model, newest first

    @property
    def main_issue(self) -> HealthIssue:
        return self.issues[0] if self.issues else _NO_ISSUE

    @property
    def headline(self) -> str:
        return _HEADLINES[self.main_issue.status]

    @property
    def circuit_state(self) -> CircuitState:
        return CircuitBreaker(self.state.primary).get_state(time.time())

    @property
    def waiting_cause(self) -> Cause | None:
        is_resting = self.circuit_state is CircuitState.OPEN and are_all_tripped(self.state)
        return Cause.RESTING if is_resting else self.state.cause

    def list_issue_lines(self) -> Iterator[str]:
        if self.issues:
            yield self.main_issue.reason
            yield f"Next step: {self.main_issue.next_step}"
        for issue in self.issues[1:]:
            yield f"Also: {issue.text}"

    def list_rows(self) -> Iterator[Row]:
        record_count = self.pending.record_count
        yield "Pending", f"{record_count} record(s) after cursor {self.cursor}"
        if self.state.has_backlog:
            reason = f", because {self.waiting_cause.text}" if self.waiting_cause else ""
            yield "Waiting", f"{record_count} record(s), since {self.pending.oldest_day}{reason}"
        yield from self._list_model_rows()
        if run := self.live_run:
            yield (
                "Running",
                f"{run.run}, attempt {run.attempt}: "
                f"{run.turns} turns, {run.tokens} tokens, {run.seconds} s",
            )
        budget = self.formatter.budget
        if token_limit := budget.settings.daily_tokens:
            yield "Budget", f"{budget.get_spent_tokens():,} of {token_limit:,} tokens in 24 hours"
        if cost_limit := budget.settings.daily_cost:
            spent = format_dollars(budget.get_spent_cost())
            yield "Budget", f"{spent} of {format_dollars(cost_limit)} in 24 hours"

    def _list_model_rows(self) -> Iterator[Row]:
        model = self.state.primary
        if model.name and self.formatter.shows_names:
            parts = [f"{model.name} at the last run"]
            if model.saved_at:
                parts.append(f"last saved on {self.formatter.format_time(model.saved_at)}")
            if self.circuit_state is CircuitState.OPEN:
                parts.append("resting")
            yield "Model", ", ".join(parts)
        for evaluation in self.trust.evaluations[-1:]:
            timestamp = self.formatter.format_time(evaluation.time.timestamp())
            cost = f", {evaluation.tokens:,} tokens" if evaluation.tokens else ""
            verdict = "trusted" if self.trust.is_trusted else "not trusted"
            yield "Evaluation", f"{evaluation.outcome} on {timestamp}{cost}; the model is {verdict}"


def build_health_report(
    store: StateStore, formatter: RemediationFormatter, known_issues: Iterable[HealthIssue]
) -> HealthReport:
    paths = store.paths
    state = read_effective_state(store, formatter.config)
    pending = summarize_pending(paths.workspace, (state or State()).is_excluded)
    if state and not pending.record_count:  # someone else may have moved the cursor
        state = replace(state, has_backlog=False)
    issues = [*known_issues, *find_issues(paths, state, formatter)]
    state = state or State()
    return HealthReport(
        issues=sorted(issues, key=lambda issue: list(HealthStatus).index(issue.status)),
        formatter=formatter,
        state=state,
        cursor=read_cursor(paths.workspace),
        pending=pending,
        trust=read_trust(paths, state.primary.name),
        live_run=find_live_run(paths),
        runs=list(
            islice(filter(_has_asked_model, read_events(paths.events, Finished)), _LISTED_RUN_COUNT)
        ),
    )


def find_live_run(paths: StatePaths) -> LiveRun | None:
    marker = paths.read_run_marker()
    if not marker or not paths.is_loaded_in(marker.pid):
        return None
    turns = list(parse_json_lines(read_or_none(paths.get_timeline(marker.run)) or b""))
    tokens_by_attempt = {turn["attempt"]: turn["tokens"] for turn in turns}
    return LiveRun(
        run=marker.run,
        attempt=max(tokens_by_attempt, default=1),
        turns=len(turns),
        tokens=sum(tokens_by_attempt.values()),
        seconds=round(time.time() - marker.started),
    )


def format_short_status(report: HealthReport, extra_rows: Sequence[Row]) -> str:
    last_run = [("Last run", _format_run(run)) for run in report.runs[:1]]
    rows = map(": ".join, [*report.list_rows(), *last_run, *extra_rows])
    return "\n".join(map(escape_text, [report.headline, *report.list_issue_lines(), *rows]))


def _has_asked_model(run: StoredEvent) -> bool:
    return run.get("attempts") != 0 or run.get("outcome") not in ("deferred", "waiting")


def _format_run(run: StoredEvent) -> str:
    if "turns" not in run:  # it crashed
        return f"{run.get('outcome')}, cost unknown"
    return f"{run['outcome']}, {run['turns']} turns, {run['tokens']} tokens, {run['seconds']} s"
