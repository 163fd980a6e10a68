"""`dreamguard usage`: requests, tokens and money."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    open_instance,
    parse_since,
    print_json,
    print_line,
    print_table,
    print_warning,
)
lazy from nanobot_dreamguard.diagnostics.usage import (
    Bill,
    estimate_failed_attempts,
    estimate_stopped_runs,
    format_job_title,
    format_saving_advice,
    read_bill,
)
lazy from nanobot_dreamguard.diagnostics.usage_database import find_bursts
lazy from nanobot_dreamguard.integration.instance import Instance
lazy from nanobot_dreamguard.pricing import Spend, format_dollars
lazy from nanobot_dreamguard.settings import SECTION

_BAR_CHARS = 30
_COLUMNS = ("Requests", "Tokens", "Money")
#: The `watch` entries that cover those of nanobot's sources which have no backstop.
_WATCH_ENTRIES = frozendict(user=("chat", "subagent"), api=("chat",), system=("chat",))
_FOOTNOTE = (
    "Money is an estimate from list prices; a local or unknown model has none. The sources are "
    "nanobot's labels: `dream` includes every summary request, and `cron` the heartbeat."
)


def show_usage(
    since: Annotated[str, typer.Option(help="An age (30m, 2h, 7d) or ISO time.")] = "7d",
    as_json: JsonOption = False,
) -> None:
    """Show requests, tokens and money by day, job and model."""
    with open_instance() as instance:
        start = parse_since(since, instance.time_zone)
        bill = read_bill(instance.paths, start, instance.time_zone)
        if not bill.rows:
            print_warning("nanobot has recorded no requests in that time.")
        elif as_json:
            _print_json_rows(bill)
        else:
            _print_days(bill)
            _print_jobs(bill)
            by_model = sorted(bill.group_by(attrgetter("source", "model")).items())
            print_table(
                ["Source", "Model", *_COLUMNS],
                [[*key, *_format_cells(spend)] for key, spend in by_model],
            )
            print_line("")
            print_line(f"In all: {bill.total.format_totals()}.", "bold")
            for line in (*_list_estimates(instance, bill, start), *_list_bursts(instance, start)):
                print_line(line)
            print_line(_FOOTNOTE, "dim")


def _print_json_rows(bill: Bill) -> None:
    for key, spend in bill.rows.items():
        account = key.account._asdict() if key.account else {}
        counts = {
            name: getattr(spend, name)
            for name in ("requests", "input_tokens", "output_tokens", "cost")
        }
        print_json({"day": key.day, "source": key.source, "model": key.model, **account, **counts})


def _format_cells(spend: Spend) -> list[object]:
    money = (
        None if spend.cost is None else format_dollars(spend.cost) + ("+" if spend.unpriced else "")
    )
    return [f"{spend.requests:,}", f"{spend.tokens:,}", money]


def _print_days(bill: Bill) -> None:
    """The bar follows the last column, which is money if any is known."""
    days = bill.group_by(attrgetter("day"))
    column_count = 3 if bill.total.cost else 2
    max_weight = max(map(bill.get_weight, days.values())) or 1
    rows = [
        [
            day,
            *_format_cells(spend)[:column_count],
            "█" * math.ceil(_BAR_CHARS * bill.get_weight(spend) / max_weight),
        ]
        for day, spend in days.items()
    ]
    print_table(["Day", *_COLUMNS[:column_count], ""], rows)
    print_line("")


def _print_jobs(bill: Bill) -> None:
    parts = bill.group_by(attrgetter("account"))
    jobs = bill.group_by(lambda key: key.account and key.account._replace(part="run"))
    rows: list[list[object]] = []
    for job, spend in sorted(jobs.items(), key=lambda item: -bill.get_weight(item[1])):
        rows.append([format_job_title(job) if job else "chat, and all else", *_format_cells(spend)])
        own_parts = {
            key.part: part for key, part in parts.items() if job and key and key[:2] == job[:2]
        }
        if len(own_parts) > 1:
            rows += ([f"  {name}", *_format_cells(part)] for name, part in own_parts.items())
    print_table(["Job", *_COLUMNS], rows)
    print_line("")


def _format_amount(spend: Spend) -> str:
    return f"{spend.tokens:,} tokens" + (
        f", about {format_dollars(spend.cost)}" if spend.cost else ""
    )


def _list_estimates(instance: Instance, bill: Bill, start: float) -> Iterator[str]:
    yield f"A month at this rate (an estimate): {_format_amount(bill.project_month())}."
    if advice := format_saving_advice(bill):
        yield f"Largest cost: {advice}."
    attempt_count, spend = estimate_failed_attempts(instance.paths, bill, start)
    if attempt_count:
        yield f"Spent on {attempt_count:,} failed Dream attempt(s): {_format_amount(spend)}."
    run_count, spend = estimate_stopped_runs(
        instance.paths, bill, start, instance.max_tool_iterations
    )
    if run_count:
        amount = _format_amount(spend)
        yield f"{run_count:,} stopped run(s) would have cost (an estimate): {amount}."


def _list_bursts(instance: Instance, start: float) -> Iterator[str]:
    settings = instance.load_config(instance.find_gateway_pid()).settings
    for source, request_count in find_bursts(instance.data_dir, start).items():
        burst = f"`{source}` had a burst of {request_count:,} requests in half an hour."
        entries = [
            f'"{kind}"' for kind in _WATCH_ENTRIES.get(source, ()) if kind not in settings.watch
        ]
        if entries:
            yield f"{burst} To cover it, add {' and '.join(entries)} to {SECTION}.watch."
        elif not settings.is_enforcing:
            yield f"{burst} The guard, enabled and in enforce mode, would cover it."
