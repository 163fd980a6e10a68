"""Why an attempt or a run ended, or never began: each cause with its category, outcome and text."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Category(Enum):
    MODEL = auto()  # it counts against the model, which is retried and whose circuit may open
    UNTRUSTED = auto()  # the result needs trust, and the model has not passed the evaluation
    EXTERNAL = auto()  # a failure that says nothing about the model
    INTERRUPTED = auto()  # neither a failure nor a success
    NOT_ATTEMPTED = auto()  # the model was not asked about these records


_OUTCOMES = frozendict(
    {
        Category.MODEL: "failed",
        Category.UNTRUSTED: "waiting",
        Category.EXTERNAL: "failed",
        Category.INTERRUPTED: "stopped",
        Category.NOT_ATTEMPTED: "waiting",
    }
)
_MODEL, _UNTRUSTED, _EXTERNAL, _INTERRUPTED, _NOT_ATTEMPTED = Category


class Cause(StrEnum):
    category: Category
    text: str
    outcome: str  # of a Dream run that ends with this cause and has saved no batch

    def __new__(
        cls, value: str, category: Category = _MODEL, text: str = "", outcome: str = ""
    ) -> Cause:
        cause = str.__new__(cls, value)
        cause._value_ = value
        cause.category = category
        cause.text = text
        cause.outcome = outcome or _OUTCOMES[category]
        return cause

    # The guard aborted the attempt.
    REPEATED_CALL = "repeated_call", _MODEL, "the model kept repeating one call"
    CYCLE = "cycle", _MODEL, "the model kept cycling through the same calls"
    NO_OP_EDITS = "no_op_edits", _MODEL, "the model kept making edits that change nothing"
    ERROR_STREAK = "error_streak", _MODEL, "the model's calls kept failing"
    CHURN = "churn", _MODEL, "the model kept rewriting its own text"
    OVERREACH = "overreach", _MODEL, "the model added or read far more than its history calls for"
    REPETITIVE_REPLY = "repetitive_reply", _MODEL, "the model's reply kept repeating itself"
    STALLED_CHECKPOINT = "stalled_checkpoint", _MODEL, "the model made no progress for too long"
    BUDGET = "budget", _MODEL, "the budget ran out"

    # nanobot called it completed, but a postcondition does not hold.
    UNREAD = "unread", _MODEL, "the model did not read all of its records"
    REFUSED = "refused", _MODEL, "the model's writes failed or were refused"
    CUT_OFF = "cut_off", _MODEL, "the reply was cut off with nothing saved"
    GAVE_UP = "gave_up", _MODEL, "the model gave up with nothing saved"
    UNKNOWN_ENDING = "unknown_ending", _MODEL, "the provider ended the reply early"

    # nanobot or the provider ended it.
    ITERATION_CAP = "iteration_cap", _MODEL, "it reached nanobot's maxToolIterations"
    CONTEXT_OVERFLOW = "context_overflow", _MODEL, "it did not fit the model's context window"
    PROMPT_CUT = "prompt_cut", _MODEL, "the model's server cut the prompt short"
    REJECTED = "rejected", _MODEL, "the provider rejects this request, though it takes a small one"

    NOTHING_SAVED = "nothing_saved", _UNTRUSTED, "the model changed nothing, and is not trusted"
    ERASED = "erased", _UNTRUSTED, "the model dropped notes, and is not trusted"

    PROVIDER_ERROR = "provider_error", _EXTERNAL, "the model provider returned an error"
    UNVERIFIED = "unverified", _EXTERNAL, "the evaluation of the model could not finish"
    STORAGE_ERROR = (
        "storage_error",
        _EXTERNAL,
        "memory, the undo log or the cursor could not be written",
    )
    NOT_UTF8 = "not_utf8", _EXTERNAL, "a memory file is not UTF-8 text"
    TOO_LARGE = "too_large", _EXTERNAL, "the history, a record or a memory file is too large"
    INTERNAL_ERROR = "internal_error", _EXTERNAL, "an unexpected error occurred"
    CRASHED = "crashed", _EXTERNAL, "the process died", "crashed"

    DAILY_BUDGET = "daily_budget", _INTERRUPTED, "the daily budget is spent"
    STOPPED = "stopped", _INTERRUPTED, "an operator stopped it"
    CANCELLED = "cancelled", _INTERRUPTED, "nanobot shut down", "cancelled"

    RESTING = "resting", _NOT_ATTEMPTED, "the model is resting"
    NO_NEW_RECORD = "no_new_record", _NOT_ATTEMPTED, "the model has been offered these records"
    BUSY = "busy", _NOT_ATTEMPTED, "another Dream is busy with this history", "deferred"
    OUT_OF_TURN = "out_of_turn", _NOT_ATTEMPTED, "it only probed the model with later records"


def has_category(cause: Cause | None, *categories: Category) -> bool:
    return cause is not None and cause.category in categories


class ProviderErrorKind(StrEnum):
    BAD_KEY = auto()
    EMPTY_BALANCE = auto()
    RATE_LIMIT = auto()
    OUTAGE = auto()
    OTHER = auto()


@dataclass(frozen=True)
class ProviderFailure:
    """What may be shown of a provider's error. Its text could quote the request."""

    kind: ProviderErrorKind
    status_code: int | None = None

    @property
    def text(self) -> str:
        kind = self.kind.replace("_", " ")
        return f"HTTP {self.status_code}, {kind}" if self.status_code else kind
