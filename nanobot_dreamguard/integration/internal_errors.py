"""Keeps a fault of ours from reaching nanobot, and writes our lines to nanobot's log."""

from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from nanobot_dreamguard.event_log import EventLog, format_exception
from nanobot_dreamguard.events import Error

_LOGGED_MESSAGES: set[str] = set()


def write_log_line(level: str, line: str) -> None:
    """Write nothing after `logger.disable("nanobot")`, which `nanobot agent` calls."""
    # loguru applies that call to modules under `nanobot.` only, and has no public query for it.
    activations = getattr(vars(logger).get("_core"), "activation_list", ())
    if ("nanobot.", False) not in activations:
        logger.log(level.upper(), "{}", line)


def log_internal_error(location: str, error: Exception, log: EventLog | None = None) -> None:
    """Log each distinct error once for each process."""
    message = f"a fault of the guard in {location}: {format_exception(error)}"
    if message in _LOGGED_MESSAGES:
        return
    _LOGGED_MESSAGES.add(message)
    if log:
        log(Error(message=message))
    else:
        write_log_line("error", f"{Error.name}: {message}")


@contextmanager
def capture_internal_errors(location: str, log: EventLog | None = None) -> Iterator[None]:
    """An exception ends the block and is logged, but does not propagate."""
    try:
        yield
    except Exception as error:
        log_internal_error(location, error, log)
