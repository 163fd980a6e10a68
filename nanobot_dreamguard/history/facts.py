"""Facts: the lines of a record, as nanobot's archiver marks and nests them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanobot_dreamguard.history.records import Record
from nanobot_dreamguard.text import normalize_text

LASTING_MARKS = ("correction", "permanent", "durable")  # the strongest first
MARKS = (*LASTING_MARKS, "ephemeral", "skip")
# Marks of our own, for lines that the archiver gave none.
PLAIN, LABEL, DUMP = "plain", "label", "dump"

_MARK_NAMES = "|".join(MARKS)
# [permanent], **[Permanent]**, [**permanent**], 【permanent】, [durable, correction]
_MARK = rf"[*_`]{{0,3}}[\[【\uff3b][ *_`]{{0,3}}(?:(?:{_MARK_NAMES})[ *_`,/|]{{0,5}}){{1,3}}[\]】\uff3d][*_`]*+"  # noqa: E501
# Without brackets: "**Permanent:**", "(permanent)"
_BARE_MARK = rf"[*_`(]*+(?:{_MARK_NAMES})(?:[*_`]*+[:\uff1a)][*_`]*+|\*\*)"
# In mid-line a mark is only text: "Never put [skip] in a commit title".
_LEADING = re.compile(rf"(?:\d+[.)] )?((?:{_MARK} ?)++|{_BARE_MARK})(?::? ?- |:? |:)?", re.I)
_TRAILING = re.compile(r" (\[(?:correction|permanent|durable|ephemeral)\])$", re.I)
_NEXT_FACT = re.compile(rf" - (?=\[(?:{_MARK_NAMES})\] )", re.I)
_BULLET = re.compile(r"#{1,6} |[-*+\u2013\u2014] |-(?=\[)|[•·] ?")
_IS_LABEL = re.compile(r"\*\*[^*]++\*\*$|.*[:\uff1a][*_]{0,2}$")
_EMPTY_LINE = re.compile(r"\W*+(?:nothing|none)?\W*+", re.I)
_PREAMBLE = re.compile(r"checkpoint|summary|检查点|摘要|总结", re.I)
_OUTPUT = re.compile(r'^[^\w"(*]|[{}<>|\\\t]|":|\S  +\S|^(?:USER|ASSISTANT|TOOL)\b')
_RAW = re.compile(r"^[ \t]*+\[RAW\]", re.MULTILINE)
_TRUNCATION_MARKER = "... (truncated)"
_KEY_PART = re.compile(r"!=|[^\s.,;:!?\"'()。、]+")
_SUBJECT = re.compile(r"^(?:the )?user (?:is )?|^is ")


class Fact(NamedTuple):
    line: str
    mark: str
    record: Record
    number: int  # of its line in the record
    parent: Fact | None = None  # the heading or outer line that it stands under

    @property
    def is_lasting(self) -> bool:
        return self.mark == PLAIN or self.mark in LASTING_MARKS

    @property
    def text(self) -> str:
        """The line, prefixed with its parents, so that a detail keeps its subject."""
        if self.parent is None:
            return self.line
        return f"{self.parent.text.rstrip(':.\uff1a')}: {self.line}"


def get_fact_key(text: str) -> str:
    """Return a key that ignores case, punctuation and a leading "the user is"."""
    return _SUBJECT.sub("", " ".join(_KEY_PART.findall(normalize_text(text))))


def iter_lasting_facts(records: Iterable[Record]) -> Iterator[Fact]:
    """Yield the facts in order, without transient lines, preambles and tool output."""
    return (fact for record in records for fact in parse_facts(record) if fact.is_lasting)


def parse_facts(record: Record) -> Iterator[Fact]:
    """Yield each nonempty line of `record` with its mark."""
    texts = record.content.removeprefix("\ufeff").split("\n")
    rows = [(n, *row) for n, text in enumerate(texts) for row in _parse_rows(text)]
    is_marked = any(mark for *_, mark, _ in rows)
    if _RAW.search(record.content) or (not is_marked and _is_tool_output(texts)):
        yield from (Fact(line, DUMP, record, number) for number, *_, line in rows)
        return
    # nanobot truncates a long record within a line, and puts a marker on the next line.
    truncated_number = rows.pop()[0] - 1 if rows and rows[-1][-1] == _TRUNCATION_MARKER else None
    ancestors: list[
        tuple[int, str | None, Fact | None]
    ] = []  # each with its depth and written mark
    in_code = False
    for index, (number, depth, is_list_item, mark, line) in enumerate(rows):
        is_fence = line.startswith(("```", "~~~"))
        in_code ^= is_fence and index > 0  # some models put a whole record in a code block
        while ancestors and ancestors[-1][0] >= depth:
            ancestors.pop()
        inherited, parent = ancestors[-1][1:] if ancestors else (None, None)
        fact = Fact(line, mark or inherited or PLAIN, record, number, parent)
        if is_fence or in_code or number == truncated_number or line.endswith(_TRUNCATION_MARKER):
            fact = fact._replace(mark="skip")
        elif depth < 0 or (_IS_LABEL.match(line) and not mark):
            fact = fact._replace(mark=LABEL)
        elif is_marked and not (
            mark or inherited or is_list_item or depth
        ):  # prose before or after a list
            fact = fact._replace(mark="skip")
        is_preamble = depth < 0 and (_PREAMBLE.search(line) or _is_introduction(rows, index))
        is_empty = _EMPTY_LINE.fullmatch(line)
        if not is_empty:
            yield fact
        ancestors.append((depth, mark or inherited, parent if is_preamble or is_empty else fact))
        del ancestors[8:-1]  # limits the length of `Fact.text` under deep nesting


def _parse_rows(text: str) -> Iterator[tuple[int, bool, str | None, str]]:
    """Yield depth (negative for a heading), whether it is a list item, mark and text."""
    depth = len(text) - len(text.lstrip())
    for part in _NEXT_FACT.split(" ".join(text.split())) if text.strip() else ():
        bullet = _BULLET.match(part)
        line = part[bullet.end() :] if bullet else part
        match = _LEADING.match(line) or _TRAILING.search(line)
        mark = None
        if match:
            mark = next(name for name in MARKS if name in match[1].lower())
            line = line[: match.start()] + line[match.end() :]
        if part.startswith("#") and bullet:
            depth = len(bullet[0]) - 9
        elif not (bullet or depth or (mark and line)) and (not line or _IS_LABEL.match(line)):
            depth = -1
        yield depth, bool(bullet) or line[:1].isdigit(), mark, line


def _is_introduction(rows: list[tuple[int, int, bool, str | None, str]], index: int) -> bool:
    """Match an opening sentence above an unindented list, such as "Here is what I kept:"."""
    if index or len(rows) < 2 or rows[0][1] != -1:
        return False
    return rows[1][1] <= 0 and rows[1][3] is not None and len(rows[0][-1].split()) > 2


def _is_tool_output(texts: list[str]) -> bool:
    """Return whether over a third of `texts` look like tool output, and not a list or prose."""
    lines = [text.strip() for text in texts if text.strip() and text.strip() != _TRUNCATION_MARKER]
    output_line_count = 0
    for line in lines:
        if not (_BULLET.match(line) or line.startswith("```")):
            parts = line.split()
            plain_word_count = sum(
                not part.isascii() or part.strip(".,:;!?()'\"*").isalpha() for part in parts
            )
            output_line_count += bool(_OUTPUT.search(line)) or 2 * plain_word_count < len(parts)
    return 3 * output_line_count > len(lines)


def is_transient(record: Record) -> bool:
    """Return whether the archiver marked every line of `record` as `[ephemeral]` or `[skip]`."""
    rows = [row for line in record.content.split("\n") for row in _parse_rows(line)]
    return all(
        mark in ("ephemeral", "skip") or _EMPTY_LINE.fullmatch(line) for *_, mark, line in rows
    )
