"""Write validation on large files, and every regular expression on repetitive text."""

import pkgutil
import re
import tempfile
from importlib import import_module
from pathlib import Path

import nanobot_dreamguard
from benchmarks.common import format_target, measure_seconds
from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.memory.net_changes import NetChanges
from nanobot_dreamguard.memory.notes import MEMORY, Memory
from nanobot_dreamguard.memory.write_validator import WriteValidator

_TEXT_CHARS = 64_000  # nanobot's limit for a record
_UNITS = [*'_ a1*-#.:`[<\\"/=\t茶ก(|>•', "a ", "1.", "- ", "a-", "password ", "[durable]", "\\n"]
#: These are only matched at the start of a text.
_ANCHORED = {
    "_HEADING",
    "_IS_LABEL",
    "_STRUCTURE",
    "_EMPTY_LINE",
    "_LEADING",
    "_LINE_NUMBER",
    "_ELISION_MARKER",
}
#: These are given at most so many characters.
_MAX_CHARS = {"_ERROR_DETAIL": 2000, "_FAILURE_NOISE": 4000, "_SUCCESS_NOISE": 4000}


def _validate_write(workspace, change):
    validator = WriteValidator(NetChanges(Memory(workspace)), [])
    validator.find_accident([change])
    validator.find_wipe([change], list)


def measure_validation(_options):
    for note_count in (300, 3000, 30_000):
        lines = [f"- Server {n} is in rack {n % 97} of hall {n % 7}" for n in range(note_count)]
        before = "".join(f"{line}\n" for line in lines)
        rewrites = {
            "reformatted": "".join(f"* {line[2:]}.\n" for line in reversed(lines)),
            "reworded": before.replace(" is in ", " now stands in "),
            "replaced": before.replace("Server ", "Printer p").replace("rack", "room"),
        }
        with tempfile.TemporaryDirectory() as directory:
            for name, after in rewrites.items():
                change = FileChange(MEMORY, before, after, True)
                seconds = measure_seconds(_validate_write, Path(directory), change)
                yield f"{note_count:,} notes, {name}: {seconds:.2f} s"


def measure_patterns(_options):
    """A match holds the interpreter lock, and so blocks the event loop even from a thread."""
    timings = []
    for module_info in pkgutil.walk_packages(nanobot_dreamguard.__path__, "nanobot_dreamguard."):
        for name, pattern in list(vars(import_module(module_info.name)).items()):
            if isinstance(pattern, re.Pattern):
                length = _MAX_CHARS.get(name, _TEXT_CHARS)
                texts = [unit * (length // len(unit)) + "\0" for unit in _UNITS]
                if isinstance(pattern.pattern, bytes):
                    texts = map(str.encode, texts)
                method = pattern.match if name in _ANCHORED else pattern.search
                timings.append((max(measure_seconds(method, text) for text in texts) * 1000, name))
    for milliseconds, name in sorted(timings, reverse=True)[:5]:
        yield f"{name}: {milliseconds:.1f} ms {format_target(milliseconds, 50)}"
    yield f"{len(timings)} patterns on {len(_UNITS)} texts of {_TEXT_CHARS:,} characters"
