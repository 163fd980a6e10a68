"""`dreamguard status`."""

import json
from dataclasses import asdict
from operator import attrgetter
from typing import Annotated

import typer

from nanobot_dreamguard import __version__
from nanobot_dreamguard.cli.common import (
    JsonOption,
    open_instance,
    print_json,
    print_line,
    print_table,
)
from nanobot_dreamguard.times import format_timestamp
lazy from nanobot_dreamguard.admin.migrations.unsorted_notes import check_filed_facts
lazy from nanobot_dreamguard.diagnostics.gateway_checks import InstanceReport, check_instance
lazy from nanobot_dreamguard.diagnostics.health_report import HealthReport
lazy from nanobot_dreamguard.diagnostics.remediation import HealthStatus
lazy from nanobot_dreamguard.diagnostics.usage import (
    Bill,
    format_saving_advice,
    list_week_rows,
    read_week,
)
lazy from nanobot_dreamguard.dream.circuit_breaker import CircuitState
lazy from nanobot_dreamguard.integration import dialect
lazy from nanobot_dreamguard.integration.chats import describe_notice_target
lazy from nanobot_dreamguard.pricing import Spend
lazy from nanobot_dreamguard.storage.dead_letter_queue import list_dead_letters
lazy from nanobot_dreamguard.storage.job_history import read_job_records

_CHECK_HELP = "Print one line, and exit 1 also if no gateway is running or Dream is overdue."


def show_status(
    is_check: Annotated[bool, typer.Option("--check", help=_CHECK_HELP)] = False,
    as_json: JsonOption = False,
) -> None:
    """Give one verdict, its reason and the next step. Exits 1 if unguarded or failing."""
    with open_instance() as instance:
        report = check_instance(instance, check_filed_facts)
        issue = report.health.main_issue
        if as_json:
            print_json(_build_json(report, read_week(instance.paths, instance.time_zone)))
        elif is_check:
            headline = report.health.headline
            print_line(
                headline if issue.status is HealthStatus.HEALTHY else f"{headline} {issue.text}"
            )
        else:
            _print_report(report, read_week(instance.paths, instance.time_zone))
    if issue.status.is_failure or (is_check and issue.status is HealthStatus.IDLE):
        raise typer.Exit(1)


def _print_report(report: InstanceReport, bill: Bill) -> None:
    health = report.health
    paths = report.instance.paths
    status = health.main_issue.status
    color = "red" if status.is_failure else "green" if status is HealthStatus.HEALTHY else "yellow"
    print_line(health.headline, f"bold {color}")
    for line in (*health.list_issue_lines(), ""):
        print_line(line)
    compatibility = "compatible" if report.is_compatible else "not compatible"
    tested = "" if dialect.VERSION in dialect.TESTED_VERSIONS else ", untested"
    gateway = f"running (pid {report.pid}), guard {'armed' if report.is_armed else 'not armed'}"
    settings = health.formatter.settings.model_dump(mode="json", exclude_none=True).items()
    rows = [
        ("nanobot", f"{dialect.VERSION}, {compatibility}{tested}"),
        ("Gateway", gateway if report.pid else "not running"),
        ("Workspace", paths.workspace),
        ("Settings", " ".join(f"{key}={json.dumps(value)}" for key, value in settings)),
        ("Notices", describe_notice_target(paths, health.formatter.config)),
        *health.list_rows(),
        *list_week_rows(bill),
    ]
    print_table(["", ""], rows)
    print_line("")
    keys = ["run", "outcome", "cause", "model", "turns", "tokens"]
    if health.runs:
        print_table([key.capitalize() for key in keys], [map(run.get, keys) for run in health.runs])
    else:
        print_line("The guard has not seen a Dream run yet.")


def _build_json(report: InstanceReport, bill: Bill) -> dict[str, object]:
    health = report.health
    paths = report.instance.paths
    formatter = health.formatter
    settings = formatter.settings
    budget = formatter.budget
    issue = health.main_issue
    jobs = [record.model_dump(mode="json") for record in read_job_records(paths).values()]
    sources = bill.group_by(attrgetter("source"))
    return {
        "verdict": issue.status,
        "reason": issue.reason,
        "next_step": issue.next_step,
        "protected": issue.status is not HealthStatus.UNGUARDED,
        "healthy": issue.status is HealthStatus.HEALTHY,
        "problems": [issue.text for issue in health.issues if issue.status.is_failure],
        "warnings": [issue.text for issue in health.issues if not issue.status.is_failure],
        "settings": settings.model_dump(mode="json"),
        **_build_dream_json(health),
        "skipped": len(list_dead_letters(paths)),
        "daily_tokens": settings.daily_tokens
        and {"spent": budget.get_spent_tokens(), "limit": settings.daily_tokens},
        "daily_cost": settings.daily_cost
        and {"spent": budget.get_spent_cost(), "limit": settings.daily_cost},
        "loops": [job for job in jobs if not job["failed"]],
        "failing_jobs": [job for job in jobs if job["failed"] and job["in_a_row"]],
        "version": __version__,
        "nanobot": {
            "version": dialect.VERSION,
            "compatible": report.is_compatible,
            "tested": dialect.VERSION in dialect.TESTED_VERSIONS,
        },
        "gateway": {"running": bool(report.pid), "pid": report.pid, "armed": report.is_armed},
        "overdue_since": report.overdue_since and formatter.format_time(report.overdue_since),
        "notices": describe_notice_target(paths, formatter.config),
        "workspace": str(paths.workspace),
        "events_file": str(paths.events),
        "last_7_days": _build_spend_json(bill.total),
        "last_7_days_by_source": {
            source: _build_spend_json(spend) for source, spend in sources.items()
        },
        "largest_cost": format_saving_advice(bill),
    }


def _build_dream_json(health: HealthReport) -> dict[str, object]:
    model = health.state.primary
    pending = health.pending
    waiting = {
        "records": pending.record_count,
        "since": pending.oldest_day,
        "cause": health.waiting_cause,
    }
    evaluations = health.trust.evaluations
    return {
        "cursor": health.cursor,
        "pending": pending.record_count,
        "waiting": waiting if health.state.has_backlog else None,
        "slice_records": model.batch_limits.max_records,
        "resting": health.circuit_state is CircuitState.OPEN,
        "circuit": health.circuit_state.name.lower(),
        "fitness": {
            "model": model.name or None,
            "working": health.trust.is_trusted,
            "last_saved": model.saved_at and format_timestamp(model.saved_at),
            "runs_without_saving": model.untrusted_run_count,
            "failed_runs": model.failed_run_count,
        },
        "evaluation": evaluations[-1].model_dump(mode="json") if evaluations else None,
        "running": health.live_run and health.live_run._asdict(),
        "runs": health.runs,
    }


def _build_spend_json(spend: Spend) -> dict[str, object]:
    return {**asdict(spend), "tokens": spend.tokens}
