"""Classifies provider responses and errors, by status code where possible."""

import re
from typing import Any

from nanobot.providers.base import LLMProvider

from nanobot_dreamguard.causes import Cause, ProviderErrorKind, ProviderFailure
from nanobot_dreamguard.integration import dialect
from nanobot_dreamguard.integration.messages import get_text, join_request_text
from nanobot_dreamguard.tokens import TokenCounts, estimate_tokens

# nanobot passes any finish reason through, and calls the run completed whatever it is.
_FAILURE_FINISH_REASONS = frozendict(
    {
        "context|too.long": Cause.CONTEXT_OVERFLOW,
        "error|insufficient|overload|time.?out|unavailable|resource": Cause.PROVIDER_ERROR,
        "refus|filter|safety|sensitive|guardrail|block|recitation|prohibit": Cause.GAVE_UP,
        "max|limit|trunc|abort|cancel|incomplete|interrupt|pause|malformed|invalid|fail": (
            Cause.UNKNOWN_ENDING
        ),
    }
)
_ACCOUNT_STATUS_CODES = (401, 402, 409, 429)
# These errors are overflows. For other wordings, a small test request determines the cause.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|(prompt|input) is too long|input token count.{0,80}exceeds",
    re.I,
)
# These are provider errors even if a small request succeeds, as it may on a low balance.
_EMPTY_BALANCE = re.compile(
    r"(?<!load.)balance(?![a-z])|(insufficient|not enough|no|out of) (credit|fund)|arrear|overdue"
    r"|余额|欠费",
    re.I,
)
_BAD_KEY = re.compile(r"(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid)", re.I)


def classify_finish_reason(finish_reason: str) -> Cause | None:
    """Return None if the reply may be complete. The postconditions then decide."""
    word = finish_reason.lower()
    return next(
        (cause for pattern, cause in _FAILURE_FINISH_REASONS.items() if re.search(pattern, word)),
        None,
    )


def classify_error(response: Any) -> Cause:
    """REJECTED means that the request itself may be at fault."""
    status = response.error_status_code
    error_text = f"{response.error_kind} {response.error_code} {response.content}"[:4000]
    if status in _ACCOUNT_STATUS_CODES or LLMProvider.is_arrearage_response(response):
        return Cause.PROVIDER_ERROR
    if status == 413 or _TOO_LONG.search(error_text):
        return Cause.CONTEXT_OVERFLOW
    if _EMPTY_BALANCE.search(error_text) or _BAD_KEY.search(error_text):
        return Cause.PROVIDER_ERROR
    is_rejected = 400 <= status < 500 if status else not LLMProvider.is_transient_response(response)
    timed_out = response.error_kind == "timeout" or status in (504, 524)
    return Cause.REJECTED if is_rejected or timed_out else Cause.PROVIDER_ERROR


def count_tokens(request: dict[str, Any], response: Any) -> TokenCounts:
    """Return the reported usage, or else an estimate. `response` is None after a cancellation."""
    usage = response.usage if response else None
    if usage and usage.total_tokens:
        cache_read = usage.cache_read_tokens or 0
        cache_write = usage.cache_write_tokens or 0
        output = usage.total_tokens - usage.input_tokens
        return TokenCounts(usage.input_tokens, output, cache_read, cache_write)
    if response and response.finish_reason == "error":
        return TokenCounts()
    prompt = join_request_text(request["messages"], request.get("tools"))
    return TokenCounts(
        estimate_tokens(prompt), estimate_tokens(get_text(response and response.content))
    )


def classify_stop_reason(stop_reason: str | None, response: Any) -> Cause | None:
    """Return what nanobot's `stop_reason` and the last `response` mean for a Dream attempt."""
    if response is None:
        return Cause.INTERNAL_ERROR  # it ran without our hook, so there is no evidence
    if response.finish_reason == "error":
        return classify_error(response)
    if stop_reason == dialect.CAPPED:
        return Cause.ITERATION_CAP
    cause = classify_finish_reason(response.finish_reason)
    if stop_reason == dialect.EMPTY_REPLY:
        return cause or (Cause.CUT_OFF if response.finish_reason == "length" else Cause.GAVE_UP)
    return cause if stop_reason == dialect.COMPLETED else Cause.PROVIDER_ERROR


def describe_failure(response: Any) -> ProviderFailure | None:
    """Return None unless `response` is an error."""
    if response is None or response.finish_reason != "error":
        return None
    status_code = response.error_status_code
    text = f"{response.error_code} {response.content}"[:4000]
    if (
        status_code == 402
        or LLMProvider.is_arrearage_response(response)
        or _EMPTY_BALANCE.search(text)
    ):
        kind = ProviderErrorKind.EMPTY_BALANCE
    elif status_code in (401, 403) or _BAD_KEY.search(text):
        kind = ProviderErrorKind.BAD_KEY
    elif status_code == 429:
        kind = ProviderErrorKind.RATE_LIMIT
    elif status_code is None or status_code >= 500:
        kind = ProviderErrorKind.OUTAGE
    else:
        kind = ProviderErrorKind.OTHER
    return ProviderFailure(kind, status_code)
