"""Classifies each call against everything that the run has seen and done so far."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Hashable

from nanobot_dreamguard.detection.edit_history import EditHistory
from nanobot_dreamguard.detection.normalization import is_failure, normalize_tool_result
from nanobot_dreamguard.detection.read_tracker import ReadTracker
from nanobot_dreamguard.detection.tool_calls import (
    CallClass,
    ClassifiedCall,
    FileChange,
    ToolCall,
    ToolOperation,
)

#: What varies between failures of one kind: quoted text, paths and counters.
_ERROR_DETAIL = re.compile(r"'[^']*'|(?<!\S)\S*[/.]\w\S*|\d+")
_LONG_RESULT_CHARS = 200  # different calls rightly share a shorter result, such as "OK"
_encode_arguments = json.JSONEncoder(sort_keys=True, default=str).encode


class CallClassifier:
    def __init__(self) -> None:
        self.reads = ReadTracker()
        self._edit_histories: defaultdict[str, EditHistory] = defaultdict(EditHistory)
        self._results: set[Hashable] = set()
        self._errors: set[Hashable] = set()  # since the last checkpoint
        self._compacted_results: set[Hashable] = set()
        self._refreshed_results: set[Hashable] = set()  # since the last checkpoint
        #: By tool and arguments. Most calls never recur, so the first result is normalized late.
        self._first_calls: dict[int, ToolCall | None] = {}

    def classify_call(self, call: ToolCall) -> tuple[ClassifiedCall, Collection[int]]:
        """Return the classified call and, for a read, the lines that are new to the model."""
        path = call.path
        key = None
        new_lines: Collection[int] = ()
        is_file_call = call.operation not in (
            ToolOperation.OTHER,
            ToolOperation.WAIT,
            ToolOperation.SPAWN,
        )
        if call.error and is_file_call:
            call_class, key = self._classify_failure(call)
        elif path is None:
            call_class, key = self._classify_opaque_call(call)
        elif call.lines:
            call_class, new_lines = self.reads.classify_read(path, call)
            key = call.lines.start
        elif call.operation is ToolOperation.READ:
            call_class = self._classify_key(
                (path, hash(call.result)), CallClass.NEW, CallClass.SEEN
            )
        elif call.operation is ToolOperation.DRY_RUN:
            call_class = self._classify_key(
                _hash_arguments(call), CallClass.PREVIEW, CallClass.NO_OP
            )
        else:
            classes = [
                (self._classify_change(call, change), change.path) for change in call.changes
            ]
            call_class, path = min(
                classes, key=lambda pair: pair[0].weight, default=(CallClass.NO_OP, path)
            )
        if call.call_class and not call_class.weight:
            call_class = call.call_class
        return ClassifiedCall(
            call.tool, path, call_class, key, call.label, call.operation
        ), new_lines

    def record_checkpoint(self) -> None:
        self._errors.clear()
        self._refreshed_results.clear()
        self.reads.record_checkpoint()

    def record_compaction(self) -> None:
        self.reads.record_compaction()
        for call_key in self._first_calls:
            self._normalize_first_call(call_key)
        self._compacted_results = self._results - self._refreshed_results

    def _classify_key(self, key: Hashable, if_new: CallClass, if_seen: CallClass) -> CallClass:
        if key in self._compacted_results:
            self._compacted_results.remove(key)
            self._refreshed_results.add(key)
            return CallClass.REFRESH
        call_class = if_seen if key in self._results else if_new
        self._results.add(key)
        return call_class

    def _classify_opaque_call(self, call: ToolCall) -> tuple[CallClass, int | None]:
        """A tool that we do not know may poll or have side effects, so only repeats are idle."""
        if call.operation is ToolOperation.WAIT and not call.error:
            return CallClass.WAIT, None
        call_key = _hash_arguments(call)
        if call.operation is ToolOperation.SPAWN and not call.error:
            return self._classify_key(call_key, CallClass.NEW_CALL, CallClass.RESPAWN), call_key
        is_new_call = call_key not in self._first_calls
        call_class = CallClass.NEW_CALL if is_new_call else CallClass.NEW
        result_key = hash((call.tool, call.result))
        if call.error or len(call.result) > _LONG_RESULT_CHARS:
            call_class = self._classify_key(result_key, call_class, CallClass.ECHO)
        if call_class is CallClass.ECHO and _has_failed(call):
            call_class = CallClass.ERROR
        key = result_key if call_class is CallClass.ERROR else call_key
        if is_new_call:
            self._first_calls[call_key] = call
            return call_class, key
        self._normalize_first_call(call_key)
        if_seen = CallClass.ERROR if _has_failed(call) else CallClass.SEEN
        return self._classify_key(_hash_outcome(call_key, call), call_class, if_seen), key

    def _normalize_first_call(self, call_key: int) -> None:
        if call := self._first_calls[call_key]:
            self._results.add(_hash_outcome(call_key, call))
            self._first_calls[call_key] = None

    def _classify_failure(self, call: ToolCall) -> tuple[CallClass, int]:
        error_kind = _ERROR_DETAIL.sub("", call.result[:300].partition("\n")[0])[:40]
        key = hash((call.tool, call.path, error_kind))
        if_new = CallClass.MISSING if call.is_missing else CallClass.NEW_ERROR
        call_class = CallClass.ERROR if key in self._errors else if_new
        self._errors.add(key)
        if call.path and call.operation is not ToolOperation.READ:
            self.reads.record_failed_write(call.path)
        return call_class, key

    def _classify_change(self, call: ToolCall, change: FileChange) -> CallClass:
        call_class = self._edit_histories[change.path].classify_write(change.before, change.after)
        if call_class is CallClass.EDIT and not call.call_class:
            self.reads.record_edit(change.path)
        else:  # reading the lines that an idle write added is no progress either
            old_line_count = len(change.before.splitlines())
            new_line_count = len(change.after.splitlines())
            self.reads.mark_lines_read(change.path, range(old_line_count + 1, new_line_count + 1))
        return call_class


def _has_failed(call: ToolCall) -> bool:
    return call.error or is_failure(call.result)


def _hash_arguments(call: ToolCall) -> int:
    return hash((call.tool, _encode_arguments(call.args)))


def _hash_outcome(call_key: int, call: ToolCall) -> int:
    return hash((call_key, normalize_tool_result(call.result, is_failure=_has_failed(call))))
