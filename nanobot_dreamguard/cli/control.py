"""The commands that change what Dream does next: `resume`, `skip`, `requeue` and `dismiss`."""

from textwrap import indent

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    YesOption,
    exit_with_error,
    open_instance,
    open_store,
    print_result,
    print_warning,
)
from nanobot_dreamguard.event_log import escape_text
from nanobot_dreamguard.history.records import HISTORY, read_pending_records
lazy from nanobot_dreamguard.admin import operations
lazy from nanobot_dreamguard.admin.migrations import unsorted_notes
lazy from nanobot_dreamguard.admin.requeue import RequeuePlan, plan_requeue, requeue_dead_letters
lazy from nanobot_dreamguard.storage.dead_letter_queue import list_dead_letters

_PREVIEW_CHARS = 1000  # characters of a record


def resume_dream(as_json: JsonOption = False) -> None:
    """Let the next scheduled Dream try a resting model (one whose circuit is open)."""
    with open_instance() as instance:
        resumed = operations.resume_dream(open_store(instance))
    print_result(as_json, {"resumed": resumed.is_done}, resumed.text)


def skip_record(skips_prompt: YesOption = False, as_json: JsonOption = False) -> None:
    """Move past the oldest pending record, keeping a copy of it."""
    with open_instance() as instance:
        record = next(iter(read_pending_records(instance.workspace)), None)
        if record is None:
            return print_result(as_json, {"skipped": None, "copy": None}, "Nothing is pending.")
        if not instance.paths.path.is_dir():
            exit_with_error(
                "The guard has not run in this workspace, so Dream is not stuck on a record.", 1
            )
        if not skips_prompt:
            where = f"line {record.first_line} of {HISTORY}, {len(record.text):,} characters"
            print_warning(escape_text(f"Record {record.cursor}, of {record.time} ({where}):"))
            more = "..." if len(record.content) > _PREVIEW_CHARS else ""
            print_warning(indent(record.content[:_PREVIEW_CHARS] + more, "  "))
            typer.confirm("Dream will not see it. Skip it?", abort=True, err=True)
        copy = operations.skip_record(open_store(instance), record)
        if copy is None:
            exit_with_error("Dream has moved on meanwhile, so nothing was skipped.", 1)
    text = f"Skipped record {record.cursor}. Its copy: {copy}"
    return print_result(as_json, {"skipped": record.cursor, "copy": str(copy)}, text)


def requeue_records(skips_prompt: YesOption = False, as_json: JsonOption = False) -> None:
    """Hand skipped records back to Dream, and any facts that version 0.2 filed."""
    with open_instance() as instance:
        plan = plan_requeue(instance.paths)
        has_work = plan.filed_records or plan.skipped_records
        if has_work or unsorted_notes.has_filed_facts(instance.paths):
            if not skips_prompt:
                counts = _format_requeue_counts(plan)
                typer.confirm(f"Hand {counts} back to Dream?", abort=True, err=True)
            plan = requeue_dead_letters(open_store(instance))
            text = f"{_format_requeue_counts(plan)} are pending. Send /dream to start now."
        elif plan.damaged_paths:
            text = "No record could be handed back."
        else:
            text = "Nothing is waiting to be handed back."
    print_result(as_json, {"facts": plan.fact_count, "records": len(plan.skipped_records)}, text)
    for path in plan.damaged_paths:
        print_warning(f"{path} is damaged, so it stays. Repair it, or delete it with `dismiss`.")
    raise typer.Exit(1 if plan.damaged_paths else 0)


def _format_requeue_counts(plan: RequeuePlan) -> str:
    records = f"{len(plan.skipped_records)} skipped record(s)"
    return f"{plan.fact_count} filed fact(s) and {records}" if plan.filed_records else records


def dismiss_records(skips_prompt: YesOption = False, as_json: JsonOption = False) -> None:
    """Delete the copies of skipped records, so that Dream never sees them."""
    with open_instance() as instance:
        dead_letters = list_dead_letters(instance.paths)
        if dead_letters:
            if not skips_prompt:
                question = (
                    f"Delete {len(dead_letters)} skipped record(s) in {instance.paths.skipped}?"
                )
                typer.confirm(question, abort=True, err=True)
            operations.dismiss_dead_letters(open_store(instance), dead_letters)
    print_result(
        as_json, {"records": len(dead_letters)}, f"Deleted {len(dead_letters)} skipped record(s)."
    )
