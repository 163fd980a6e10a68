"""The net effect of a series of writes on the notes. Edits by anyone else do not count."""

from collections import Counter

from nanobot_dreamguard.detection.tool_calls import FileChange
from nanobot_dreamguard.memory.notes import SOUL, Memory, Note, diff_memory_lines, is_skill_path


class NetChanges:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.files: dict[str, FileChange] = {}  # each from its first write to its last
        self._balance = Counter[Note]()  # added minus removed, template text included
        self._overwritten: set[Note] = set()  # removed by a whole-file write

    def add_write(self, change: FileChange) -> None:
        if change.before == change.after:
            return
        removed, added = diff_memory_lines(change)
        self._balance.update(added)
        self._balance.subtract(removed)
        if change.is_overwrite:
            self._overwritten.update(removed)
        self._add_file(change)

    def merge_with(self, later: NetChanges) -> None:
        self._balance.update(later._balance)
        for change in later.files.values():
            self._add_file(change)

    @property
    def has_text_changes(self) -> bool:
        return any(change.before.strip() != change.after.strip() for change in self.files.values())

    @property
    def added_notes(self) -> Counter[Note]:
        """A note that moved is added to one file and removed from another."""
        return self.memory.without_template(+self._balance)

    @property
    def removed_notes(self) -> Counter[Note]:
        return self.memory.without_template(-self._balance)

    @property
    def new_notes(self) -> Counter[Note]:
        """The added notes, without those that moved."""
        return _subtract_keys(self.added_notes, self.removed_notes)

    @property
    def dropped_notes(self) -> Counter[Note]:
        """The removed notes, without those that moved."""
        return _subtract_keys(self.removed_notes, self.added_notes)

    @property
    def dropped_rules(self) -> Counter[Note]:
        """The dropped lines of SOUL.md and of skills. The rules that nanobot ships count too."""
        dropped = _subtract_keys(-self._balance, +self._balance)
        return Counter(
            {
                note: count
                for note, count in dropped.items()
                if note.path == SOUL or is_skill_path(note.path)
            }
        )

    @property
    def has_dropped_by_overwrite(self) -> bool:
        return not self._overwritten.isdisjoint(self.dropped_notes)

    def is_own_note(self, note: Note) -> bool:
        return self._balance[note] > 0

    def count_original_notes(self, path: str) -> int:
        return self.memory.count_notes(path, self.files[path].before).total()

    def _add_file(self, change: FileChange) -> None:
        first = self.files.get(change.path, change)
        self.files[change.path] = FileChange(change.path, first.before, change.after)


def count_by_path(notes: Counter[Note]) -> Counter[str]:
    return Counter(note.path for note in notes.elements())


def _subtract_keys(notes: Counter[Note], others: Counter[Note]) -> Counter[Note]:
    """Remove from `notes` one copy for each note in `others` with the same key, in any file."""
    available = Counter(note.key for note in others.elements())
    remaining = Counter[Note]()
    for note in notes.elements():
        if available[note.key]:
            available[note.key] -= 1
        else:
            remaining[note] += 1
    return remaining
