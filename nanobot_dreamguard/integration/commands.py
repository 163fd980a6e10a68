"""Turns nanobot's `exec` and `exec_session` calls into one call for each finished command."""

import re
from typing import NamedTuple

from nanobot_dreamguard.detection.tool_calls import CallClass, ToolCall, ToolOperation

_SESSION_ID = re.compile(r"^Process (?:running|stopping)\. session_id: (\S+)$", re.MULTILINE)
_ELAPSED = re.compile(r"^Elapsed: (\d{1,9}(?:\.\d+)?)s$", re.MULTILINE)
#: The lines that nanobot adds, which depend on when the command was polled.
_WRAPPING = (
    "Elapsed: ",
    "Process running. session_id: ",
    "Process stopping. session_id: ",
    "Runtime remaining: ",
    "Output silent for ",
    "Initial wait ended; ",
    "Wait timed out after ",
    "Wait target not observed: ",
    "STDERR:",
)


class _Command(NamedTuple):
    call: ToolCall  # that started it
    output_lines: list[str]


class CommandTracker:
    def __init__(self) -> None:
        self._running: dict[str, _Command] = {}  # by session id

    def unwrap_call(self, call: ToolCall) -> ToolCall:
        """Return a wait while the command runs, and then its `exec` call with all the output."""
        if call.tool not in ("exec", "exec_session") or not isinstance(call.args, dict):
            return call
        command = self._running.pop(str(call.args.get("session_id")), None)
        if command is None:
            if call.tool != "exec":
                return call
            command = _Command(call, [])
        lines = [
            line for line in call.result.splitlines() if line and not line.startswith(_WRAPPING)
        ]
        command.output_lines.extend(lines)
        footer = call.result[-1000:]
        if session_ids := _SESSION_ID.findall(footer):
            return self._track_running(session_ids[-1], command, call, lines)
        seconds = max([call.seconds, *map(float, _ELAPSED.findall(footer)[-1:])])
        output = "\n".join(command.output_lines)
        return command.call._replace(result=output, error=call.error, seconds=seconds)

    def _track_running(
        self, session_id: str, command: _Command, call: ToolCall, new_lines: list[str]
    ) -> ToolCall:
        is_restart = call.tool == "exec" and any(
            other.call.args == call.args for other in self._running.values()
        )
        self._running[session_id] = command
        if is_restart:  # it started the command again, and never waited for the first
            return call._replace(result="", call_class=CallClass.SEEN)
        if isinstance(call.args, dict) and call.args.get("input"):
            return call._replace(result="\n".join(new_lines), operation=ToolOperation.OTHER)
        return call._replace(operation=ToolOperation.WAIT)
