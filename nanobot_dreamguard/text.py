"""Text as lines and words, in any script."""

import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

lazy from rapidfuzz.distance import Postfix, Prefix

BULLET = re.compile(r"^(?:(?:[-*+>\u2013\u2014]|\d{1,3}[.)])\s+|[•·]\s*)++")

_HEADING = re.compile(r"#{1,6} |\*\*[^*]+\*\*:?$|.*[:\uff1a]$")
# These scripts put no space between words. One Han character, kana or Korean syllable says
# something; one letter of Thai, Lao, Burmese or Khmer does not.
_SYLLABLES = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
UNSPACED = re.compile(f"([{_SYLLABLES}]+)|([{_LETTERS}][{_LETTERS} ]*)")
_VOWEL_SIGNS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # not in \w
_WORD = re.compile(rf"[\w{_VOWEL_SIGNS}{_LETTERS}]+(?:'\w+|(?:\.\d+)+|[+#]+)?")
_RUSSIAN_ENDING = re.compile(r"(?<=[а-я]{3})(?:[аяыи]ми|[оеаяыиую][йвмхт]|[аеиоуыэюяьй]{1,2})\b")  # noqa: RUF001
_STOP_WORDS = frozenset(
    re.findall(
        r"\S+",
        "a an the is are was were be been being am do does did has have had user i my he she his "
        "her it its they their them of to in on at by for from with as and or that this also "
        "what which who when where why how run runs use uses called named 的",
    )
)


def split_nonblank_lines(text: str) -> tuple[str, ...]:
    """Return the stripped lines of `text`, without the blank ones."""
    return tuple(filter(None, map(str.strip, text.splitlines())))


def diff_lines(before: str, after: str) -> tuple[Counter[str], Counter[str]]:
    """Return the removed and the added stripped lines, in time proportional to the edit."""
    start = before.rfind("\n", 0, Prefix.similarity(before, after)) + 1
    old = before[start:]
    new = after[start:]
    end = old[len(old) - Postfix.similarity(old, new) :].partition("\n")[2]
    old_counts = Counter(split_nonblank_lines(old.removesuffix(end)))
    new_counts = Counter(split_nonblank_lines(new.removesuffix(end)))
    return old_counts - new_counts, new_counts - old_counts


def iter_lines_with_parents(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each line outside code blocks, with its enclosing headings and list items."""
    depths: list[int] = []  # of the lines above; a heading's is negative
    parents: tuple[str, ...] = ()
    in_code = False
    for raw in text.splitlines():
        line = raw.strip()
        in_code ^= line.startswith(("```", "~~~"))
        if not line or in_code:
            continue
        depth = raw.index(line[0])
        if not depth and not line.startswith(("- ", "* ")) and _HEADING.match(line):
            depth = (len(line) - len(line.lstrip("#")) or 7) - 8
        level = bisect_left(depths, depth)
        yield parents[:level], line
        depths[level:] = [depth]
        parents = (*parents[:level], line)


def normalize_text(text: str) -> str:
    """Return `text` without differences of case, character width or emphasis."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    return text.replace("**", "").replace("`", "").replace("用户", "")  # "the user"


def split_words(text: str) -> list[str]:
    """Return the words of `text` without stop words. Unspaced scripts are split into n-grams."""

    def split_run(run: re.Match[str]) -> str:
        letters = run[0].replace(" ", "")
        size = 3 if run[2] else 1
        ngrams = [letters[n : n + size] for n in range(len(letters) - size + 1)]
        return f" {' '.join(ngrams) or letters} "

    text = normalize_text(text).replace("_", " ").replace("'s ", " ")
    if not text.isascii():
        text = text.replace("ё", "е").replace("đ", "d")  # noqa: RUF001
        text = _RUSSIAN_ENDING.sub("", UNSPACED.sub(split_run, text))
    return [word for word in _WORD.findall(text) if word not in _STOP_WORDS]
