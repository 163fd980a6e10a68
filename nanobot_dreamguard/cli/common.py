"""The options, output and errors that every command shares."""

import json
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
lazy from filelock import Timeout
lazy from rich.table import Table
lazy from rich.text import Text

from nanobot_dreamguard.event_log import escape_text
from nanobot_dreamguard.size_limits import SizeLimitError

# nanobot is slow to import, and --help needs none of it.
lazy from nanobot_dreamguard.integration.instance import Instance, InstanceError, locate_instance
lazy from nanobot_dreamguard.storage.state_store import StateStore

#: The --config, --workspace and --home that were given, before or after the command's name.
INSTANCE_OPTIONS: dict[str, Path] = {}

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]

_SECONDS_BY_UNIT = frozendict(
    {
        **dict.fromkeys(("ms", "msec", "millisecond"), 0.001),
        **dict.fromkeys(("s", "sec", "second"), 1),
        **dict.fromkeys(("m", "min", "minute"), 60),
        **dict.fromkeys(("h", "hr", "hour"), 3600),
        **dict.fromkeys(("d", "day"), 86400),
        **dict.fromkeys(("w", "wk", "week"), 604800),
    }
)

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_line(text: object, style: str | None = None) -> None:
    console.print(escape_text(text), style=style)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_result(as_json: bool, value: object, *lines: str) -> None:
    if as_json:
        print_json(value)
    else:
        for line in lines:
            print_line(line)


def print_table(headers: list[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=any(headers))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(escape_text("-" if cell is None else cell)) for cell in row))
    Console(width=None if console.is_terminal else 400).print(table)  # a pipe gets whole rows


def print_warning(message: str) -> None:
    typer.echo("\n".join(map(escape_text, message.splitlines())), err=True)


def exit_with_error(message: str, code: int = 2) -> NoReturn:
    print_warning(message)
    raise typer.Exit(code)


def parse_since(since: str, time_zone: tzinfo) -> float:
    """Return the POSIX time for `since`, which is an age or an ISO time."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", since.strip().lower()):
            unit = _SECONDS_BY_UNIT.get(age[2]) or _SECONDS_BY_UNIT[age[2].removesuffix("s")]
            return max(time.time() - float(age[1]) * unit, 0)
        timestamp = datetime.fromisoformat(since.strip())
        return timestamp.replace(tzinfo=timestamp.tzinfo or time_zone).timestamp()
    except KeyError, ValueError, OverflowError:
        exit_with_error(
            f"--since {since} is neither an age (30m, 2h, 7d) nor an ISO time (2027-01-02T14:00)."
        )


def match_run_id(runs: Iterable[str], query: str) -> str:
    """Return the one run id that starts or ends with `query`, or exit with an error."""
    matches = [run for run in runs if run.startswith(query) or run.endswith(query)]
    if len(matches) != 1:
        exit_with_error(
            f"{len(matches) or 'No'} runs match {query}. The `status` command lists the last."
        )
    return matches[0]


@contextmanager
def open_instance() -> Iterator[Instance]:
    """Yield the selected instance, and turn errors from its files into messages."""
    try:
        yield locate_instance(**INSTANCE_OPTIONS)
    except InstanceError as error:
        exit_with_error(str(error))
    except Timeout:
        exit_with_error(
            "A Dream is running now. Try again when it ends, or send /dream guard stop.", 1
        )
    except BrokenPipeError:
        raise  # `| head`; typer ends quietly
    except SizeLimitError as error:
        exit_with_error(f"{error.strerror}. Dream is held until it is shorter.")
    except (OSError, sqlite3.Error, ValueError) as error:
        exit_with_error(f"Cannot use this instance's files: {error}")


def open_store(instance: Instance) -> StateStore:
    return StateStore(
        instance.paths, lambda level, line: print_warning(line) if level == "error" else None
    )
