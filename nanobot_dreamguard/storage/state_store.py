"""Reads and writes the state, and the cursor that goes with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace

from nanobot_dreamguard.event_log import LineWriter, format_exception, open_event_log
from nanobot_dreamguard.events import CursorReset, Error
from nanobot_dreamguard.files import read_or_none, write_atomic
from nanobot_dreamguard.history.batching import Position
from nanobot_dreamguard.history.records import (
    CURSOR,
    get_last_cursor,
    read_cursor,
)
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.storage.state import State
lazy from nanobot_dreamguard.history.summary import read_timestamps


class StateStore:
    """`state` is current only inside `acquire_lock`, and may be changed only there."""

    def __init__(
        self, paths: StatePaths, write_line: LineWriter = lambda level, line: None
    ) -> None:
        self.paths = paths
        self.log = open_event_log(paths.events, write_line)
        self.state = State()
        self._is_unsaved = False

    def read(self) -> State:
        """Raises ValueError if the state is damaged."""
        if self._is_unsaved:
            return self.state
        data = read_or_none(self.paths.state)
        return State() if data is None else State.model_validate_json(data)

    def load(self) -> None:
        try:
            self.state = self.read()
        except ValueError, OSError:
            copy_path = str(self.paths.quarantine_file(self.paths.state))
            self.log(
                Error(
                    message="state.json is damaged or of a newer version, and was set aside",
                    kept=copy_path,
                )
            )
            self.state = State()

    @contextmanager
    def acquire_lock(self, timeout_seconds: float = 0) -> Iterator[State]:
        """Raises `filelock.Timeout` while a Dream is running."""
        with self.paths.create_lock().acquire(timeout=timeout_seconds):
            self.load()
            yield self.state

    def write(self, state: State) -> None:
        write_atomic(self.paths.state, state.model_dump_json(indent=2).encode())
        self.state = state
        self._is_unsaved = False

    def save(self, state: State) -> None:
        """If the state cannot be written, it lasts at least as long as this process."""
        try:
            self.write(state)
        except OSError as error:
            if not self._is_unsaved:
                self.log(Error(message=f"cannot save the state ({format_exception(error)})"))
            self.state = state
            self._is_unsaved = True

    def get_position(self) -> Position:
        """The cursor file is authoritative. The state adds the offset within a long record."""
        cursor = read_cursor(self.paths.workspace)
        saved = self.state.position
        return saved if saved.cursor == cursor else Position(cursor=cursor)

    def move_cursor(self, position: Position) -> None:
        write_atomic(self.paths.workspace / CURSOR, str(position.cursor).encode())
        ranges = tuple(
            excluded for excluded in self.state.excluded_ranges if excluded[1] > position.cursor
        )
        self.save(replace(self.state, position=position, excluded_ranges=ranges))

    # Each of these keeps the cursor from hiding records, and takes the lock itself.

    def restore_empty_cursor(self, *, restored: bool) -> None:
        """Rewrite an empty cursor file. If `/dream-restore` emptied it, reset the position."""
        with self.acquire_lock() as state:
            if restored:
                self.write(replace(state, position=Position()))
            elif state.position.cursor:
                self.move_cursor(state.position)
                message = "the cursor file was empty and was restored"
                self.log.bind(cursor=state.position.cursor)(CursorReset(message=message, was=None))

    def reset_cursor_beyond(self, last_cursor: int) -> None:
        """Reset a cursor that is above `last_cursor` to the position in the state.

        If that is above `last_cursor` too, the processed records are unknown, so reset it to 0.
        """
        with self.acquire_lock() as state:
            previous_cursor = read_cursor(self.paths.workspace)
            position = state.position if state.position.cursor <= last_cursor else Position()
            self.move_cursor(position)
            message = "the cursor was beyond the last record and was set back"
            self.log.bind(cursor=position.cursor)(CursorReset(message=message, was=previous_cursor))

    def protect_backlog_while_disabled(self) -> bool:
        """Return True if nanobot, which skips all history when Dream is off, must keep the cursor.

        Records written while Dream is off are still skipped, as nanobot means them to be.
        """
        workspace = self.paths.workspace
        with self.acquire_lock() as state:
            if state.has_backlog:
                last_cursor = get_last_cursor(workspace, read_timestamps(workspace))
                ranges = state.excluded_ranges
                if state.disabled_at_cursor is not None and last_cursor > state.disabled_at_cursor:
                    ranges += ((state.disabled_at_cursor, last_cursor),)
                self.write(replace(state, excluded_ranges=ranges, disabled_at_cursor=last_cursor))
            return state.has_backlog
