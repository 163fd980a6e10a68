"""Tracks which lines of each file the model has seen, and classifies reads by that."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import count

from nanobot_dreamguard.detection.tool_calls import CallClass, ToolCall


class ReadTracker:
    """A sequence number orders reads, edits, failed writes and compactions."""

    def __init__(self) -> None:
        self._sequence = count(1)
        self._read_at: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by path and line
        self._failed_write_at: dict[str, int] = {}
        self._compacted_at = 0
        self._edited_at = 0
        self._refreshed_lines: set[tuple[str, int]] = set()  # since the last checkpoint

    def classify_read(self, path: str, call: ToolCall) -> tuple[CallClass, Collection[int]]:
        """Return the class of a successful read, and the lines that are new to the model."""
        read_at = self._read_at[path]
        lines = read_at.keys() & call.lines if call.is_elided else call.lines
        new_lines = [line for line in lines if line not in read_at]
        call_class = CallClass.NEW if new_lines else self._classify_reread(path, lines)
        self.mark_lines_read(path, lines)
        return call_class, new_lines

    def mark_lines_read(self, path: str, lines: Iterable[int]) -> None:
        self._read_at[path].update(dict.fromkeys(lines, next(self._sequence)))

    def unmark_lines(self, path: str, lines: Iterable[int]) -> None:
        """For `lines` that never reached the model after all."""
        for line in lines:
            self._read_at[path].pop(line, None)

    def record_compaction(self) -> None:
        self._compacted_at = next(self._sequence)

    def record_checkpoint(self) -> None:
        """Between two checkpoints, a line that compaction removed is free to reread only once."""
        self._refreshed_lines.clear()

    def record_edit(self, path: str) -> None:
        """Reading `path` is now progress, and reading any other file is a recheck."""
        self._read_at.pop(path, None)
        self._edited_at = next(self._sequence)

    def record_failed_write(self, path: str) -> None:
        """Reading `path` is now a recheck."""
        self._failed_write_at[path] = next(self._sequence)

    def _classify_reread(self, path: str, lines: Collection[int]) -> CallClass:
        read_at = self._read_at[path]
        compacted_lines = {(path, line) for line in lines if read_at[line] < self._compacted_at}
        if not compacted_lines <= self._refreshed_lines:
            self._refreshed_lines |= compacted_lines
            return CallClass.REFRESH
        changed_at = max(self._edited_at, self._failed_write_at.get(path, 0))
        is_recheck = any(read_at[line] < changed_at for line in lines)
        return CallClass.RECHECK if is_recheck else CallClass.SEEN
