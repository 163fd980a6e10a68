"""`diffs/`: each file before and after each attempt, for `diff` and `undo`.

A run has the directory `<sequence number>.<run id>`, with one file for each entry. Versions 0.2
and 0.3 wrote one file for each run; those runs have the sequence number 0.
"""

from collections.abc import Iterator
from contextlib import suppress
from difflib import unified_diff
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from nanobot_dreamguard.causes import Cause
from nanobot_dreamguard.files import create_private_directory, read_or_none, write_atomic
from nanobot_dreamguard.memory.notes import decode_text
from nanobot_dreamguard.storage.paths import StatePaths, parse_change_path
from nanobot_dreamguard.storage.undo_log import OPERATOR_ATTEMPT, FileRevision, UndoLogHeader

_VERSION_1_HEADER = "# dreamguard diff, format 1\n"


class ChangeEntry(BaseModel, frozen=True):
    """One attempt, undo or redo. It has a `cause` if it was rolled back."""

    model_config = ConfigDict(defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")

    v: Literal[2, 3] = 3
    attempt: int
    cause: Cause | None
    files: list[FileRevision]
    is_redo: bool = False
    records: tuple[int, ...] = ()  # the cursors of the attempt's batch; not in version 2

    @property
    def is_undo(self) -> bool:
        return self.attempt == OPERATOR_ATTEMPT and not self.is_redo

    @property
    def title(self) -> str:
        if self.attempt != OPERATOR_ATTEMPT:
            outcome = f"rolled back ({self.cause})" if self.cause else "kept"
            return f"Attempt {self.attempt}: {outcome}"
        if self.cause:
            return "A redo that failed" if self.is_redo else "An undo that failed"
        return "Redone by an operator" if self.is_redo else "Undone by an operator"


class UnreadableChangesError(ValueError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or was written by a newer version")


def record_changes(
    paths: StatePaths, header: UndoLogHeader, cause: Cause | None, files: list[FileRevision]
) -> None:
    """Recovery may repeat this call, which then replaces the same file."""
    if not (files and header.run):
        return
    entry = ChangeEntry(
        attempt=header.attempt,
        cause=cause,
        files=files,
        is_redo=header.is_redo,
        records=header.records,
    )
    name = f"{header.entry_index or header.attempt}.{'rolled-back' if cause else 'kept'}.json"
    with suppress(OSError, ValueError):  # a full disk must not fail the run
        path = create_private_directory(_get_run_directory(paths, header.run)) / name
        path.touch(mode=0o600)  # if the write fails, the empty file makes `undo` refuse
        write_atomic(path, entry.model_dump_json().encode())


def list_changed_runs(paths: StatePaths) -> list[str]:
    """Return the ids of the runs that changed a file, oldest first."""
    return list(dict.fromkeys(parse_change_path(path).run_id for path in paths.list_changes()))


def get_next_entry_index(paths: StatePaths, run_id: str) -> int:
    return max(map(_get_entry_index, _list_entry_paths(paths, run_id)), default=0) + 1


def read_committed_entries(paths: StatePaths, run_id: str) -> list[ChangeEntry]:
    return [entry for entry in _read_entries(paths, run_id, "*.kept.json") if not entry.cause]


def has_only_text_diff(paths: StatePaths, run_id: str) -> bool:
    return (paths.diffs / f"{run_id}.diff").exists()


def format_diff(paths: StatePaths, run_id: str) -> str:
    text_diff = decode_text(read_or_none(paths.diffs / f"{run_id}.diff"))
    lines = [line for entry in _read_entries(paths, run_id) for line in _format_entry(entry)]
    return text_diff.removeprefix(_VERSION_1_HEADER) + "".join(f"{line}\n" for line in lines)


def _format_entry(entry: ChangeEntry) -> Iterator[str]:
    yield f"# {entry.title}"
    for file in entry.files:
        before = decode_text(file.before).splitlines()
        after = decode_text(file.after).splitlines()
        yield from unified_diff(before, after, f"a/{file.name}", f"b/{file.name}", lineterm="")


def _get_run_directory(paths: StatePaths, run_id: str) -> Path:
    changes = list(map(parse_change_path, paths.list_changes()))
    sequence_numbers = {change.run_id: change.sequence_number for change in changes}
    next_number = max(sequence_numbers.values(), default=0) + 1
    return paths.diffs / f"{sequence_numbers.get(run_id, next_number)}.{run_id}"


def _get_entry_index(path: Path) -> int:
    return int(path.name.partition(".")[0])


def _list_entry_paths(paths: StatePaths, run_id: str, pattern: str = "*.json") -> list[Path]:
    entry_paths = _get_run_directory(paths, run_id).glob(f"[0-9]{pattern}")
    return sorted(entry_paths, key=_get_entry_index)


def _read_entries(paths: StatePaths, run_id: str, pattern: str = "*.json") -> list[ChangeEntry]:
    """Raise `UnreadableChangesError` unless the run's record is complete."""
    entries = _read_version_2_entries(paths.diffs / f"{run_id}.jsonl")
    directory = _get_run_directory(paths, run_id)
    if directory.exists() and not (entries or _list_entry_paths(paths, run_id)):
        raise UnreadableChangesError(directory)
    for path in _list_entry_paths(paths, run_id, pattern):
        entries.append(_parse_entry(path.read_bytes(), path))
    return entries


def _read_version_2_entries(path: Path) -> list[ChangeEntry]:
    """After a kill, a line may be there twice, and the first copy may be incomplete."""
    if not path.exists():
        return []
    lines = path.read_bytes().splitlines() or [b""]
    return [
        _parse_entry(line, path)
        for index, line in enumerate(lines)
        if not (index + 1 < len(lines) and lines[index + 1].startswith(line))
    ]


def _parse_entry(data: bytes, path: Path) -> ChangeEntry:
    try:
        return ChangeEntry.model_validate_json(data)
    except ValidationError:
        raise UnreadableChangesError(path) from None
