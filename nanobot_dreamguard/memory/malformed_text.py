"""Recognises text that was never meant for a memory file."""

import re
from collections.abc import Callable, Mapping
from enum import StrEnum, auto

from nanobot_dreamguard.detection.repetition import find_repeated_unit
from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.memory.notes import RESIDENT_FILES, get_note_key
from nanobot_dreamguard.text import diff_lines, iter_lines_with_parents, split_nonblank_lines

_LINE_NUMBER = re.compile(r"\d+\|( (?!.*\|)|$)")
_INLINE_CODE = re.compile(r"`[^`]*`")
#: An escape where a line would end, which leaves `C:\new` and "ends lines with \n" alone.
_ESCAPED_BREAK = re.compile(r"\\n(\\n| *+[-*#]++ | *+\d++\. )|[.。]\\n|(?<![\s\"'])\\n$")
_HISTORY_KEYS = re.compile(r"""["'](cursor|timestamp|content)\\?["']\s*+:""")
#: A whole line in brackets or between ellipses, that stands for text which is not there.
_ELISION_MARKER = re.compile(
    r"(?=(?:[(\[]|<!--|\.\.\.|…).{0,100}$)"
    r"(?:\W*?(?:\.\.\.|…)\W*+$|\W*+(?:the |all )?(?:rest|remaining|existing|previous|other)\b"
    r".*(?:unchanged|omitted|same|as before|as is|\.\.\.|…)\W*+(?:\w++\W*+)?$)",
    re.I,
)
_MIN_PHRASE_REPEATS = 20


class ViolationReason(StrEnum):
    LINE_NUMBERS = auto()
    ESCAPED_BREAKS = auto()
    RAW_HISTORY = auto()
    ELISION = auto()
    DOUBLED_FILE = "repeats"
    REPEATED_PHRASE = auto()
    FLOOD = "floods"
    BROKEN_SKILL = auto()
    WIPE = "drops_most"


def is_repeated_phrase(line: str) -> bool:
    """The end of the line is left out, since the repetition may stop before it."""
    unit = find_repeated_unit(line[: len(line) * 3 // 4], 200, _MIN_PHRASE_REPEATS)
    return unit is not None and "|" not in unit and any(map(str.isalpha, unit))


def has_elision_marker(change: FileChange) -> bool:
    added_lines = diff_lines(change.before, change.after)[1]
    markers = {line for line in added_lines if _ELISION_MARKER.match(get_note_key(line))}
    return bool(markers) and any(
        line in markers for _, line in iter_lines_with_parents(change.after)
    )


def find_pasted_output(change: FileChange) -> ViolationReason | None:
    """Find text that was never meant for a file. In a code block it may be an example."""
    added_lines = diff_lines(change.before, change.after)[1]
    suspects: dict[str, ViolationReason] = {}
    for reason, matches in _LINE_CHECKS.items():
        matching_lines = list(filter(matches, added_lines))
        # A file that had such lines may keep as many.
        if matching_lines and _count_matches(matches, change.after) > _count_matches(
            matches, change.before
        ):
            suspects |= dict.fromkeys(matching_lines, reason)
    if len(set(_HISTORY_KEYS.findall(" ".join(added_lines)))) == 3:
        if change.path in RESIDENT_FILES:
            return ViolationReason.RAW_HISTORY
        json_lines = (
            line for line in added_lines if _HISTORY_KEYS.search(_INLINE_CODE.sub("", line))
        )
        suspects |= dict.fromkeys(json_lines, ViolationReason.RAW_HISTORY)
    if not suspects:
        return None
    return next(
        (suspects[line] for _, line in iter_lines_with_parents(change.after) if line in suspects),
        None,
    )


def _has_escaped_break(line: str) -> bool:
    return "\\n" in line and bool(_ESCAPED_BREAK.search(_INLINE_CODE.sub("code", line)))


def _count_matches(matches: Callable[[str], object], text: str) -> int:
    return len(list(filter(matches, split_nonblank_lines(text))))


_LINE_CHECKS: Mapping[ViolationReason, Callable[[str], object]] = {
    ViolationReason.LINE_NUMBERS: _LINE_NUMBER.match,
    ViolationReason.ESCAPED_BREAKS: _has_escaped_break,
}
