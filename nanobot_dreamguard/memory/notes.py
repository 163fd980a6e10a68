"""Notes: the lines of memory files. They are compared exactly, apart from spacing and bullets."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.files import read_or_none
from nanobot_dreamguard.size_limits import MAX_MEMORY_FILE_BYTES, check_file_size
from nanobot_dreamguard.text import BULLET, diff_lines, split_nonblank_lines

SOUL, MEMORY = "SOUL.md", "memory/MEMORY.md"
RESIDENT_FILES = (SOUL, "USER.md", MEMORY)  # part of every chat's prompt
_DIRECTORIES = ("memory/wiki/", "skills/")

#: Headings, code fences, comments, and lines with no letter or digit.
_STRUCTURE = re.compile(r"#{1,6}(\s|$)|\*\*[^*]++\*\*:?$|```|~~~|<!--.*-->$|[\W_]*+$")


class Note(NamedTuple):
    path: str
    key: str  # from `get_note_key`


def get_note_key(line: str) -> str:
    return " ".join(BULLET.sub("", line.strip()).split())


def decode_text(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace").removeprefix("\ufeff")


def check_memory_sizes(workspace: Path) -> None:
    for name in RESIDENT_FILES:
        check_file_size(workspace / name, MAX_MEMORY_FILE_BYTES)


def find_non_utf8_file(workspace: Path) -> tuple[str, str] | None:
    """Return the name of a prompt file that nanobot cannot decode, and a message about it."""
    for name in (*RESIDENT_FILES, "AGENTS.md"):
        content = read_or_none(workspace / name) or b""
        try:
            content.decode()
        except UnicodeDecodeError as error:
            line_number = content.count(b"\n", 0, error.start) + 1
            return name, f"{name} is not UTF-8 at line {line_number}, so nanobot cannot read it"
    return None


def is_memory_path(path: str) -> bool:
    return path in RESIDENT_FILES or (path.startswith(_DIRECTORIES) and path.endswith(".md"))


def is_skill_path(path: str) -> bool:
    return path.endswith("/SKILL.md") and Path(path).match("skills/*/SKILL.md")


def count_lines(path: str, lines: Iterable[str]) -> Counter[Note]:
    """Count the stripped `lines` that are not structure. Template text is included."""
    return Counter(Note(path, get_note_key(line)) for line in lines if not _STRUCTURE.match(line))


@dataclass(frozen=True)
class Memory:
    """The memory files of a workspace."""

    workspace: Path
    template_keys: frozenset[str] = frozenset()  # template text is not a note
    is_loadable_skill: Callable[[str], bool] = bool

    def count_notes(self, path: str, text: str) -> Counter[Note]:
        return self.without_template(count_lines(path, split_nonblank_lines(text)))

    def without_template(self, lines: Counter[Note]) -> Counter[Note]:
        return Counter(
            {note: count for note, count in lines.items() if note.key not in self.template_keys}
        )

    def diff_notes(self, change: FileChange) -> tuple[Counter[Note], Counter[Note]]:
        """Return the notes that `change` removes, and those that it adds."""
        removed, added = diff_memory_lines(change)
        return self.without_template(removed), self.without_template(added)

    def read_files(self) -> dict[str, str]:
        """Return the text of each memory file, by relative path."""
        paths = [os.path.realpath(self.workspace / name) for name in RESIDENT_FILES]
        for top_directory in _DIRECTORIES:
            for directory, _, names in os.walk(self.workspace / top_directory):
                paths += (f"{directory}/{name}" for name in names if name.endswith(".md"))
        return {self.get_relative_path(path): decode_text(read_or_none(path)) for path in paths}

    def read_notes(self) -> Counter[Note]:
        notes = Counter[Note]()
        for path, text in self.read_files().items():
            notes.update(self.count_notes(path, text))
        return notes

    def get_relative_path(self, real_path: Path | str) -> str:
        """A path outside the workspace stays absolute."""
        return str(real_path).removeprefix(f"{self.workspace}{os.sep}").replace(os.sep, "/")

    def resolve_path(self, path: str) -> str | None:
        """Return the file that a model means, with `~` and links followed as nanobot does."""
        with suppress(OSError, ValueError, RuntimeError):
            absolute_path = os.path.join(self.workspace, os.path.expanduser(path.strip()))
            return self.get_relative_path(os.path.realpath(absolute_path))
        return None

    def has_file(self, path: str) -> bool:
        """Return whether `path`, from `resolve_path`, is a file inside the workspace."""
        return not os.path.isabs(path) and os.path.isfile(f"{self.workspace}/{path}")


def diff_memory_lines(change: FileChange) -> tuple[Counter[Note], Counter[Note]]:
    """Like `Memory.diff_notes`, but with template text."""
    removed, added = (
        count_lines(change.path, lines.elements())
        for lines in diff_lines(change.before, change.after)
    )
    return removed - added, added - removed
