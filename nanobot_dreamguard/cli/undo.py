"""`dreamguard undo`."""

from typing import Annotated, NoReturn

import typer

from nanobot_dreamguard.cli.changes import RunArgument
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
lazy from nanobot_dreamguard.admin.requeue import requeue_run_records
lazy from nanobot_dreamguard.admin.undo import UndoResult, apply_undo, preview_undo, select_target
lazy from nanobot_dreamguard.admin.undo_target import (
    UndoRefusedError,
    UndoTarget,
    select_undo_target,
)
lazy from nanobot_dreamguard.storage.state_store import StateStore

_MAX_PREVIEW_NOTES = 20


def undo_run(
    run: RunArgument = None,
    is_redo: Annotated[bool, typer.Option("--redo", help="Reverse an undo.")] = False,
    requeues: Annotated[
        bool, typer.Option("--requeue", help="Also hand the run's records back to Dream.")
    ] = False,
    skips_prompt: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Revert a run's edits. Later edits stay. Exits 1 unless all of them are reverted."""
    if is_redo and requeues:
        exit_with_error("--redo and --requeue cannot be combined.")
    with open_instance() as instance:
        store = open_store(instance)
        try:
            if requeues and (target := select_undo_target(instance.paths, run)).is_undone:
                _requeue_undone_run(store, target, skips_prompt, as_json)
            if not skips_prompt:
                target = select_target(instance.paths, run, is_redo=is_redo)
                _confirm_undo(preview_undo(instance.paths, target))
                run = target.run_id
            result = apply_undo(store, run, is_redo=is_redo)
        except UndoRefusedError as error:
            message = f"{error} {error.path_message}".strip()
            print_result(as_json, {"undone": None, "message": message}, message)
            raise typer.Exit(1) from None
        count, requeue_message = _requeue_run(store, result.target) if requeues else (0, "")
    message = f"{result.format_message()} {requeue_message}".strip()
    print_result(
        as_json, {**_serialize_result(result), "requeued": count, "message": message}, message
    )
    raise typer.Exit(0 if result.is_complete else 1)


def _requeue_undone_run(
    store: StateStore, target: UndoTarget, skips_prompt: bool, as_json: bool
) -> NoReturn:
    if not skips_prompt:
        question = f"Run {target.run_id} is undone. Hand its records back to Dream?"
        typer.confirm(question, abort=True, err=True)
    count, message = _requeue_run(store, target)
    print_result(as_json, {"undone": None, "requeued": count, "message": message}, message)
    raise typer.Exit(0 if count else 1)


def _confirm_undo(preview: UndoResult) -> None:
    for sign, notes in (("-", preview.changes.dropped_notes), ("+", preview.changes.new_notes)):
        for note in list(notes)[:_MAX_PREVIEW_NOTES]:
            print_warning(escape_text(f"{sign} {note.path}: {note.key}"))
        if len(notes) > _MAX_PREVIEW_NOTES:
            print_warning(f"{sign} and {len(notes) - _MAX_PREVIEW_NOTES:,} more; `diff` has all")
    target = preview.target
    cursors = f" ({min(target.cursors)} to {max(target.cursors)})" if target.cursors else ""
    print_warning(f"Result: {preview.format_counts()}{cursors}.")
    verb = "Redo" if target.is_redo else "Undo"
    typer.confirm(f"{verb} run {target.run_id}?", abort=True, err=True)


def _requeue_run(store: StateStore, target: UndoTarget) -> tuple[int, str]:
    if not target.cursors:
        return 0, "Version 0.3 did not store the run's records, so none was handed back."
    count, missing_count = requeue_run_records(store, target.cursors)
    message = f"Handed {count:,} record(s) back to Dream."
    if missing_count:
        message += f" nanobot has since removed {missing_count:,} from the history."
    return count, message


def _serialize_result(result: UndoResult) -> dict[str, object]:
    run_id = result.target.run_id if result.changes.files else None
    return {
        "redone" if result.target.is_redo else "undone": run_id,
        "notes_removed": result.changes.dropped_notes.total(),
        "notes_restored": result.changes.new_notes.total(),
        "records": len(result.target.cursors),
        "left": [{"path": path, "lines": lines} for path, lines in result.leftovers],
    }
