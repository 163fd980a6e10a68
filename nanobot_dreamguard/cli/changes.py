"""The commands for what a run changed: `diff` and `purge`."""

from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    YesOption,
    console,
    match_run_id,
    open_instance,
    open_store,
    print_json,
    print_result,
    print_warning,
)
from nanobot_dreamguard.event_log import escape_text, read_events
from nanobot_dreamguard.events import Finished
lazy from nanobot_dreamguard.admin import operations
lazy from nanobot_dreamguard.storage.change_history import format_diff, list_changed_runs

_COLORS = frozendict({"+": "green", "-": "red", "@": "cyan", "#": "yellow"})
_RUN_HELP = "A run id, its start or end, or `last`. By default, the last run that changed anything."
RunArgument = Annotated[str | None, typer.Argument(help=_RUN_HELP)]


def show_diff(run: RunArgument = None, as_json: JsonOption = False) -> None:
    """Show what a run changed in memory, and what was rolled back."""
    with open_instance() as instance:
        changed = list_changed_runs(instance.paths)
        if run in (None, "last"):
            run = changed[-1] if changed else None
        else:
            ended = (
                str(event.get("run")) for event in read_events(instance.paths.events, Finished)
            )
            run = match_run_id({*changed, *ended}, run)
        text = format_diff(instance.paths, run) if run else ""
    if as_json:
        print_json({"run": run, "diff": text})
    elif text:
        lines = (escape_text(line.expandtabs(4)) for line in f"# Run {run}\n{text}".splitlines())
        styled = (typer.style(line, fg=_COLORS.get(line[:1])) for line in lines)
        print("\n".join(styled if console.color_system else lines))
    elif run:
        print_warning(f"No changes are on record for run {run}.")
    else:
        print_warning("No run has changed memory yet.")


def purge_copies(skips_prompt: YesOption = False, as_json: JsonOption = False) -> None:
    """Delete the guard's copies of memory. No past run can then be undone."""
    with open_instance() as instance:
        has_state = instance.paths.path.is_dir()
        if has_state:
            if not skips_prompt:
                question = "Delete the guard's copies of memory? No past run can then be undone."
                typer.confirm(question, abort=True, err=True)
            operations.purge_copies(open_store(instance))
    text = "The guard has no copy of memory now. nanobot's git history and sessions keep theirs."
    print_result(as_json, {"purged": has_state}, text)
