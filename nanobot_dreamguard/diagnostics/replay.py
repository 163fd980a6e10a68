"""Runs recorded calls through the detector.

A recording lacks the files, so their text is pieced together from the reads and the edits.
"""

import posixpath
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from nanobot_dreamguard.detection.loop_detector import LoopDetector
from nanobot_dreamguard.detection.tool_calls import Decision, FileChange, ToolCall, ToolOperation
from nanobot_dreamguard.integration.commands import CommandTracker
from nanobot_dreamguard.integration.dialect import END_OF_FILE, NUMBERED_LINE, describe_call
from nanobot_dreamguard.settings import DEFAULT_MAX_IDLE_TURNS

MAX_PROCESSED_CHARS = 200_000_000  # each edit of a run adds the length of its file


class RunTooLargeError(ValueError):
    """Replaying the run would take too long."""


class StopPoint(NamedTuple):
    """Where the guard would have aborted. Turns and calls count from 1."""

    decision: Decision
    turn: int
    call: int


def replay_turns(
    turns: Sequence[Sequence[ToolCall]],
    workspace: str = "/",
    max_idle_turns: int = DEFAULT_MAX_IDLE_TURNS,
) -> StopPoint | None:
    # The first pass collects text that was replaced without a read, as the initial content.
    first_pass = _FileReconstructor(workspace, {})
    for call in chain.from_iterable(turns):
        first_pass.annotate_call(call)
    detector = LoopDetector(max_idle_turns)
    files = _FileReconstructor(workspace, first_pass.unread)
    call_count = 0
    for number, turn in enumerate(turns, 1):
        call_count += len(turn)
        decision = detector.observe_turn([files.annotate_call(call) for call in turn])
        if decision and decision.should_abort:
            return StopPoint(decision, number, call_count)
    return None


class _FileReconstructor:
    def __init__(self, workspace: str, text: dict[str, str]) -> None:
        self._root = workspace.replace("\\", "/").rstrip("/") + "/"
        self._text = text
        self.unread: dict[str, str] = {}
        self._processed_chars = 0
        self._commands = CommandTracker()

    def annotate_call(self, call: ToolCall) -> ToolCall:
        """Return `call` with the file changes that follow from its arguments."""
        call = self._commands.unwrap_call(describe_call(call, self._normalize_path))
        if call.error or call.path is None:
            return call
        if call.lines.start == 1 and not call.is_elided:
            if END_OF_FILE in call.result or not self._text.get(call.path):
                lines = NUMBERED_LINE.findall(call.result)
                self._text[call.path] = "".join(f"{text}\n" for _, text in lines)
        before: dict[str, str] = {}
        for edit in call.edits if call.operation is ToolOperation.WRITE else ():
            path = self._normalize_path(edit.path)
            known_text = self._text.get(path, "")
            match_count = known_text.count(edit.old) if edit.old and edit.replaces_all else 0
            self._processed_chars += len(known_text) + match_count * len(edit.new)
            if self._processed_chars > MAX_PROCESSED_CHARS:
                raise RunTooLargeError(
                    f"its edits go through over {MAX_PROCESSED_CHARS // 10**6} MB of text"
                )
            text, self._text[path] = edit.apply_to(known_text)
            self.unread[path] = self.unread.get(path, "") + text[len(known_text) :]
            before.setdefault(path, text)
        return call._replace(
            changes=[FileChange(p, text, self._text[p]) for p, text in before.items()]
        )

    def _normalize_path(self, path: str) -> str:
        """Return the canonical form of `path`, relative to the workspace if it is inside."""
        name = path.strip().replace("\\", "/")
        full = name if name.startswith(self._root) else posixpath.join(self._root, name)  # or C:/
        return posixpath.normpath(full).removeprefix(self._root)
