"""Finds facts in records, for `dreamguard waiting`."""

from collections.abc import Iterable

from nanobot_dreamguard.history.facts import (
    LABEL,
    Fact,
    get_fact_key,
    iter_lasting_facts,
    parse_facts,
)
from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.text import UNSPACED, normalize_text, split_words


def search_facts(records: Iterable[Record], query: str) -> list[Fact]:
    """Return each line that has all words of `query` or, if it is empty, each lasting fact.

    A fact that a session repeats is listed once, at its latest record.
    """
    if query:
        facts = (fact for record in records for fact in parse_facts(record))
        facts = (fact for fact in facts if fact.mark != LABEL and _has_words(fact.text, query))
    else:
        facts = (fact for fact in iter_lasting_facts(records))
    latest = {(fact.record.session, get_fact_key(fact.text)): fact for fact in facts}
    return sorted(latest.values(), key=lambda fact: (fact.record.cursor, fact.number))


def _has_words(text: str, query: str) -> bool:
    expected = _get_singular_words(query)
    if UNSPACED.search(query) or not expected:
        return all(part in normalize_text(text) for part in normalize_text(query).split())
    return expected <= _get_singular_words(text)


def _get_singular_words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in split_words(text)}
