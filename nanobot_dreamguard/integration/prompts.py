"""The text that the guard sends to a model: hints, refusals, and the prompt for a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from nanobot.utils.prompt_templates import render_template

from nanobot_dreamguard.detection.tool_calls import CallClass, ClassifiedCall
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.integration.dialect import (
    HISTORY_HEADING,
    RANGE_TEMPLATE,
    READ_TOOL,
    READS_HISTORY,
    WRITE_TOOLS,
)
lazy from nanobot_dreamguard.dream.result import AttemptPlan
lazy from nanobot_dreamguard.memory.write_validator import Violation

HINT_PREFIX = "[dreamguard]"
ABORT_NOTE = f"{HINT_PREFIX} aborted: "  # with the cause, the last message of a saved transcript
REPLY = "(reply)"  # stands for the tool in a turn that called none

_ANY_NEXT_STEP = (
    "use what you already have and try a different approach. If there is none, reply with what "
    "you found and what is in the way, and call no tool."
)
_REWORDING = "You keep rewording the same passage of {path}. Leave it as it is."
_REPEATED = frozendict(
    {
        CallClass.NO_OP: "Your edits to {path} changed nothing.",
        CallClass.PREVIEW: "Your dry runs on {path} save nothing.",
        CallClass.DUPLICATE: "You keep adding lines that {path} already has.",
        CallClass.REVERT: "You keep changing {path} back and forth. Leave that text as it is.",
        CallClass.REWRITE: _REWORDING,
        CallClass.CHURN: _REWORDING,
        CallClass.RESPAWN: "You keep starting the same subagent.",
        CallClass.EXCESS: "You have added or read far more than this task calls for.",
    }
)

# A specific next step works where general advice does not. It never names `write_file`: weak
# models then overwrite the whole memory file.
_FINISH = "reply with a short summary and call no tool."
_SAVE = (
    "take one lasting fact from the conversation history that is not saved yet and append it: "
    'apply_patch with {"edits": [{"path": "memory/MEMORY.md", "action": "add", '
    f'"new_text": "- <the fact>"}}]}}. If every fact is saved, {_FINISH}'
)
_APPEND = 'To save a fact, use apply_patch with action "add" and only the new lines.'
_VIOLATIONS = frozendict(
    drops_most="it would erase over four fifths of the file's notes. If you mean to do that, "
    f"send the same call again. {_APPEND}",
    elision=f"it has a placeholder where notes were, which would erase them. {_APPEND}",
    repeats=f"it adds a second copy of the file's notes. {_APPEND}",
    repeated_phrase="one line repeats a phrase over and over. Write each fact once.",
    line_numbers=f'it has line numbers such as "12| ", which only read_file shows. {_APPEND}',
    escaped_breaks='it has a literal "\\n" where a line should end. Use real line breaks.',
    raw_history=f"it has raw history JSON. Write each lasting fact as one plain line. {_APPEND}",
    broken_skill='a SKILL.md must begin with YAML front matter: a line "---", "name: <directory '
    'name>", "description: <when to use it>" and another "---". If the description has a colon, '
    "put it in double quotes.",
    floods="it adds far more than this history holds. Save each lasting fact once, as one line.",
)
_NO_READ_TOOL = (
    "## Files\nThere is no read tool in this run, and no need to verify your edits. The records "
    "and the files that you need are in this prompt. To change a file that is not shown, append "
    "to it with apply_patch. Decide now: make your edits, then reply with a short summary."
)


def format_hint(call: ClassifiedCall, advice: str | None = None) -> str:
    if call.call_class in _REPEATED:
        repeated = _REPEATED[call.call_class].format(path=call.path)
    elif call.call_class in (CallClass.ERROR, CallClass.NEW_ERROR, CallClass.MISSING):
        target = f" on {call.path}" if call.path else ""
        calls = "edits" if call.tool in WRITE_TOOLS else f"{call.tool} calls"
        repeated = f"Your {calls}{target} keep failing. Do not send that call again."
    elif call.tool == READ_TOOL and call.path:
        repeated = f"You keep calling {READ_TOOL} on text you have seen, last on {call.path}."
    elif call.tool == REPLY:
        repeated = "You keep giving the same reply."
    else:
        repeated = f"You keep calling {call.tool} with the same result."
    warning = "This run is stopped if that goes on."
    return f"{HINT_PREFIX} {repeated} {warning} Next step: {advice or _ANY_NEXT_STEP}"


def format_dream_next_step(call: ClassifiedCall, unread: Sequence[Record]) -> str:
    if unread:
        return (
            f'{READ_TOOL} with {{"path": "memory/history.jsonl", "offset": {unread[0].first_line}'
            f', "limit": 10}} until you have read every pending record. Then {_SAVE}'
        )
    return _FINISH if call.call_class is CallClass.EXCESS and call.tool != READ_TOOL else _SAVE


def format_violation(violation: Violation) -> str:
    """Return a tool error that teaches the correct call."""
    reason, path = violation
    return f"Error: write refused ({reason}). {path} is unchanged, because {_VIOLATIONS[reason]}"


def build_batch_prompt(memory_store: Any, plan: AttemptPlan, files: Mapping[str, str]) -> str:
    """Return the workspace's Dream instructions, `files` in full, and the plan's records."""
    parts = [memory_store._dream_template()]
    records = plan.batch.records
    if cause := plan.previous_failure:
        parts.append(
            f"## Previous attempt\nThe previous attempt was discarded because {cause.text}. None "
            "of its edits were kept. Save each lasting fact once, with apply_patch (action "
            '"add" appends to a file), then reply with a short summary.'
        )
    if plan.inlined_paths is not None:
        parts.append(_NO_READ_TOOL)
        parts += (f'<file path="{path}">\n{text}\n</file>' for path, text in files.items())
    if plan.batch.inline:
        if READS_HISTORY:
            parts.append("The records are given in full below. Do not read the history file.")
        parts.append(f"{HISTORY_HEADING}\n" + "\n".join(record.text for record in records))
    else:
        parts.append(
            render_template(
                RANGE_TEMPLATE,
                strip=True,
                path=str(memory_store.history_file.resolve()),
                start_line=min(record.first_line for record in records),
                end_line=max(record.last_line for record in records),
                count=len(records),
                since_cursor=records[0].cursor - 1,
                last_cursor=records[-1].cursor,
            )
        )
    return "\n\n".join(parts)
