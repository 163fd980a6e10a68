"""Repairs the arguments of a write, where a refusal would cost the other facts in it."""

from collections import Counter
from copy import deepcopy
from functools import partial

from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.integration.middleware.base import ToolExecution
from nanobot_dreamguard.integration.prompts import HINT_PREFIX
from nanobot_dreamguard.memory.notes import Memory, Note, decode_text, get_note_key
from nanobot_dreamguard.memory.redaction import REDACTED, redact_secrets
from nanobot_dreamguard.memory.write_validator import is_doubled

_REDACTION_NOTE = f"{HINT_PREFIX} A secret key was replaced by {REDACTED}. The rest was saved."
_DEDUPLICATION_NOTE = f"{HINT_PREFIX} The lines that the file had already were not added again."


def repair_write(memory: Memory, call: ToolExecution) -> list[str]:
    """Update `call.params`, and return what the tool result must tell the model."""
    call.params = params = deepcopy(call.params)  # the transcript keeps what the model sent
    notes = set()
    for edit in params["edits"] if isinstance(params.get("edits"), list) else [params]:
        key = "content" if edit is params and "content" in edit else "new_text"
        text = edit.get(key)
        path = memory.resolve_path(str(edit.get("path")))
        if not (path and isinstance(text, str)):
            continue
        read_existing = partial(_read_text, memory, path)
        if redact_secrets(text) != text:
            edit[key] = redact_secrets(text, read_existing())
            if edit[key] != text:
                notes.add(_REDACTION_NOTE)
        if edit.get("action") == "add" and text.count("\n") >= 4:
            if new_lines := _remove_doubled_lines(memory, path, read_existing(), edit[key]):
                edit[key] = new_lines
                notes.add(_DEDUPLICATION_NOTE)
    return sorted(notes)


def _read_text(memory: Memory, path: str) -> str:
    return decode_text(read_or_none(memory.workspace / path))


def _remove_doubled_lines(memory: Memory, path: str, existing_text: str, text: str) -> str | None:
    """If `text` repeats the whole file and has new notes too, return only its new lines."""
    existing: Counter[Note] = memory.count_notes(path, existing_text)
    appended = memory.count_notes(path, text)
    if not is_doubled(existing, appended) or appended.keys() <= existing.keys():
        return None
    existing_keys = set(map(get_note_key, existing_text.splitlines()))
    return "".join(
        line for line in text.splitlines(keepends=True) if get_note_key(line) not in existing_keys
    )
