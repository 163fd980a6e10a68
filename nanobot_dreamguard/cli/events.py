"""`dreamguard events`: the list, and one run's timeline."""

import time
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    match_run_id,
    open_instance,
    parse_since,
    print_json,
    print_line,
    print_warning,
)
from nanobot_dreamguard.detection.tool_calls import CallClass
from nanobot_dreamguard.event_log import escape_text, format_event, get_rotated_path
from nanobot_dreamguard.events import StoredEvent
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.json_lines import FileTailer, parse_json_lines
from nanobot_dreamguard.times import format_timestamp
lazy from nanobot_dreamguard.storage.formats import find_newer_files
lazy from nanobot_dreamguard.storage.paths import StatePaths

_PROGRESS_LABELS = {call_class.label for call_class in CallClass if not call_class.weight}


def list_events(
    since: Annotated[str | None, typer.Option(help="An age (30m, 2h, 7d) or ISO time.")] = None,
    run: Annotated[str | None, typer.Option(help="A run id, its start or end, or `last`.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List guard events or, with --run, show that run turn by turn."""
    tailer = FileTailer()
    with open_instance() as instance:
        start = format_timestamp(parse_since(since, instance.time_zone)) if since else ""
        events = _read_new_events(tailer, instance.paths)
        run_id = _find_run(instance.paths, events, run) if run else None

        def is_selected(event: StoredEvent) -> bool:
            return str(event.get("time")) >= start and run_id in (None, event.get("run"))

        events = list(filter(is_selected, events))
        if run_id:
            events = _merge_turns(instance.paths, run_id, events)
        for path in find_newer_files(instance.paths):
            print_warning(f"{path} has data of a newer version, which this one ignores.")
        if not events and not follow:
            print_warning(
                f"No events{' in that time' if since else ' yet'} in {instance.paths.events}."
            )
        for event in events:
            _print_event(event, as_json, instance.time_zone)
        if run_id and not as_json:
            for directory in instance.paths.list_discarded_directories(run_id):
                print_line(f"Discarded edits: {directory}")
    with suppress(KeyboardInterrupt):
        while follow:
            time.sleep(0.2)
            if not instance.paths.events.exists():  # nanobot names a workspace when it first starts
                with open_instance() as instance:
                    pass
            for event in filter(is_selected, _read_new_events(tailer, instance.paths)):
                _print_event(event, as_json, instance.time_zone)


def _read_new_events(tailer: FileTailer, paths: StatePaths) -> list[StoredEvent]:
    is_first = not tailer.offsets
    damaged: list[bytes] = []
    events = tailer.read([get_rotated_path(paths.events), paths.events], damaged.append)
    count = len(damaged) + (tailer.incomplete_line_count if is_first else 0)
    if count:
        print_warning(f"Skipped {count} torn or damaged line(s) in {paths.events}.")
    return events


def _find_run(paths: StatePaths, events: list[StoredEvent], query: str) -> str:
    runs = {str(event["run"]): event.get("attempts") for event in events if "run" in event}
    if running := paths.read_run_marker():
        runs.setdefault(running.run)
    attempted_runs = [run for run, attempts in runs.items() if attempts != 0]
    return attempted_runs[-1] if query == "last" and attempted_runs else match_run_id(runs, query)


def _merge_turns(paths: StatePaths, run: str, events: list[StoredEvent]) -> list[StoredEvent]:
    turns = parse_json_lines(read_or_none(paths.get_timeline(run)) or b"")
    turn_events = (StoredEvent(event="dreamguard.turn", run=run) | turn for turn in turns)
    return sorted([*turn_events, *events], key=lambda event: str(event.get("time")))


def _print_event(event: StoredEvent, as_json: bool, time_zone: tzinfo) -> None:
    if as_json:
        print_json(event)
        return
    if event.get("event") == "dreamguard.turn":
        calls = event["calls"]
        summary = "; ".join(f"{c['tool']} {c['path'] or '(no file)'}: {c['mark']}" for c in calls)
        sign = (
            "+"
            if any(call["mark"] in _PROGRESS_LABELS for call in calls)
            else "="
            if calls
            else " "
        )
        line = f"  attempt {event['attempt']} turn {event['turn']:>3} {sign} {summary or 'no call'}"
        line += f" ({event['model']})" if event["turn"] == 1 and event.get("model") else ""
    else:
        line = format_event(event)
    timestamp = str(event.get("time"))
    with suppress(ValueError):
        timestamp = (
            f"{datetime.fromisoformat(timestamp).astimezone(time_zone):%Y-%m-%d %H:%M:%S %Z}"
        )
    print(escape_text(f"{timestamp} {line}"), flush=True)
