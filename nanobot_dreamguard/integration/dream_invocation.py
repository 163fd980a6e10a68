"""One call of nanobot's Dream job, from building its prompt to committing the memory."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from filelock import Timeout

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.events import Error
from nanobot_dreamguard.history.records import get_last_cursor, read_cursor
from nanobot_dreamguard.history.summary import read_timestamps
from nanobot_dreamguard.integration.context import CURRENT_DREAM
from nanobot_dreamguard.integration.guard import Guard
from nanobot_dreamguard.integration.internal_errors import capture_internal_errors
from nanobot_dreamguard.integration.results import build_dream_reply
from nanobot_dreamguard.worker import run_in_worker
lazy from nanobot_dreamguard.integration import dream_adapter

#: nanobot's prompt and the cursor of the last record in it, or None when nothing is pending.
type DreamPrompt = tuple[str, int] | None


@dataclass
class DreamInvocation:
    guard: Guard
    is_manual: bool = False
    prompt: str | None = None
    start_cursor: int = 0
    target_cursor: int = 0
    is_cursor_written: bool = False  # by us, atomically
    is_busy: bool = False  # another process holds the lock

    @property
    def has_open_transaction(self) -> bool:
        return self.is_busy or self.guard.paths.undo_log.is_file()

    def build_prompt(self, build_original: Callable[[], DreamPrompt]) -> DreamPrompt:
        """Call nanobot's builder, and find the records that it would miss."""
        guard = self.guard
        is_enforcing = guard.settings.is_enforcing
        with capture_internal_errors("the start of a Dream", guard.log):
            if not self.is_manual:  # also while disabled, so that Dream never looks overdue
                with suppress(OSError):
                    guard.paths.last_tick.touch(mode=0o600)
            guard.recover_workspace()
            guard.paths.remove_expired_copies()
            if is_enforcing and not guard.supervisor.migrate_data():
                return None
        if not guard.settings.enabled:
            return build_original()
        self.start_cursor = read_cursor(guard.workspace)
        try:
            built = build_original()
        except UnicodeDecodeError:  # one torn character in the history would block Dream for ever
            if not is_enforcing:
                raise
            built = None
        with capture_internal_errors("an idle Dream", guard.log), suppress(Timeout):
            if built is None and is_enforcing:
                cursors = read_timestamps(guard.workspace)
                last_cursor = get_last_cursor(guard.workspace, cursors)
                if self.start_cursor > last_cursor:
                    guard.store.reset_cursor_beyond(last_cursor)
                    return self.build_prompt(build_original)
                if max(cursors, default=0) > self.start_cursor:
                    built = "", max(cursors)
            if built is None:
                self._send_ping()
        if built:
            self.prompt, self.target_cursor = built
        return built

    async def run_dream(self, process_direct: Any, arguments: dict[str, Any]) -> Any:
        """Replace nanobot's `process_direct(**arguments)` with a guarded run."""
        reply: Any = build_dream_reply(Cause.INTERNAL_ERROR)
        with capture_internal_errors("a Dream run", self.guard.log):
            is_enforcing = self.guard.settings.is_enforcing
            # On the event loop, the first import of Dream's modules would delay chat.
            await run_in_worker(import_module, f"{__package__}.dream_adapter")
            reply, cause = await dream_adapter.DreamAdapter(
                self, process_direct, arguments
            ).run_dream()
            self.is_cursor_written = is_enforcing
            self.is_busy = cause is Cause.BUSY
            self._send_ping()
        if isinstance(reply, Exception):  # nanobot's own, in observe mode
            raise reply
        return reply

    def _send_ping(self) -> None:
        guard = self.guard
        if guard.settings.ping_url and not self.is_manual:
            guard.pinger.ping_if_healthy(
                guard.settings.ping_url.get_secret_value(), guard.supervisor.is_healthy
            )


def begin_invocation(guard: Guard | None) -> DreamInvocation | None:
    """Continue the invocation that `/dream` announced, or else start a scheduled one."""
    announced = CURRENT_DREAM.get()
    CURRENT_DREAM.set(None)
    if guard is None:
        return None
    guard.refresh_settings()
    invocation = DreamInvocation(guard, is_manual=bool(announced and announced.is_manual))
    CURRENT_DREAM.set(invocation)
    return invocation


def match_invocation(guard: Guard, prompt: str) -> DreamInvocation | None:
    """Return the invocation that built `prompt`, or None if this Dream runs unguarded."""
    if not guard.settings.enabled:
        return None
    invocation = CURRENT_DREAM.get()
    if invocation and invocation.prompt == prompt:
        return invocation
    guard.log(Error(message="Dream is unguarded: its prompt did not come from build_dream_prompt"))
    return None


def is_cursor_protected(guard: Guard | None) -> bool:
    """nanobot's cursor write is not atomic and, outside a Dream, it skips waiting records."""
    if invocation := CURRENT_DREAM.get():
        return invocation.is_cursor_written
    with suppress(Timeout):
        return bool(
            guard and guard.settings.is_enforcing and guard.store.protect_backlog_while_disabled()
        )
    return False
