"""`dailyTokens` and `dailyCost`: how much of them the last 24 hours have used."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

from nanobot_dreamguard.pricing import RequestGroup, price_groups
from nanobot_dreamguard.settings import Settings
from nanobot_dreamguard.storage.usage_ledger import LedgerEntry, UsageLedger
from nanobot_dreamguard.times import DAY_SECONDS

WARNING_SHARE = 0.8
_SLOW_HEARTBEAT_SECONDS = 3 * 3600


class DailyBudget:
    def __init__(self, ledger: UsageLedger, settings: Settings) -> None:
        self.ledger = ledger
        self.settings = settings

    @property
    def has_limit(self) -> bool:
        return bool(self.settings.daily_tokens or self.settings.daily_cost)

    def get_spent_tokens(self) -> int:
        return sum(entry.tokens for entry in self.ledger.list_recent_entries())

    def get_spent_cost(self) -> float:
        return sum(map(_get_cost, self.ledger.list_recent_entries()))

    def get_spent_share(self) -> float:
        """Return the larger share of the two limits, or 0 if neither is set."""
        return (
            max(self._get_shares(self.ledger.list_recent_entries()).values())
            if self.has_limit
            else 0
        )

    def is_spent(self) -> bool:
        return self.get_spent_share() >= 1

    def get_binding_setting(self) -> str:
        shares = self._get_shares(self.ledger.list_recent_entries())
        return max(shares, key=shares.__getitem__)

    def get_reset_time(self) -> float:
        """Return when enough of the spending will be over a day old."""
        entries = sorted(self.ledger.list_recent_entries(), key=attrgetter("time"))

        def is_under_limit(start: int) -> bool:
            return max(self._get_shares(entries[start:]).values(), default=0) < 1

        expired_count = bisect_left(range(len(entries)), True, key=is_under_limit)
        return (
            entries[expired_count - 1].time + DAY_SECONDS if expired_count else self.ledger.clock()
        )

    def list_unpriced_models(self) -> list[str]:
        """Return the models whose recent requests `dailyCost` cannot count."""
        entries = self.ledger.list_recent_entries() if self.settings.daily_cost else ()
        groups = (entry.request_group for entry in entries if entry.requests)
        return sorted({group.model for group in groups if _price_group(group) is None})

    def find_next_heartbeat_time(self) -> float | None:
        """Return the time until which the heartbeat is deferred, or None if it may run now."""
        share = self.get_spent_share()
        if share < WARNING_SHARE:
            return None
        if share >= 1 and "heartbeat" in self.settings.watch:
            return self.get_reset_time()
        entries = self.ledger.list_recent_entries()
        times = (entry.time for entry in entries if (entry.job, entry.part) == ("heartbeat", "run"))
        next_time = max(times, default=0) + _SLOW_HEARTBEAT_SECONDS
        return next_time if next_time > self.ledger.clock() else None

    def _get_shares(self, entries: Sequence[LedgerEntry]) -> dict[str, float]:
        shares = {}
        if limit := self.settings.daily_tokens:
            shares["dailyTokens"] = sum(entry.tokens for entry in entries) / limit
        if cost_limit := self.settings.daily_cost:
            shares["dailyCost"] = sum(map(_get_cost, entries)) / cost_limit
        return shares


def _get_cost(entry: LedgerEntry) -> float:
    return (_price_group(entry.request_group) or 0) if entry.requests else 0


@lru_cache(maxsize=20_000)
def _price_group(group: RequestGroup) -> float | None:
    return price_groups([group]).cost
