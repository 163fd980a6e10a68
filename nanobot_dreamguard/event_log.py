"""Writes each event to nanobot's log, the event file, the run's span and structlog."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

lazy import structlog

from nanobot_dreamguard.events import FORMAT_VERSION, Event, StoredEvent
from nanobot_dreamguard.files import append_line, read_or_none
from nanobot_dreamguard.json_lines import parse_json_lines
from nanobot_dreamguard.telemetry import add_span_event
from nanobot_dreamguard.times import TIMESTAMP_FORMAT

MAX_FILE_BYTES = 1_000_000  # then the file becomes `<name>.1`, replacing the older one

type LineWriter = Callable[[str, str], None]  # takes a level and a line

_ENVELOPE = ("v", "time", "level", "event", "message")


@dataclass(frozen=True)
class EventLog:
    """Call it with an event. Fields that several events share, such as `run`, are bound to it."""

    file: _EventFile
    context: Mapping[str, object]

    def bind(self, **context: object) -> EventLog:
        return EventLog(self.file, {**self.context, **context})

    def __call__(self, event: Event, level: str | None = None) -> None:
        logger = self.file.logger.bind(**self.context)
        getattr(logger, level or event.level)(event.name, v=FORMAT_VERSION, **vars(event))


def open_event_log(path: Path, write_line: LineWriter) -> EventLog:
    return EventLog(_EventFile(path, write_line), {})


class _EventFile:
    """The logger that structlog wraps. It appends each rendered event to the file."""

    def __init__(self, path: Path, write_line: LineWriter) -> None:
        self._path = path
        self._write_line = write_line
        self._has_failed = False

    @cached_property
    def logger(self) -> Any:
        """Built on first use, since most commands log nothing and structlog is slow to import."""
        processors: list[Any] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(TIMESTAMP_FORMAT, utc=True, key="time"),
            _order_fields,
            self._forward_event,
            structlog.processors.JSONRenderer(),
        ]
        return structlog.wrap_logger(
            self, processors, wrapper_class=structlog.BoundLogger, context_class=dict
        )

    def info(self, line: str) -> None:
        try:
            if append_line(self._path, line) > MAX_FILE_BYTES:
                self._path.replace(get_rotated_path(self._path))
        except OSError as error:
            if not self._has_failed:
                problem = (
                    f"cannot write the event file ({format_exception(error)}); guarding goes on"
                )
                self._write_line("error", f"dreamguard.error: {problem}")
            self._has_failed = True
        else:
            self._has_failed = False

    warning = error = info

    def _forward_event(self, _logger: object, level: str, event: Any) -> Any:
        self._write_line(level, format_event(event))
        with suppress(Exception):  # the application's processors and exporters are not ours
            add_span_event(event)
            if structlog.is_configured():
                fields = {key: event[key] for key in event.keys() - {"event", "level", "time"}}
                getattr(structlog.get_logger(__package__), level)(event["event"], **fields)
        return event


def _order_fields(_logger: object, _level: str, event: Any) -> Any:
    """Put the envelope first, and drop the fields that are None."""
    return {key: event[key] for key in (*_ENVELOPE, *event) if event.get(key) is not None}


def get_rotated_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def read_events(path: Path, *kinds: type[Event]) -> Iterator[StoredEvent]:
    """Yield the events of both files, newest first. With `kinds`, yield only those."""
    names = [f'"{kind.name}"'.encode() for kind in kinds] or [b""]
    for part in (path, get_rotated_path(path)):
        for line in reversed((read_or_none(part) or b"").splitlines()):
            if any(name in line for name in names):
                yield from parse_json_lines(line)


def escape_text(text: object) -> str:
    """Escape line breaks and terminal control characters in `text`."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_event(event: StoredEvent) -> str:
    fields = " ".join(
        f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in _ENVELOPE
    )
    return escape_text(
        f"{event.get('event')}: {event.get('message')} | {fields}".removesuffix(" | ")
    )


def format_exception(error: BaseException) -> str:
    """Return the type and frames of `error`. Its message is omitted, as it could quote memory."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if name := getattr(error, "sqlite_errorname", None):
        return str(name)
    frames = traceback.extract_tb(error.__traceback__)
    places = (f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames)
    return f"{type(error).__name__} at {' > '.join(places)}"
