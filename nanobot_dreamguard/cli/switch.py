"""`dreamguard enable` and `dreamguard disable`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    exit_with_error,
    open_instance,
    print_line,
    print_result,
    print_warning,
)
lazy from nanobot_dreamguard.diagnostics.gateway_checks import build_formatter
lazy from nanobot_dreamguard.integration.chats import describe_notice_target, list_recent_chats
lazy from nanobot_dreamguard.integration.config import write_setting
lazy from nanobot_dreamguard.integration.instance import Instance
lazy from nanobot_dreamguard.settings import SECTION, is_notify_problem

_NOTIFY_HELP = 'The chat that gets notices, as "channel:chatId".'
_OFFERED_CHAT_COUNT = 5


def enable_guard(
    notify: Annotated[str | None, typer.Option(help=_NOTIFY_HELP)] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn the guard on in nanobot's config, and offer the recent chats for notices."""
    with open_instance() as instance:
        has_changed = write_setting(instance.config_path, "enabled", True)
        config = instance.load_config()
        chats = list_recent_chats(instance.paths, config.channels)[:_OFFERED_CHAT_COUNT]
        if chats and not (notify or config.settings.notify or as_json):
            notify = _offer_chats(chats)
        if notify:
            write_setting(instance.config_path, "notify", notify)
        _report_setting(instance, as_json, enabled=True, changed=has_changed, recent_chats=chats)
        if any(map(is_notify_problem, instance.load_config().problems)):
            exit_with_error(f"Error: correct {SECTION}.notify, or its notices will not arrive.", 1)


def disable_guard(as_json: JsonOption = False) -> None:
    """Turn the guard off in nanobot's config, keeping its other settings."""
    with open_instance() as instance:
        has_changed = write_setting(instance.config_path, "enabled", False)
        _report_setting(instance, as_json, enabled=False, changed=has_changed)


def _offer_chats(chats: Sequence[str]) -> str | None:
    print_line("Recent chats, the latest first. One that you choose gets notices with names:")
    for number, chat in enumerate(chats, 1):
        print_line(f"  {number}. {chat}")
    if not sys.stdin.isatty():
        print_line("To choose one, add --notify CHAT to this command.")
        return None
    choices = {str(number): chat for number, chat in enumerate(chats, 1)}
    return choices.get(
        typer.prompt("Its number, or Enter for none", default="", show_default=False).strip()
    )


def _report_setting(
    instance: Instance, as_json: bool, *, enabled: bool, changed: bool, **fields: object
) -> None:
    config = instance.load_config()
    for problem in config.problems:
        print_warning(problem)
    if config.settings.enabled != enabled:
        print_warning("A NANOBOT_CHANNELS environment variable overrides this setting here.")
    pid = instance.find_gateway_pid()
    needs_restart = enabled and pid is not None and not instance.paths.is_loaded_in(pid)
    if needs_restart:
        command = build_formatter(instance, config).format_command("status")
        next_step = f"Restart the gateway: it started without the guard. Then run {command}."
    elif pid:
        next_step = "No restart is needed: this applies from the next run."
    else:
        next_step = "No gateway is running, so no restart is needed: this applies when it starts."
    notices = describe_notice_target(instance.paths, config)
    state = f"{'now' if changed else 'already'} {'enabled' if enabled else 'disabled'}"
    lines = [f"The guard is {state} in {instance.config_path}.", next_step]
    if enabled:
        lines.append(f"Notices {notices}.")
    result = {
        "enabled": enabled,
        "changed": changed,
        "restart_needed": needs_restart,
        "notices": notices,
    }
    print_result(as_json, {**result, **fields}, *lines)
