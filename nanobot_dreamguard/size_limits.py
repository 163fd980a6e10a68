"""The size limits of nanobot's files. They are far above what a real workspace has."""

import errno
from pathlib import Path

MAX_HISTORY_BYTES = 256_000_000
MAX_RECORD_BYTES = 4_000_000
MAX_MEMORY_FILE_BYTES = 16_000_000  # for each file that is part of every prompt


class SizeLimitError(OSError):
    """Its `strerror` holds only a name and sizes, so it may be logged."""


def check_size(name: str, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        message = f"{name} has {size_bytes:,} bytes, and the limit is {max_bytes:,}"
        raise SizeLimitError(errno.EFBIG, message)


def check_file_size(path: Path, max_bytes: int) -> None:
    if path.is_file():
        check_size(path.name, path.stat().st_size, max_bytes)
