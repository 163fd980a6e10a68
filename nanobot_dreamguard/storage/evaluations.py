"""The results of model evaluations, which are the only source of trust."""

from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum, auto
from typing import Literal

from pydantic import BaseModel, ValidationError

from nanobot_dreamguard.files import append_line, read_or_none
from nanobot_dreamguard.json_lines import parse_json_lines
from nanobot_dreamguard.storage.paths import StatePaths
from nanobot_dreamguard.times import DAY_SECONDS
lazy from nanobot_dreamguard.pricing import Spend

_RENEWAL_SECONDS = 30 * DAY_SECONDS


class EvaluationOutcome(StrEnum):
    PASSED = auto()
    FAILED = auto()
    UNFINISHED = auto()  # an outage or a timeout, which is no verdict on the model


class ModelEvaluation(BaseModel, frozen=True, defer_build=True):
    v: Literal[1] = 1
    time: datetime
    model: str
    outcome: EvaluationOutcome
    requests: int | None = None
    tokens: int | None = None
    cost: float | None = None  # US dollars


@dataclass(frozen=True)
class Trust:
    """What the evaluations of one model amount to."""

    evaluations: Sequence[ModelEvaluation]  # oldest first

    @property
    def verdicts(self) -> list[ModelEvaluation]:
        return [
            item for item in self.evaluations if item.outcome is not EvaluationOutcome.UNFINISHED
        ]

    @property
    def is_trusted(self) -> bool:
        """One pass is enough at first. After a failure it takes two in a row."""
        return {item.outcome for item in self.verdicts[-2:]} == {EvaluationOutcome.PASSED}

    @property
    def passed_at(self) -> float:
        """The time of the pass that makes the model trusted, or 0."""
        return self.verdicts[-1].time.timestamp() if self.is_trusted else 0

    def is_evaluation_due(self, now: float) -> bool:
        if self.evaluations and 0 <= now - self.evaluations[-1].time.timestamp() < DAY_SECONDS:
            return False
        return not self.is_trusted or now - self.passed_at > _RENEWAL_SECONDS


def read_trust(paths: StatePaths, model: str) -> Trust:
    evaluations = []
    for record in parse_json_lines(read_or_none(paths.evaluations) or b""):
        if record.get("model") == model:
            with suppress(ValidationError):
                evaluations.append(ModelEvaluation.model_validate(record))
    return Trust(evaluations)


def record_evaluation(
    paths: StatePaths, model: str, outcome: EvaluationOutcome, spend: Spend | None = None
) -> None:
    evaluation = ModelEvaluation(time=datetime.now(UTC), model=model, outcome=outcome)
    if spend:
        evaluation = replace(
            evaluation, requests=spend.requests, tokens=spend.tokens, cost=spend.cost
        )
    append_line(paths.evaluations, evaluation.model_dump_json(exclude_none=True))
