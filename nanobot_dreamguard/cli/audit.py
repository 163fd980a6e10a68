"""`dreamguard audit`: where the guard would have stopped past runs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    exit_with_error,
    open_instance,
    print_json,
    print_line,
    print_table,
    print_warning,
)
from nanobot_dreamguard.detection.tool_calls import ToolCall
from nanobot_dreamguard.pricing import format_dollars, price_requests
lazy from nanobot_dreamguard.cli.traces import TraceError, read_traces
lazy from nanobot_dreamguard.diagnostics.replay import RunTooLargeError, StopPoint, replay_turns
lazy from nanobot_dreamguard.diagnostics.transcripts import read_transcripts
lazy from nanobot_dreamguard.integration.dialect import WRITE_TOOLS
lazy from nanobot_dreamguard.integration.instance import Instance

_REPLAY_CAVEAT = (
    "A replay cannot know whether the model would have heeded the hint, how long replies took, "
    "or when the context was compacted (rereads after that count as repeats here). It pieces "
    "files together from the calls. So calls and tokens after a stop only estimate the saving."
)
_STORED_RUNS_CAVEAT = "Money is an estimate too. nanobot keeps its last ten transcripts."


@dataclass
class _AuditRow:
    name: str
    cause: str | None
    stop_call: int | None
    stop_turn: int | None
    turns: int
    calls: int
    calls_after: int
    writes_after: int
    # Only nanobot's own runs have these.
    tokens: int | None = None
    cost: float | None = None
    tokens_after: int | None = None
    cost_after: float | None = None
    unread_lines: int | None = None
    guarded: bool = False


def audit_runs(
    file: Annotated[Path | None, typer.Argument(help="A trace file, plain or gzip.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay nanobot's stored Dream runs, or a trace file, through the detector."""
    if file:
        try:
            rows = [
                _build_row(name, turns, replay_turns(turns)) for name, turns in read_traces(file)
            ]
        except TraceError as error:
            exit_with_error(str(error))
        except (RunTooLargeError, MemoryError, RecursionError) as error:
            exit_with_error(
                f"{file} has a run that is too large to replay ({str(error) or 'out of memory'})."
            )
    else:
        with open_instance() as instance:
            rows = _audit_stored_runs(instance)
    if not rows:
        print_warning(
            f"{file} holds no runs." if file else "nanobot has no stored Dream runs here yet."
        )
    elif as_json:
        for row in rows:
            print_json(asdict(row))
    else:
        _print_rows(rows)
        _print_summary(rows)
        print_line(_REPLAY_CAVEAT if file else f"{_REPLAY_CAVEAT} {_STORED_RUNS_CAVEAT}", "dim")


def _build_row(name: str, turns: Sequence[Sequence[ToolCall]], stop: StopPoint | None) -> _AuditRow:
    calls = [call for turn in turns for call in turn]
    after = calls[stop.call :] if stop else []
    return _AuditRow(
        name=name,
        cause=stop.decision.cause if stop else None,
        stop_call=stop.call if stop else None,
        stop_turn=stop.turn if stop else None,
        turns=len(turns),
        calls=len(calls),
        calls_after=len(after),
        writes_after=sum(call.tool in WRITE_TOOLS and not call.error for call in after),
    )


def _audit_stored_runs(instance: Instance) -> list[_AuditRow]:
    max_idle_turns = instance.load_config().settings.max_idle_turns
    rows = []
    for run in read_transcripts(instance):
        # A guarded attempt has its abort cause in the transcript, so it needs no replay.
        stop = (
            None
            if run.guarded
            else replay_turns(run.turns, instance.workspace.as_posix(), max_idle_turns)
        )
        row = _build_row(run.name, run.turns, stop)
        if run.aborted:
            row = replace(row, cause=run.aborted, stop_call=row.calls, stop_turn=row.turns)
        total = price_requests(run.requests)
        after = price_requests(run.requests[stop.turn :] if stop else ())
        row = replace(row, tokens=total.tokens or None, cost=total.cost)
        row = replace(row, tokens_after=after.tokens or None, cost_after=after.cost)
        rows.append(replace(row, unread_lines=run.unread_lines, guarded=run.guarded))
    return rows


def _print_rows(rows: Sequence[_AuditRow]) -> None:
    columns: dict[str, list[object]] = {
        "Run": [f"{row.name} (guarded)" if row.guarded else row.name for row in rows],
        "Calls": [row.calls for row in rows],
        "Tokens": [row.tokens for row in rows],
        "Money": [row.cost and format_dollars(row.cost) for row in rows],
        "Pattern": [r.cause or ("history unread" if r.unread_lines else "none") for r in rows],
        "Stop": [row.cause and f"call {row.stop_call}" for row in rows],
        "After that": [row.cause and _format_remainder(row) for row in rows],
    }
    nonempty = {name: cells for name, cells in columns.items() if set(cells) != {None}}
    print_table(list(nonempty), zip(*nonempty.values(), strict=True))
    print_line("")


def _format_remainder(row: _AuditRow) -> str:
    tokens = f", {row.tokens_after:,} tokens" if row.tokens_after else ""
    return f"{row.calls_after} calls, {row.writes_after} writes{tokens}"


def _print_summary(rows: Sequence[_AuditRow]) -> None:
    guarded = [row for row in rows if row.guarded]
    unguarded = [row for row in rows if not row.guarded]
    stopped = [row for row in unguarded if row.cause]
    if unguarded:
        runs = "unguarded run(s)" if guarded else "run(s)"
        print_line(
            f"The guard would have stopped {len(stopped)} of {len(unguarded)} {runs}.", "bold"
        )
    if stopped:
        savings = [f"{sum(row.calls_after for row in stopped):,} calls"]
        if tokens := sum(row.tokens_after or 0 for row in stopped):
            savings.append(f"{tokens:,} tokens")
        if cost := sum(row.cost_after or 0 for row in stopped):
            savings.append(format_dollars(cost))
        print_line(f"Estimated saving: {', '.join(savings)}.")
    if guarded:
        aborted = sum(bool(row.cause) for row in guarded)
        print_line(
            f"{len(guarded)} attempt(s) ran under the guard, which aborted {aborted}.", "bold"
        )
    if unread := sum(bool(row.unread_lines) for row in unguarded):
        print_line(
            f"{unread} run(s) left history unread, which nanobot skips after a normal ending."
        )
