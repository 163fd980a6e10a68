"""The bill: nanobot's own totals, split by job with the guard's ledger."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import tzinfo
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

from nanobot_dreamguard.detection.tool_calls import CallClass
from nanobot_dreamguard.diagnostics.usage_database import read_request_groups
from nanobot_dreamguard.event_log import read_events
from nanobot_dreamguard.events import Aborted, CursorHeld, Event, StoredEvent
from nanobot_dreamguard.pricing import RATE_INTERVAL_SECONDS, RequestGroup, Spend, price_groups
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.usage_ledger import Account, UsageLedger
from nanobot_dreamguard.times import DAY_SECONDS, format_local_time, format_timestamp

_JOB_TITLES = frozendict(dream="Dream", heartbeat="the heartbeat", cron="a cron job")
_SAVING_ADVICE = frozendict(
    dream="raise agents.defaults.dream.intervalH, or name a cheaper preset in its modelOverride",
    heartbeat="raise gateway.heartbeat.intervalS",
    cron="give it a longer schedule",
)
#: Runs that stock nanobot would have continued to `maxToolIterations`.
_LOOP_CAUSES = {call_class.cause for call_class in CallClass if call_class.cause}


class UsageKey(NamedTuple):
    day: str  # in nanobot's time zone
    source: str
    model: str
    account: Account | None = None  # None for chat, and for all that the guard did not count


@dataclass(frozen=True)
class Bill:
    rows: Mapping[UsageKey, Spend]
    first_request_at: float

    @property
    def total(self) -> Spend:
        return sum(self.rows.values(), Spend())

    def group_by[T](self, get_key: Callable[[UsageKey], T]) -> dict[T, Spend]:
        totals: defaultdict[T, Spend] = defaultdict(Spend)
        for key, spend in self.rows.items():
            totals[get_key(key)] += spend
        return dict(totals)

    def get_weight(self, spend: Spend) -> float:
        """Return what `spend` adds to the bill: money if any is known, and otherwise tokens."""
        return (spend.cost or 0) if self._has_cost else spend.tokens

    def find_dominant_job(self) -> tuple[Account, float] | None:
        """If unattended work is most of the bill, return its largest job and that job's share."""
        jobs = self.group_by(lambda key: key.account and key.account._replace(part="run"))
        weights = {account: self.get_weight(spend) for account, spend in jobs.items() if account}
        total_weight = self.get_weight(self.total)
        if 2 * sum(weights.values()) <= total_weight:
            return None
        account = max(weights, key=weights.__getitem__)
        return account, weights[account] / total_weight

    def project_month(self) -> Spend:
        """Scale the total to 30 days. Less than a day of requests counts as a whole day."""
        return scale_spend(
            self.total, 30 * DAY_SECONDS / max(time.time() - self.first_request_at, DAY_SECONDS)
        )

    def estimate_cost(self, model: str, tokens: int) -> Spend:
        """Price `tokens` at the mean rate of `model` in this bill."""
        spend = self._by_model.get(model, Spend())
        return scale_spend(spend, tokens / spend.tokens) if spend.tokens else Spend(0, tokens)

    @cached_property
    def _by_model(self) -> dict[str, Spend]:
        return self.group_by(attrgetter("model"))

    @cached_property
    def _has_cost(self) -> bool:
        return bool(self.total.cost)


