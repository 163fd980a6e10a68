"""`dreamguard waiting`: list the facts that wait for Dream."""

from typing import Annotated

import typer

from nanobot_dreamguard.cli.common import (
    JsonOption,
    open_instance,
    open_store,
    print_json,
    print_warning,
)
from nanobot_dreamguard.event_log import escape_text
from nanobot_dreamguard.history.records import read_pending_records
lazy from nanobot_dreamguard.history.search import search_facts

_WORDS_ARGUMENT = typer.Argument(help="A fact matches if it has all of these words.")


def list_waiting(
    words: Annotated[list[str] | None, _WORDS_ARGUMENT] = None, as_json: JsonOption = False
) -> None:
    """List the facts that wait for Dream."""
    with open_instance() as instance:
        state = open_store(instance).read()
        records = [
            r for r in read_pending_records(instance.workspace) if not state.is_excluded(r.cursor)
        ]
    facts = search_facts(records, " ".join(words or ()).strip())
    if not facts:
        print_warning("No waiting fact has those words." if words else "No facts are waiting.")
    for fact in facts:
        record = fact.record
        if as_json:
            origin = {"cursor": record.cursor, "conversation": record.session or None}
            print_json({**origin, "day": record.day, "mark": fact.mark, "text": fact.text})
        else:
            print(escape_text(f"{record.day}  {record.session or '-'}  [{fact.mark}] {fact.text}"))
