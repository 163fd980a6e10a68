"""Gets a hint to the model without changing anything that the provider has already been sent."""

from collections.abc import Sequence
from functools import partial

from nanobot_dreamguard.integration.messages import (
    add_note,
    edit_messages,
    find_last_result,
    fit_note,
    get_text,
)
from nanobot_dreamguard.integration.middleware.base import AgentRun, Message, ModelCall


class HintWriter:
    def __init__(self, run: AgentRun) -> None:
        self._run = run
        self._unsent: tuple[Message, str] | None = None  # a tool result and its hint
        #: Each request prefix as nanobot builds it, and as it was sent.
        self._amendments: list[tuple[list[Message], list[Message]]] = []

    def add_hint(self, hint: str) -> None:
        """Append `hint` to the last tool result, or else to the prompt that continues a goal.

        A new user message would replace the task when nanobot 0.3.5 trims a full context.
        """
        messages = self._run.messages
        if result := find_last_result(messages):
            result.update(fit_note(result, hint, self._run.spec.max_tool_result_chars))
            self._unsent = result, hint
        elif messages[-1]["role"] == "user":
            messages[-1].update(add_note(messages[-1], hint))

    def restore_hints(self, call: ModelCall) -> ModelCall:
        """Put a hint back where nanobot withheld its tool result, or dropped it for a reused id.

        Every later request must repeat the amendment. That is possible only for Dream, whose
        transcript is never sent again after the run.
        """
        if self._run.memory is None or not (self._unsent or self._amendments):
            return call
        arguments = call.arguments
        messages = arguments["messages"]
        for built, sent in self._amendments:
            if messages[: len(built)] == built:
                messages = [*sent, *messages[len(built) :]]
        arguments = {**arguments, "messages": messages}
        if self._unsent and messages[-1]["role"] != "user":  # that would be a summary request
            arguments = edit_messages(arguments, partial(_restore_hint, *self._unsent))
            self._unsent = None
            if arguments["messages"] != messages:
                self._amendments.append((list(messages), arguments["messages"]))
        return ModelCall(arguments)


def _restore_hint(result: Message, hint: str, messages: Sequence[Message]) -> list[Message]:
    *earlier, last = messages
    if last["role"] == "tool" and hint not in get_text(last["content"]):
        return [*earlier, add_note(last, hint)]
    return [*messages, result] if last.get("tool_calls") else [*messages]
