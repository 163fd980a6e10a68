"""Decides whether a model is trusted, and evaluates it when that is not known."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.dream.attempt import Attempt
from nanobot_dreamguard.event_log import EventLog
from nanobot_dreamguard.events import Evaluated
from nanobot_dreamguard.pricing import Spend
from nanobot_dreamguard.storage.evaluations import EvaluationOutcome, read_trust, record_evaluation
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.worker import run_in_worker

_RESULTS = frozendict(passed="passed", failed="failed", unfinished="could not finish")

#: Evaluates the model with this name, which answered in this attempt.
type Evaluate = Callable[[str, Attempt], Awaitable[tuple[EvaluationOutcome, Spend]]]


@dataclass(frozen=True)
class TrustVerifier:
    paths: StatePaths
    evaluate_model: Evaluate
    find_interruption: Callable[[], Cause | None]  # why no further request may be made
    log: EventLog

    async def verify_models(self, attempt: Attempt, untrusted_cause: Cause) -> Cause | None:
        """Return None if every model that answered in `attempt` is trusted."""
        for model in attempt.answering_models:
            trust = read_trust(self.paths, model)
            if trust.is_evaluation_due(time.time()) and not self.find_interruption():
                await self._run_evaluation(model, attempt)
                trust = read_trust(self.paths, model)
            if not trust.is_trusted:
                if interruption := self.find_interruption():
                    return interruption
                return untrusted_cause if trust.verdicts else Cause.UNVERIFIED
        return None if attempt.answering_models else Cause.INTERNAL_ERROR

    async def _run_evaluation(self, model: str, attempt: Attempt) -> None:
        started_at = time.monotonic()
        outcome, spend = await self.evaluate_model(model, attempt)
        seconds = round(time.monotonic() - started_at, 1)
        message = f"the evaluation of the model {_RESULTS[outcome]}: {spend.format_totals()}"
        event = Evaluated(
            message=message, outcome=outcome, requests=spend.requests, cost=spend.cost
        )
        self.log.bind(model=model, tokens=spend.tokens, seconds=seconds)(event)
        await run_in_worker(record_evaluation, self.paths, model, outcome, spend)
