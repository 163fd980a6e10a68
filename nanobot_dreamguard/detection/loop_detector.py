"""Counts the turns without progress, and decides when to hint and when to abort."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.detection.call_classifier import CallClassifier
from nanobot_dreamguard.detection.tool_calls import (
    CallClass,
    ClassifiedCall,
    Decision,
    ToolCall,
    ToolOperation,
)
from nanobot_dreamguard.settings import DEFAULT_MAX_IDLE_TURNS

_HINT_LEAD_TURNS = 2  # between the hint and the abort
_SLOW_TURN_SECONDS = 10
_SLOW_TURN_WEIGHT = 0.25
#: The share of `max_idle_turns` that a turn with only new calls takes off the idle turn count.
#: Without it, a cycle of old calls could go on for ever by adding a new one now and then.
_NEW_CALL_CREDIT = 0.4


@dataclass(slots=True)
class ClassifiedTurn:
    calls: list[ClassifiedCall]
    new_lines: list[Collection[int]]  # for each call
    weight_factor: float
    has_hint: bool = False

    @property
    def is_checkpoint(self) -> bool:
        return any(call.call_class.is_checkpoint for call in self.calls)

    @property
    def weight(self) -> float:
        """The weight of its best call. A wait does not excuse a repeat in the same turn."""
        weights = [
            call.call_class.weight for call in self.calls if call.call_class is not CallClass.WAIT
        ]
        return min(weights, default=0) * self.weight_factor


class LoopDetector:
    """Observes one run. Give it every turn that called tools, in order."""

    def __init__(self, max_idle_turns: int = DEFAULT_MAX_IDLE_TURNS) -> None:
        self.max_idle_turns = max_idle_turns
        self.last_turn: ClassifiedTurn | None = None
        self._classifier = CallClassifier()
        # These two cover the turns before `last_turn`, which can still be reclassified.
        self._idle_turns: list[ClassifiedTurn] = []  # since the last checkpoint
        self._idle_turn_count = 0.0
        self._follows_slow_turn = False

    def observe_turn(
        self, calls: Sequence[ToolCall], *, is_compacted: bool = False, is_overdue: bool = False
    ) -> Decision | None:
        """With `is_overdue`, the stall timeout is near, so the first idle turn gets the hint."""
        if self.last_turn:
            self._count_turn(self.last_turn)
        if is_compacted:
            self._classifier.record_compaction()
        classified, new_lines = zip(*map(self._classifier.classify_call, calls), strict=True)
        # Slow tools are probably a wait, and the turn after one checks what it waited for.
        is_slow = max(call.seconds for call in calls) >= _SLOW_TURN_SECONDS
        is_wait = is_slow or self._follows_slow_turn
        is_spawn = any(call.operation is ToolOperation.SPAWN for call in calls)
        weight_factor = _SLOW_TURN_WEIGHT if is_wait and not is_spawn else 1
        if is_compacted:  # the summary cost a second request
            weight_factor *= 2
        self._follows_slow_turn = is_slow
        self.last_turn = ClassifiedTurn(list(classified), list(new_lines), weight_factor)
        if self.last_turn.is_checkpoint:
            self._classifier.record_checkpoint()
        return self._decide_action(self.last_turn, is_overdue)

    def mark_withheld(self, indexes: Collection[int]) -> Decision | None:
        """Reclassify as failures the results of the last turn that never reached the model."""
        turn = self.last_turn
        assert turn is not None
        for index in indexes:
            call = turn.calls[index]
            if call.path is not None:
                self._classifier.reads.unmark_lines(call.path, turn.new_lines[index])
            turn.calls[index] = call._replace(call_class=CallClass.ERROR)
        return self._decide_action(turn, is_overdue=False)

    def list_looping_calls(self) -> list[ClassifiedCall]:
        """Return the calls since the last checkpoint, if they have led to a hint."""
        if self.last_turn is None or self.last_turn.is_checkpoint:
            return []
        turns = [*self._idle_turns, self.last_turn]
        has_hint = any(turn.has_hint for turn in turns)
        return [call for turn in turns for call in turn.calls] if has_hint else []

    def _count_turn(self, turn: ClassifiedTurn) -> None:
        classes = {call.call_class for call in turn.calls}
        if turn.is_checkpoint:
            has_new_state = CallClass.NEW in classes or CallClass.EDIT in classes
            credit = math.inf if has_new_state else _NEW_CALL_CREDIT * self.max_idle_turns
            self._idle_turn_count = max(self._idle_turn_count - credit, 0)
            self._idle_turns.clear()
        elif turn.weight:
            self._idle_turn_count += turn.weight
            self._idle_turns.append(turn)

    def _decide_action(self, turn: ClassifiedTurn, is_overdue: bool) -> Decision | None:
        if not turn.weight or turn.has_hint:
            return None
        turns = [*self._idle_turns, turn]
        idle_turn_count = round(self._idle_turn_count + turn.weight, 6)
        if any(earlier.has_hint for earlier in self._idle_turns):
            # After the hint, a turn that repeats an idle one counts twice.
            if turn.weight >= 1 and any(
                turn.calls == earlier.calls for earlier in self._idle_turns
            ):
                idle_turn_count += 1
            return (
                Decision(True, *_identify_pattern(turns))
                if idle_turn_count >= self.max_idle_turns
                else None
            )
        if is_overdue or idle_turn_count >= self.max_idle_turns - _HINT_LEAD_TURNS:
            turn.has_hint = True
            return Decision(False, *_identify_pattern(turns))
        return None


def _identify_pattern(turns: list[ClassifiedTurn]) -> tuple[Cause, ClassifiedCall]:
    """Return the commonest cause in these turns, and a call that shows it.

    For example, failed edits between rereads are an error streak. Rereads alone are a repeated
    call or a cycle.
    """
    calls = [call for turn in turns for call in turn.calls]
    causes = Counter(call.call_class.cause for call in calls if call.call_class.cause)
    for cause, call_count in causes.most_common(1):
        if call_count >= min(2, len(calls)):
            return cause, next(call for call in reversed(calls) if call.call_class.cause is cause)
    signatures = {
        frozenset((call.tool, call.path or call.key) for call in turn.calls) for turn in turns
    }
    return Cause.REPEATED_CALL if len(signatures) == 1 else Cause.CYCLE, calls[-1]
