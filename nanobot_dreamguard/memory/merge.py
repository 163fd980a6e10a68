"""Reverts one party's edits in a file that another party has edited since."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections import Counter, defaultdict, deque
from contextlib import suppress
from difflib import SequenceMatcher

from nanobot_dreamguard.memory.notes import get_note_key

_LINE_ENDINGS = b"\r\n"
_NEW_ITEM = re.compile(rb"[-*+] |#{1,6} ")


def revert_changes(
    before: bytes | None, after: bytes | None, current: bytes | None
) -> bytes | None:
    """Return `current` without the edit from `before` to `after`. None is a missing file.

    Lines are matched apart from line endings, spacing, bullets and order. Every line that the
    other party wrote stays. Where both changed a line, the original and theirs both stay.
    A file that the edit created, or that has been saved in another encoding, is left as it is.
    """
    if before == after or before is None or current is None:
        return current
    if is_utf8_text(after) and not is_utf8_text(current):
        return current
    old_lines, base_lines, current_lines = map(_split_lines, (before, after, current))
    current_lines = _split_appended_line(base_lines, current_lines)
    added_indexes, removed_blocks = _diff_lines(base_lines, old_lines)
    in_order, moved = _match_lines(base_lines, current_lines)

    newline = _get_newline(current or before)
    is_converted = newline != _get_newline(after or before)
    matches = in_order | moved
    dropped_indexes = {matches[index] for index in added_indexes if index in matches}
    matched_indexes = set(matches.values())
    new_keys = [
        None if index in matched_indexes else _get_line_key(line)
        for index, line in enumerate(current_lines)
    ]
    restored = _position_blocks(removed_blocks, in_order, new_keys)
    merged = []
    for index in range(len(current_lines) + 1):
        for line in restored.get(index, ()):
            merged.append(line.rstrip(_LINE_ENDINGS) + newline if is_converted else line)
        if index not in dropped_indexes:
            merged += current_lines[index : index + 1]
    ended = [line if line.endswith((b"\n", b"\r")) else line + newline for line in merged[:-1]]
    prefix = BOM_UTF8 if current.startswith(BOM_UTF8) else b""
    return prefix + b"".join(ended + merged[-1:])


def is_utf8_text(content: bytes | None) -> bool:
    """ASCII text in UTF-16 is valid UTF-8, but it has NUL bytes."""
    with suppress(UnicodeDecodeError):
        return "\0" not in (content or b"").decode()
    return False


def count_differing_lines(first: bytes | None, second: bytes | None) -> int:
    """Count the lines that only one of the two has."""
    lines = Counter((first or b"").splitlines())
    lines.subtract((second or b"").splitlines())
    return sum(map(abs, lines.values()))


def _split_lines(content: bytes | None) -> list[bytes]:
    return (content or b"").removeprefix(BOM_UTF8).splitlines(keepends=True)


def _get_newline(content: bytes) -> bytes:
    return b"\r\n" if b"\r\n" in content else b"\n"


def _get_line_key(line: bytes) -> str:
    return get_note_key(line.decode(errors="surrogateescape"))


def _split_appended_line(base_lines: list[bytes], lines: list[bytes]) -> list[bytes]:
    """Text that is appended to a file without a final newline joins its last line."""
    if not base_lines or base_lines[-1].endswith((b"\n", b"\r")):
        return lines
    last_line = base_lines[-1]
    for index, line in enumerate(lines):
        if line.startswith(last_line) and _NEW_ITEM.match(line, len(last_line)):
            return [*lines[:index], last_line, line[len(last_line) :], *lines[index + 1 :]]
    return lines


def _diff_lines(
    base_lines: list[bytes], old_lines: list[bytes]
) -> tuple[set[int], dict[int, list[bytes]]]:
    """Return the indexes that only `base_lines` has, and the old lines before each index."""
    base, old = ([line.rstrip(_LINE_ENDINGS) for line in side] for side in (base_lines, old_lines))
    added_indexes: set[int] = set()
    removed_blocks = {}
    for tag, start, end, old_start, old_end in SequenceMatcher(None, base, old).get_opcodes():
        if tag != "equal":
            added_indexes.update(range(start, end))
            removed_blocks[start] = old_lines[old_start:old_end]
    return added_indexes, removed_blocks


def _match_lines(
    base_lines: list[bytes], current_lines: list[bytes]
) -> tuple[dict[int, int], dict[int, int]]:
    """Map indexes of `base_lines` to those of `current_lines`: first in order, then the moved."""
    base_keys = list(map(_get_line_key, base_lines))
    current_keys = list(map(_get_line_key, current_lines))
    in_order = {
        block.a + offset: block.b + offset
        for block in SequenceMatcher(None, base_keys, current_keys).get_matching_blocks()
        for offset in range(block.size)
    }
    unmatched = defaultdict[str, deque[int]](deque)
    for index in sorted(set(range(len(current_keys))).difference(in_order.values())):
        unmatched[current_keys[index]].append(index)
    moved = {
        index: unmatched[key].popleft()
        for index, key in enumerate(base_keys)
        if key and index not in in_order and unmatched[key]
    }
    return in_order, moved


def _position_blocks(
    blocks: dict[int, list[bytes]], matches: dict[int, int], new_keys: list[str | None]
) -> dict[int, list[bytes]]:
    """Return the lines to restore before each index of the current file.

    A block follows the last line before it that is still in order. `new_keys` has the keys of
    the other party's lines, so that a line which they put back there is not restored again.
    """
    base_indexes = list(matches)
    bounds = [-1, *matches.values(), len(new_keys)]
    restored = defaultdict[int, list[bytes]](list)
    for base_index, lines in blocks.items():
        gap_index = bisect_left(base_indexes, base_index)
        start = bounds[gap_index] + 1
        present_keys = set(new_keys[start : bounds[gap_index + 1]])
        restored[start] += [line for line in lines if _get_line_key(line) not in present_keys]
    return restored
