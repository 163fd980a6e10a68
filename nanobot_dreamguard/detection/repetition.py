"""Finds text that is one unit over and over."""

import re

_PROBE_CHARS = 24
_MAX_UNIT_CHARS = 2000

# How many bytes of repetition end a reply. A token is about four bytes.
_MAX_INLINE_BYTES = 1500  # of a syllable or a phrase
_MAX_LINES_BYTES = 2800  # of whole lines, which a list may rightly repeat
_MAX_DATA_BYTES = 16_000  # of table rows, code, or text with no letter
_MIN_REPEATS = 6
_CHECK_INTERVAL_CHARS = 100
_DATA = re.compile(r"[|{}\[\]<>=;\t]|\w,\w|^[\W\d_]*$")
#: Arguments stream as JSON, where these are escaped.
_JSON_ESCAPE = re.compile(r"\\(?:n|u[0-9a-f]{4})")


class RepetitionDetector:
    """Observes one stream of a reply: its text, its reasoning, or one call's arguments."""

    def __init__(self) -> None:
        self._tail = ""
        self._unchecked_chars = 0
        self._fence_count = 0  # in the text before `_tail`

    def add_text(self, text: str) -> bool:
        """Return whether the stream has now repeated itself for too long."""
        self._tail += text
        self._unchecked_chars += len(text)
        if self._unchecked_chars < _CHECK_INTERVAL_CHARS:
            return False
        self._unchecked_chars = 0
        self._fence_count += self._tail[: -2 * _MAX_DATA_BYTES].count("```")
        self._tail = self._tail[-2 * _MAX_DATA_BYTES :]
        # A long chunk may end with a few other characters, such as the end of a JSON string.
        return self._is_runaway(self._tail) or (
            len(text) > _CHECK_INTERVAL_CHARS
            and self._is_runaway(self._tail[:-_CHECK_INTERVAL_CHARS])
        )

    @property
    def may_be_repeating(self) -> bool:
        return find_repeated_unit(self._tail, _PROBE_CHARS + 8, 2) is not None

    def _is_runaway(self, text: str) -> bool:
        unit = find_repeated_unit(text, _MAX_INLINE_BYTES // 4, _MIN_REPEATS)
        if unit is None:
            return False
        decoded = _JSON_ESCAPE.sub(lambda match: "\n" if match[0] == "\\n" else "x", unit * 4)
        is_in_code = (self._fence_count + text.count("```")) % 2 == 1
        if is_in_code or _DATA.search(decoded):
            max_bytes = _MAX_DATA_BYTES
        else:
            max_bytes = _MAX_LINES_BYTES if "\n" in decoded else _MAX_INLINE_BYTES
        max_chars = max_bytes * len(unit) // len(unit.encode(errors="replace"))
        return find_repeated_unit(text, max_chars, _MIN_REPEATS) is not None


def find_repeated_unit(text: str, min_chars: int, min_repeats: int) -> str | None:
    """Return the unit with which `text` ends at least `min_repeats` times, over `min_chars`."""
    probe = text[-_PROBE_CHARS:]
    earliest = max(len(text) - _PROBE_CHARS - _MAX_UNIT_CHARS, 0)
    search_end = len(text) - 1
    for _ in range(8):  # the probe may also recur within the unit
        start = text.rfind(probe, earliest, search_end)
        period = len(text) - len(probe) - start
        length = max(min_chars, min_repeats * period)
        if start < 0 or length > len(text):
            return None
        if text[-length + period :] == text[-length:-period]:
            return text[-period:]
        search_end = start + len(probe) - 1
    return None
