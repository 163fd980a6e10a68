"""`/dream guard` in chat."""

import asyncio
from copy import replace
from typing import Any

from filelock import Timeout

from nanobot_dreamguard.admin.migrations.unsorted_notes import check_filed_facts
from nanobot_dreamguard.diagnostics.health_report import build_health_report, format_short_status
from nanobot_dreamguard.diagnostics.remediation import RemediationFormatter
from nanobot_dreamguard.diagnostics.usage import list_week_rows, read_week
from nanobot_dreamguard.event_log import format_exception
from nanobot_dreamguard.events import Error
from nanobot_dreamguard.integration.chats import describe_notice_target
from nanobot_dreamguard.integration.guard import Guard
from nanobot_dreamguard.integration.results import build_text_reply
from nanobot_dreamguard.settings import SECTION, is_notify_problem
from nanobot_dreamguard.storage.daily_budget import DailyBudget
from nanobot_dreamguard.storage.usage_ledger import UsageLedger
lazy from nanobot_dreamguard.admin import operations
lazy from nanobot_dreamguard.admin.supervisor import GuardSupervisor
lazy from nanobot_dreamguard.admin.undo import apply_undo
lazy from nanobot_dreamguard.admin.undo_target import UndoRefusedError

_USAGE = "Use /dream guard, or add stop, resume, undo, redo or test."


async def answer_command(supervisor: GuardSupervisor, message: Any, words: list[str]) -> Any:
    guard = supervisor.guard
    try:
        guard.refresh_settings()
        text = await _execute_command(supervisor, f"{message.channel}:{message.chat_id}", words)
    except Timeout:
        text = "Dream is running now. Try again when it ends, or send /dream guard stop."
    except Exception as error:
        text = f"dreamguard could not do that: {format_exception(error)}"
        guard.log(Error(message=text))
    return build_text_reply(message, text)


async def _execute_command(supervisor: GuardSupervisor, reader: str, words: list[str]) -> str:
    guard = supervisor.guard
    formatter = supervisor.build_formatter(reader)
    match words:
        case [] | ["status"]:
            guard.ledger.flush()
            return await asyncio.to_thread(_format_status, guard, formatter)
        case ["stop"]:
            return _stop_dream(guard)
        case ["resume"]:
            return (await asyncio.to_thread(operations.resume_dream, guard.store)).text
        case ["undo" | "redo"] | ["undo" | "redo", _]:
            return await asyncio.to_thread(_undo_run, guard, formatter, *words)
        case ["test"]:
            return await _send_test_notice(supervisor)
    return _USAGE


def _format_status(guard: Guard, formatter: RemediationFormatter) -> str:
    """This runs in a thread, so it must not share the guard's ledger."""
    paths = guard.paths
    formatter = replace(formatter, budget=DailyBudget(UsageLedger(paths.spend), guard.settings))
    issues = [
        *formatter.describe_config_problems(guard.loaded_config.problems),
        *check_filed_facts(paths, formatter),
    ]
    report = build_health_report(guard.store, formatter, issues)
    rows = list(
        list_week_rows(read_week(paths, guard.time_zone), shows_names=formatter.shows_names)
    )
    if formatter.shows_names:
        rows.append(("Notices", describe_notice_target(paths, guard.loaded_config)))
    return format_short_status(report, rows)


def _undo_run(
    guard: Guard, formatter: RemediationFormatter, command: str, query: str | None = None
) -> str:
    is_redo = command == "redo"
    try:
        result = apply_undo(guard.store, query, is_redo=is_redo)
    except UndoRefusedError as error:
        return str(error)
    text = result.format_message(shows_names=formatter.shows_names)
    if result.changes.files and not is_redo:
        text += " To reverse this, send /dream guard redo"
    return text


def _stop_dream(guard: Guard) -> str:
    if not guard.runs:
        return "No guarded Dream is running in this gateway."
    runs = [run for run in guard.runs if run.settings.is_enforcing]
    if not runs:
        return "The guard is in observe mode, so it stops nothing."
    for run in runs:
        run.stop()
    return "Stopping Dream. Its unfinished edits are rolled back and the history stays pending."


async def _send_test_notice(supervisor: GuardSupervisor) -> str:
    if problems := list(filter(is_notify_problem, supervisor.guard.loaded_config.problems)):
        return f"Error: {problems[0]}. No test notice was sent."
    await supervisor.send_notice(lambda _: "This is a test notice.")
    target = (
        f"the chat in {SECTION}.notify" if supervisor.guard.settings.notify else "the latest chat"
    )
    return f"A test notice is on its way to {target}."
