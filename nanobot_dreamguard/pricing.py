"""Prices requests from the list that comes with genai-prices."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

lazy from genai_prices import Usage as PricedUsage
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ModelInfo, ModelPrice

from nanobot_dreamguard.tokens import TokenCounts

RATE_INTERVAL_SECONDS = 15 * 60  # neither a rate nor the date changes within an interval
#: nanobot's name for a provider, and genai-prices'. Local servers and subscriptions are not here.
_VENDORS = frozendict(
    {name: name for name in ("anthropic", "openai", "openrouter", "deepseek", "groq", "mistral")},
    azure_openai="azure",
    bedrock="aws",
    gemini="google",
    minimax="minimax",
    minimax_anthropic="minimax",
    moonshot="moonshotai",
    novita="novita",
    zhipu="zhipuai",
)
#: A `custom` endpoint may be a local server, so only models that nobody can run locally count.
_CLOSED_MODEL_VENDORS = frozendict(
    {"claude": "anthropic", "gemini": "google", "grok": "x-ai", "gpt-": "openai"}
)
#: Provider, model, start in milliseconds, and `TOKEN_COUNTS`. Input includes the cache.
type Request = tuple[str, str, int, int, int, int, int]


@dataclass(frozen=True)
class Spend:
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # US dollars, for the requests that have a price
    unpriced: int = 0  # tokens

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Spend) -> Spend:
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Spend(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            round(sum(costs), 9) if costs else None,
            self.unpriced + other.unpriced,
        )

    def format_totals(self) -> str:
        text = f"{self.requests:,} requests, {self.tokens:,} tokens"
        if self.cost is None:
            return f"{text}, no known price" if self.tokens else text
        rest = f"; {self.unpriced:,} tokens have no known price" if self.unpriced else ""
        return f"{text}, {format_dollars(self.cost)} (an estimate{rest})"


def format_dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}"


class RequestGroup(NamedTuple):
    """The sums of some requests of a similar time and size."""

    provider: str
    model: str
    started_at_ms: int
    requests: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


def price_requests(requests: Iterable[Request]) -> Spend:
    return price_groups(RequestGroup(*request[:3], 1, *request[3:]) for request in requests)


def price_groups(groups: Iterable[RequestGroup]) -> Spend:
    """One price calculation is slow, so all groups with the same rates and tier share one."""
    merged: defaultdict[tuple[int, int], list[Sequence[int]]] = defaultdict(list)
    rates_by_id = {}
    for group in groups:
        interval = group.started_at_ms // (1000 * RATE_INTERVAL_SECONDS)
        rates = _get_rates(group.provider, group.model, interval)
        rates_by_id[id(rates)] = rates
        tier = bisect_left(
            list_tier_starts(group.provider, group.model), group.input_tokens / group.requests
        )
        merged[id(rates), tier].append(group[3:])
    totals = (
        (rates_by_id[key], map(sum, zip(*rows, strict=True))) for (key, _), rows in merged.items()
    )
    return sum((_calculate_spend(rates, *counts) for rates, counts in totals), Spend())


@cache
def list_tier_starts(provider: str, model: str) -> list[int]:
    """Return the prompt sizes above which any rate of this model rises."""
    info = _find_model(provider, model)
    if info is None:
        return []
    prices = (
        [item.prices for item in info.prices] if isinstance(info.prices, list) else [info.prices]
    )
    rates = (rate for price in prices for rate in vars(price).values())
    return sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})


def _calculate_spend(rates: ModelPrice | None, requests: int, *counts: int) -> Spend:
    tokens = TokenCounts(*counts)
    if rates is None:
        return Spend(requests, tokens.input, tokens.output, None, tokens.total)
    mean_usage = PricedUsage(
        input_tokens=max(tokens.input, tokens.cache_read + tokens.cache_write + 1e-6) / requests,
        output_tokens=tokens.output / requests,
        cache_read_tokens=tokens.cache_read / requests,
        cache_write_tokens=tokens.cache_write / requests,
    )
    cost = float(rates.calc_price(mean_usage)["total_price"]) * requests
    return Spend(requests, tokens.input, tokens.output, cost)


@cache
def _get_rates(provider: str, model: str, interval: int) -> ModelPrice | None:
    info = _find_model(provider, model)
    timestamp = datetime.fromtimestamp(interval * RATE_INTERVAL_SECONDS, UTC)
    return info.get_prices(timestamp) if info else None


@cache
def _find_model(provider: str, model: str) -> ModelInfo | None:
    vendor = _VENDORS.get(provider)
    name = model.lower().rpartition("/")[2]
    if provider == "custom" and ":" not in name and "oss" not in name:
        vendors = (
            vendor for prefix, vendor in _CLOSED_MODEL_VENDORS.items() if name.startswith(prefix)
        )
        vendor = next(vendors, None)
    for reference in (model, model.split("/", 1)[-1], name) if vendor else ():
        with suppress(LookupError):  # nanobot may put a prefix before the name
            return get_snapshot().find_provider_model(reference, None, vendor, None)[1]
    return None
