"""Times as the guard stores them, and as people read them."""

from datetime import UTC, datetime, tzinfo

DAY_SECONDS = 24 * 3600
#: Always the same width, so that timestamps sort as text.
TIMESTAMP_FORMAT = "%Y-%m-%dT%H:%M:%S.%fZ"


def format_timestamp(seconds: float | None = None) -> str:
    """Return a UTC timestamp, by default of now."""
    timestamp = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return timestamp.strftime(TIMESTAMP_FORMAT)


def format_local_time(seconds: float, time_zone: tzinfo) -> str:
    return f"{datetime.fromtimestamp(seconds, time_zone):%Y-%m-%d %H:%M %Z}"
