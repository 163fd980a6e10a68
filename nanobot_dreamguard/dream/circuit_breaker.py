"""The circuit breaker of one model. Docs and events call an open circuit "resting".

closed     Every run asks the model.
open       No scheduled run asks it, for a day.
half-open  The next run asks it once. A commit closes the circuit, and a failure opens it again.
"""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from enum import Enum, auto

from nanobot_dreamguard.causes import Category, Cause, has_category
from nanobot_dreamguard.storage.state import ModelState, State
from nanobot_dreamguard.times import DAY_SECONDS

_MAX_FAILED_RUNS = 2
_MAX_UNTRUSTED_RUNS = 3


class CircuitState(Enum):
    CLOSED = auto()
    OPEN = auto()
    HALF_OPEN = auto()


@dataclass(frozen=True)
class CircuitBreaker:
    """Each transition returns the model's new state. Nothing else writes these fields."""

    model: ModelState

    @property
    def is_closed(self) -> bool:
        model = self.model
        return (
            model.failed_run_count < _MAX_FAILED_RUNS
            and model.untrusted_run_count < _MAX_UNTRUSTED_RUNS
        )

    def get_state(self, now: float) -> CircuitState:
        if self.is_closed:
            return CircuitState.CLOSED
        is_open = 0 <= now - self.model.tried_at < DAY_SECONDS
        return CircuitState.OPEN if is_open else CircuitState.HALF_OPEN

    def allows_run(self, now: float, oldest_cursor: int, newest_cursor: int) -> bool:
        """The cursors are those of the pending records."""
        model = self.model
        state = self.get_state(now)
        if state is CircuitState.OPEN:
            # If it has saved before and failed on one record alone, newer records can test that.
            return (
                bool(model.saved_at) and model.last_offered_cursor == oldest_cursor < newest_cursor
            )
        if state is CircuitState.CLOSED and has_category(model.cause, Category.UNTRUSTED):
            return not model.tried_at or model.last_offered_cursor != newest_cursor
        return True

    def close(self) -> ModelState:
        return replace(
            self.model, failed_run_count=0, untrusted_run_count=0, cause=None, tried_at=0
        )

    def force_half_open(self) -> ModelState:
        """Have the next run ask the model, whatever its state."""
        return replace(self.model, tried_at=0)

    def record_failed_attempt(self, cause: Cause) -> ModelState:
        return replace(self.model, cause=cause)

    def record_run(
        self, now: float, newest_cursor: int | None, *, has_committed: bool
    ) -> ModelState:
        """Count a run that asked the model, by the cause of its last attempt."""
        model = replace(self.model, last_offered_cursor=newest_cursor, tried_at=now)
        if has_category(model.cause, Category.UNTRUSTED):
            failed_run_count = 0 if self.is_closed else model.failed_run_count
            untrusted_run_count = model.untrusted_run_count + 1
        elif model.cause and not has_committed:
            failed_run_count = model.failed_run_count + 1
            untrusted_run_count = model.untrusted_run_count
        else:
            return model
        return replace(
            model, failed_run_count=failed_run_count, untrusted_run_count=untrusted_run_count
        )


def are_all_tripped(state: State) -> bool:
    """Return whether no model has a closed circuit."""
    return not any(
        CircuitBreaker(state.get_model(role)).is_closed for role in state.available_roles
    )


def update_breakers(state: State, transition: Callable[[CircuitBreaker], ModelState]) -> State:
    """Apply `transition`, such as `CircuitBreaker.close`, to every model."""
    for role in state.available_roles:
        state = state.with_model(role, transition(CircuitBreaker(state.get_model(role))))
    return state
