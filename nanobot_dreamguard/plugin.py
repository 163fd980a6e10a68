"""The entry point that nanobot loads. It wires the layers together and installs the guard."""

from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from nanobot.agent.tools.base import Tool

# On another nanobot these may fail to import, which must be reported and not swallowed.
lazy from nanobot.config.loader import get_config_path
lazy from nanobot.config.paths import get_data_dir

from nanobot_dreamguard.event_log import format_exception
from nanobot_dreamguard.events import Error
from nanobot_dreamguard.integration.compatibility import find_incompatibility
from nanobot_dreamguard.integration.internal_errors import write_log_line
from nanobot_dreamguard.storage.paths import StatePaths
lazy from nanobot_dreamguard.admin.supervisor import GuardSupervisor
lazy from nanobot_dreamguard.integration.config import load_config_file
lazy from nanobot_dreamguard.integration.guard import GUARDS, Guard
lazy from nanobot_dreamguard.integration.notifier import Notifier
lazy from nanobot_dreamguard.integration.patches import install_patches, uninstall_patches


class DreamGuard(Tool):
    """nanobot's only entry point for plugins is a tool, so this is one that is never enabled."""

    name = "dreamguard"
    description = "Never offered to a model."
    parameters: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def enabled(cls, ctx: Any) -> bool:
        """Called as each agent loop is built. False keeps the tool out of every prompt."""
        try:
            install_guard(ctx)
        except Exception as error:
            write_log_line("error", f"{Error.name}: Dream is unguarded: {format_exception(error)}")
        return False

    async def execute(self, **kwargs: Any) -> Any:
        raise RuntimeError("dreamguard is not a tool")


def install_guard(ctx: Any) -> None:
    """Safe to call again. It patches even when disabled, so that enabling needs no restart."""
    workspace = Path(ctx.workspace).expanduser().resolve()
    if workspace in GUARDS:
        return
    sessions = Path(ctx.sessions.sessions_dir)
    if sessions.parent == (get_data_dir() / "sessions").resolve():
        data_dir = get_data_dir()
        config_path = get_config_path()
    else:  # the SDK does not tell nanobot which config it loaded, but keeps sessions beside it
        data_dir = sessions.parent.parent
        config_path = data_dir / "config.json"
    guard = Guard(StatePaths(workspace, data_dir, sessions.name), config_path, GuardSupervisor)
    if reason := find_incompatibility():
        if load_config_file(config_path).settings.enabled:
            guard.log(Error(message=f"Dream is unguarded: {reason}"))
        return
    install_patches()
    GUARDS[workspace] = guard
    guard.notifier = Notifier(ctx.bus, ctx.sessions)
    guard.time_zone = ZoneInfo(ctx.timezone or "UTC")
    guard.start()


def uninstall_guard() -> None:
    """Restore nanobot's methods and stop every guard. Safe to call again."""
    uninstall_patches()
    while GUARDS:
        GUARDS.popitem()[1].stop()
