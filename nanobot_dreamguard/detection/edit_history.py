"""Classifies each write as progress, or as a duplicate, revert or rewrite of earlier writes."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from nanobot_dreamguard.detection.tool_calls import CallClass
from nanobot_dreamguard.text import (
    diff_lines,
    iter_lines_with_parents,
    split_nonblank_lines,
    split_words,
)

_FREE_REVISIONS = 2  # the first write of a span and one revision always count as progress
_HALF_WEIGHT_REVISIONS = 4  # up to this `revision_count`, a rewrite adds 0.5 idle turns


@dataclass(frozen=True, slots=True)
class EditedSpan:
    """Lines that the model wrote, followed through their rewrites."""

    origin: tuple[str, ...]  # the lines that its first revision replaced
    revision_count: int = 1
    max_added_words: int = 0  # the largest number of words by which it has differed from `origin`


def _collect_words(lines: Iterable[str]) -> set[str]:
    return {word for line in lines for word in split_words(line)}


def _count_layouts(text: str) -> Counter[tuple[str, bool]]:
    """Count each pair of an unstripped line and whether a blank line precedes it."""
    pairs = pairwise(["", *text.splitlines()])
    return Counter((line, not previous.strip()) for previous, line in pairs if line.strip())


class EditHistory:
    """The writes to one file in one run."""

    def __init__(self) -> None:
        self._content_hashes: set[int] = set()
        self._spans_by_line: dict[str, EditedSpan] = {}
        self._deleted_span: EditedSpan | None = None
        self._moved_lines: set[str] = set()
        self._respaced_lines: set[tuple[str, bool]] = set()
        self._removed_original_count = 0
        self._max_distance = 0

    def classify_write(self, before: str, after: str) -> CallClass:
        old = split_nonblank_lines(before)
        new = split_nonblank_lines(after)
        if old == new:
            return self._classify_spacing(before, after)
        self._content_hashes.add(hash(old))
        is_revisited = hash(new) in self._content_hashes
        removed, added = diff_lines(before, after)
        new_lines = set(added).difference(old)
        if new_lines or removed:
            call_class = self._classify_lines(
                removed, new_lines, set(removed).difference(new) if removed else ()
            )
        elif len(new) > len(
            old
        ):  # a copy of an existing line is progress only under another heading
            call_class = (
                CallClass.EDIT
                if set(iter_lines_with_parents(after)) - set(iter_lines_with_parents(before))
                else CallClass.DUPLICATE
            )
        else:
            call_class = self._classify_move(old, new)
        return CallClass.REVERT if is_revisited else call_class

    def _classify_spacing(self, before: str, after: str) -> CallClass:
        """Indenting or spacing a line is progress, once for each line."""
        layouts = {
            (line.strip(), follows_blank)
            for line, follows_blank in _count_layouts(after) - _count_layouts(before)
        }
        call_class = CallClass.NO_OP if layouts <= self._respaced_lines else CallClass.EDIT
        self._respaced_lines |= layouts
        return call_class

    def _classify_lines(
        self, removed: Collection[str], new_lines: set[str], absent_lines: Collection[str]
    ) -> CallClass:
        self._removed_original_count += sum(line not in self._spans_by_line for line in removed)
        own_spans = [
            self._spans_by_line.pop(line)
            for line in removed
            if line in self._spans_by_line and line in absent_lines
        ]
        span = max(own_spans, key=attrgetter("revision_count"), default=None)
        has_advanced = False
        if not new_lines:
            # Deleting a span and then adding new lines counts as one revision of that span.
            self._deleted_span = span
        else:
            if span is not None:
                span, has_advanced = _revise_span(span, removed, new_lines)
            else:
                span = EditedSpan(
                    tuple(removed),
                    self._deleted_span.revision_count + 1 if self._deleted_span else 1,
                )
            self._deleted_span = None
            self._spans_by_line.update(dict.fromkeys(new_lines, span))

        # Counts the lines removed from the original and added to it. A new maximum is progress.
        distance = self._removed_original_count + len(self._spans_by_line)
        has_advanced |= distance > self._max_distance
        self._max_distance = max(self._max_distance, distance)
        if has_advanced or span is None or span.revision_count <= _FREE_REVISIONS:
            return CallClass.EDIT
        return (
            CallClass.REWRITE if span.revision_count <= _HALF_WEIGHT_REVISIONS else CallClass.CHURN
        )

    def _classify_move(self, old: tuple[str, ...], new: tuple[str, ...]) -> CallClass:
        """Reordering is progress, unless it moves lines that have been moved before."""
        moved = next({a, b} for a, b in zip(old, new, strict=True) if a != b)
        call_class = CallClass.REWRITE if moved <= self._moved_lines else CallClass.EDIT
        self._moved_lines |= moved
        return call_class


def _revise_span(
    span: EditedSpan, removed: Iterable[str], new_lines: set[str]
) -> tuple[EditedSpan, bool]:
    """Return `span` after a rewrite, and whether its set of words grew.

    "tea" to "tea, jazz" to "tea, jazz, chess" grows. "tea" to "coffee" to "cocoa" does not.
    """
    origin = _collect_words(span.origin)
    old_words = _collect_words(removed) ^ origin
    new_words = _collect_words(new_lines) ^ origin
    # One word may be removed, since a growing list often includes a count or a date.
    if (
        len(new_words) > max(len(old_words), span.max_added_words)
        and len(old_words - new_words) <= 1
    ):
        return EditedSpan(span.origin, span.revision_count, len(new_words)), True
    return EditedSpan(span.origin, span.revision_count + 1, span.max_added_words), False
