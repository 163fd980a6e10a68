"""Finds the notes that an undo should have removed, but could not match."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

lazy from rapidfuzz import fuzz, process

from nanobot_dreamguard.memory.notes import get_note_key

_MIN_SIMILARITY = 75  # of 100, for a line to be reported as an edited copy of a note


class Leftover(NamedTuple):
    path: str
    line_numbers: list[int]  # empty if the whole file could not be reverted


def find_leftovers(
    missed_keys: Collection[str], texts: Mapping[str, str], original_texts: Mapping[str, str]
) -> Iterator[Leftover]:
    """`texts` has every memory file now, and `original_texts` those of the run, before it."""
    if not missed_keys:
        return
    for path, text in texts.items():
        original_keys = set(map(get_note_key, original_texts.get(path, "").splitlines()))
        line_numbers = [
            line_number
            for line_number, key in enumerate(map(get_note_key, text.splitlines()), 1)
            if key not in original_keys
            and (key in missed_keys or (path in original_texts and _is_similar(key, missed_keys)))
        ]
        if line_numbers:
            yield Leftover(path, line_numbers)


def _is_similar(key: str, keys: Collection[str]) -> bool:
    if any(other in key for other in keys):
        return True
    match = process.extractOne(key, keys, scorer=fuzz.token_set_ratio, score_cutoff=_MIN_SIMILARITY)
    return match is not None