def read_bill(paths: StatePaths, since: float, time_zone: tzinfo) -> Bill:
    @cache
    def get_day(interval: int) -> str:
        return format_local_time(interval * RATE_INTERVAL_SECONDS, time_zone)[:10]

    groups: defaultdict[UsageKey, list[RequestGroup]] = defaultdict(list)

    def add_group(source: str, group: RequestGroup, account: Account | None) -> None:
        day = get_day(group.started_at_ms // (1000 * RATE_INTERVAL_SECONDS))
        groups[UsageKey(day, source, group.model, account)].append(group)

    for source, group in read_request_groups(paths.data_dir, since):
        add_group(source, group, None)
    for entry in UsageLedger(paths.spend).read_entries(since):
        if entry.job and entry.requests:
            add_group(entry.source, entry.request_group, Account(entry.job, entry.name, entry.part))
    rows = {key: price_groups(groups[key]) for key in sorted(groups, key=lambda key: key[:3])}
    for key, spend in list(rows.items()):  # nanobot's totals include the ledger's requests
        if key.account and (total_key := key._replace(account=None)) in rows:
            rows[total_key] = _subtract_spend(rows[total_key], spend)
    start_times = (group.started_at_ms / 1000 for items in groups.values() for group in items)
    return Bill(
        {key: spend for key, spend in rows.items() if spend.requests},
        min(start_times, default=since),
    )


def read_week(paths: StatePaths, time_zone: tzinfo) -> Bill:
    return read_bill(paths, time.time() - 7 * DAY_SECONDS, time_zone)


def format_job_title(account: Account, *, shows_names: bool = True) -> str:
    return (
        f'the cron job "{account.name}"'
        if account.name and shows_names
        else _JOB_TITLES[account.job]
    )


def list_week_rows(bill: Bill, *, shows_names: bool = True) -> Iterator[tuple[str, str]]:
    yield "Last 7 days", bill.total.format_totals()
    for source, spend in sorted(bill.group_by(attrgetter("source")).items()):
        yield "  cron and heartbeat" if source == "cron" else f"  {source}", spend.format_totals()
    if advice := format_saving_advice(bill, shows_names=shows_names):
        yield "Largest cost", advice


def format_saving_advice(bill: Bill, *, shows_names: bool = True) -> str | None:
    dominant = bill.find_dominant_job()
    if dominant is None:
        return None
    account, share = dominant
    title = format_job_title(account, shows_names=shows_names)
    return f"{title} is {share:.0%} of the bill; to cut it, {_SAVING_ADVICE[account.job]}"


def estimate_stopped_runs(
    paths: StatePaths, bill: Bill, since: float, max_turns: int
) -> tuple[int, Spend]:
    """Return the number of stopped loops, and what their turns up to `max_turns` would have cost.

    Each further turn is taken to cost the mean of the earlier ones, which is a lower bound.
    """
    events = {
        event.get("run"): event
        for event in _read_since(paths, since, Aborted)
        if event.get("cause") in _LOOP_CAUSES
    }
    total = Spend()
    for event in events.values():
        turns = event.get("turn") or 1
        tokens = event.get("tokens", 0) * max(max_turns - turns, 0) // turns
        total += bill.estimate_cost(str(event.get("model")), tokens)
    return len(events), total


def estimate_failed_attempts(paths: StatePaths, bill: Bill, since: float) -> tuple[int, Spend]:
    """Return the number of Dream attempts that were rolled back, and what they cost."""
    events = [
        event for event in _read_since(paths, since, Aborted, CursorHeld) if "kind" not in event
    ]
    costs = (
        bill.estimate_cost(str(event.get("model")), event.get("tokens", 0)) for event in events
    )
    return len(events), sum(costs, Spend())


def scale_spend(spend: Spend, factor: float) -> Spend:
    input_tokens = round(spend.tokens * factor) - round(spend.output_tokens * factor)
    cost = None if spend.cost is None else spend.cost * factor
    return Spend(
        round(spend.requests * factor),
        input_tokens,
        round(spend.output_tokens * factor),
        cost,
        round(spend.unpriced * factor),
    )


def _subtract_spend(total: Spend, part: Spend) -> Spend:
    """The ledger estimates a cancelled request, for which nanobot records no tokens."""
    cost = None if total.cost is None else max(total.cost - (part.cost or 0), 0)
    return Spend(
        max(total.requests - part.requests, 0),
        max(total.input_tokens - part.input_tokens, 0),
        max(total.output_tokens - part.output_tokens, 0),
        cost,
        max(total.unpriced - part.unpriced, 0),
    )


def _read_since(
    paths: StatePaths, since: float, *event_classes: type[Event]
) -> Iterator[StoredEvent]:
    start = format_timestamp(since)
    return (
        event
        for event in read_events(paths.events, *event_classes)
        if str(event.get("time")) >= start
    )
