"""The commands, each with the options that choose a nanobot instance."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand, TyperGroup

from nanobot_dreamguard import __version__
from nanobot_dreamguard.cli import (
    audit,
    changes,
    control,
    evaluation,
    events,
    status,
    switch,
    undo,
    usage,
    waiting,
)
from nanobot_dreamguard.cli.common import (
    INSTANCE_OPTIONS,
    JsonOption,
    console,
    exit_with_error,
    print_json,
)
lazy from nanobot_dreamguard.demo.comparison import run_demo

#: By the panel of `--help` that lists them.
COMMANDS: Mapping[str, Mapping[str, Callable[..., None]]] = {
    "Everyday": {
        "status": status.show_status,
        "usage": usage.show_usage,
        "diff": changes.show_diff,
        "undo": undo.undo_run,
        "purge": changes.purge_copies,
        "events": events.list_events,
    },
    "Setting up": {
        "enable": switch.enable_guard,
        "disable": switch.disable_guard,
        "try": evaluation.try_model,
        "audit": audit.audit_runs,
    },
    "When Dream is behind": {
        "waiting": waiting.list_waiting,
        "resume": control.resume_dream,
        "skip": control.skip_record,
        "requeue": control.requeue_records,
        "dismiss": control.dismiss_records,
    },
}


def _store_option(option: typer.CallbackParam, value: Path | None) -> None:
    if value:
        INSTANCE_OPTIONS[str(option.name)] = value


def _build_option(*flags: str, help_text: str) -> Any:
    return typer.Option(*flags, help=help_text, callback=_store_option, expose_value=False)


def _declare_instance_options(
    config: Annotated[
        Path | None, _build_option("--config", "-c", help_text="nanobot's config file.")
    ] = None,
    workspace: Annotated[
        Path | None, _build_option("--workspace", "-w", help_text="nanobot's workspace.")
    ] = None,
    home: Annotated[
        Path | None, _build_option("--home", help_text="nanobot's home (nanobot 0.5.0).")
    ] = None,
) -> None:
    """The options that every command accepts. Their values go to `CHOSEN`."""


@cache
def _build_instance_options() -> list[Any]:
    declaration = typer.Typer(add_completion=False)
    declaration.command()(_declare_instance_options)
    return typer.main.get_command(declaration).params


class _InstanceCommand(TyperCommand):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _build_instance_options()


class _InstanceGroup(TyperGroup):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _build_instance_options()


def main(
    ctx: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")
) -> None:
    """Stop runaway Dreams, heartbeats and cron jobs in nanobot."""
    ctx.call_on_close(INSTANCE_OPTIONS.clear)
    if version:
        print(__version__)
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        exit_with_error("Name a command; see `dreamguard --help`.")


def show_demo(as_json: JsonOption = False) -> None:
    """Watch a bad model without and with the guard. Needs no key and no network."""
    try:
        results = run_demo(Console(quiet=True) if as_json else console)
    except (RuntimeError, OSError) as error:
        exit_with_error(f"The demo failed: {error}", 1)
    if as_json:
        print_json(results)


# Local variables in a traceback could show memory or a config's keys.
app = typer.Typer(pretty_exceptions_enable=False, no_args_is_help=True)
app.callback(cls=_InstanceGroup, invoke_without_command=True)(main)
for panel, commands in COMMANDS.items():
    for name, command in commands.items():
        app.command(name, cls=_InstanceCommand, rich_help_panel=panel)(command)
app.command("demo", rich_help_panel="Setting up")(show_demo)
