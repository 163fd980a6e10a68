"""Queries of nanobot's own usage database."""

from pathlib import Path

from nanobot_dreamguard.integration.dialect import TOKEN_COUNTS
from nanobot_dreamguard.integration.sessions import query_database
from nanobot_dreamguard.pricing import (
    RATE_INTERVAL_SECONDS,
    Request,
    RequestGroup,
    list_tier_starts,
)

_FILE_NAME = "llm_usage.sqlite3"
_BURST_REQUESTS = 60  # in half an hour


def read_request_groups(data_directory: Path, since: float) -> list[tuple[str, RequestGroup]]:
    """Return each source's requests, summed by model, quarter of an hour and price tier."""
    path = data_directory / _FILE_NAME
    models = query_database(path, "SELECT DISTINCT provider, model FROM llm_calls")
    tier_starts = {start for model in models for start in list_tier_starts(*model)}
    tier = " + ".join(
        ["(input_tokens > 0)", *(f"(input_tokens > {start})" for start in tier_starts)]
    )
    sums = ", ".join(f"ifnull(sum({name}), 0)" for name in TOKEN_COUNTS)
    sql = (
        f"SELECT source, provider, model, CAST(min(started_at_ms) AS INT), count(*), {sums} "
        "FROM llm_calls WHERE started_at_ms >= ? "
        f"GROUP BY CAST(started_at_ms AS INT) / {1000 * RATE_INTERVAL_SECONDS}, "
        f"{tier}, source, model, provider"
    )
    return [(row[0], RequestGroup(*row[1:])) for row in query_database(path, sql, since * 1000)]


def read_dream_requests(data_directory: Path, start: float, end: float) -> list[Request]:
    counts = ", ".join(f"ifnull({name}, 0)" for name in TOKEN_COUNTS)
    sql = (
        f"SELECT provider, model, started_at_ms, {counts} FROM llm_calls "
        "WHERE source = 'dream' AND started_at_ms BETWEEN ? AND ? ORDER BY started_at_ms"
    )
    return query_database(data_directory / _FILE_NAME, sql, start * 1000, end * 1000)


def count_chat_requests(data_directory: Path, since: float) -> tuple[int, float]:
    """Return the number of chat requests after `since`, and the time of the first."""
    sql = (
        "SELECT count(*), ifnull(min(started_at_ms), 0) / 1000 FROM llm_calls "
        "WHERE source = 'user' AND started_at_ms > ?"
    )
    return next(iter(query_database(data_directory / _FILE_NAME, sql, since * 1000)), (0, 0))


def find_bursts(data_directory: Path, since: float) -> dict[str, int]:
    """Return the most requests in any half hour, for each source that had a burst."""
    sql = (
        "SELECT source, count(*) FROM llm_calls WHERE started_at_ms >= ? "
        "GROUP BY started_at_ms / 1800000, source HAVING count(*) >= ? ORDER BY 2"
    )
    return dict(query_database(data_directory / _FILE_NAME, sql, since * 1000, _BURST_REQUESTS))
