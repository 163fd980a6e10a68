"""Private directories, atomic writes and retention, on POSIX and Windows."""

import errno
import glob
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from io import FileIO
from pathlib import Path

from pydantic import BaseModel
lazy import tenacity

_UNSUPPORTED_ERRORS = frozenset(
    (
        errno.EINVAL,
        errno.EBADF,
        errno.ENOTSUP,
        errno.EOPNOTSUPP,
        errno.ENOSYS,
        errno.EACCES,
        errno.EPERM,
    )
)


def create_private_directory(path: Path) -> Path:
    """Create a directory and any missing parents, with mode 700."""
    if not path.is_dir():
        path.mkdir(mode=0o700, parents=True, exist_ok=True, parent_mode=0o700)
        for parent in path.parents[:2]:
            sync_path(parent)
    return path


def open_private(path: str, flags: int) -> int:
    """An opener for `open` that creates the file with mode 600."""
    return os.open(path, flags, 0o600)


def read_or_none(path: Path | str) -> bytes | None:
    if not os.path.isfile(path):  # noqa: PTH113 - this accepts any name that a model can invent
        return None
    with FileIO(path) as file:
        return file.readall()


def get_stat_fingerprint(path: Path) -> tuple[int, int, int] | None:
    """Return a value that differs whenever the file has changed."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@contextmanager
def _ignore_unsupported() -> Iterator[None]:
    """Windows, and some network and container mounts, lack `fsync`, `chmod` or `chown`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRORS:
            raise


def sync_path(path: Path) -> None:
    """Make a file's content, or a directory's entries, survive a power failure."""
    needs_write_access = sys.platform == "win32" and path.is_file()
    with suppress(FileNotFoundError), _ignore_unsupported():
        descriptor = os.open(path, os.O_RDWR if needs_write_access else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomic(path: Path, data: bytes, precondition: Callable[[], bool] = lambda: True) -> bool:
    """Replace a file in one step. It keeps its mode and owner; a new file is private.

    Return False, with nothing written, if `precondition` fails just before the replacement.
    """
    path = path.resolve()
    temporary = create_private_directory(path.parent) / f".{path.name[:100]}.{os.getpid()}.tmp"
    try:
        with open(temporary, "wb", opener=open_private) as file:
            file.write(data)
        sync_path(temporary)
        if path.exists():
            _copy_permissions(path, temporary)
        try:
            return _replace_file(temporary, path, precondition)
        except PermissionError:  # Windows refuses while another process has the file open
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(PermissionError),
                wait=tenacity.wait_exponential(0.01),
                stop=tenacity.stop_after_attempt(7),
                reraise=True,
            )
            return retrying(_replace_file, temporary, path, precondition)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    with _ignore_unsupported():
        shutil.copymode(source, target)
    if hasattr(os, "chown"):
        with _ignore_unsupported():
            os.chown(target, source.stat().st_uid, source.stat().st_gid)


def _replace_file(source: Path, target: Path, precondition: Callable[[], bool]) -> bool:
    if not precondition():
        return False
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(source, target)  # a file that Docker mounts cannot be replaced
        sync_path(target)
    sync_path(target.parent)
    return True


def remove_temp_files(path: Path) -> None:
    """Remove the temporary files of a killed `write_atomic(path)`. The caller holds the lock."""
    path = path.resolve()
    for temporary in path.parent.glob(f".{glob.escape(path.name[:100])}.[0-9]*.tmp"):
        temporary.unlink(missing_ok=True)


def save_model(path: Path, model: BaseModel) -> None:
    """Write `model` to an optional file, and ignore any `OSError`."""
    with suppress(OSError):
        data = model.model_dump_json().encode()
        if data != read_or_none(path):
            write_atomic(path, data)


def load_model[M: BaseModel](path: Path, kind: type[M]) -> M | None:
    with suppress(OSError, ValueError):
        return kind.model_validate_json(path.read_bytes())
    return None


def append_line(path: Path, line: str) -> int:
    """Append `line`, after a newline if the last line is incomplete. Return the file's size."""
    create_private_directory(path.parent)
    with open(path, "a+b", opener=open_private) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(separator + line.encode(errors="backslashreplace") + b"\n")
        return file.tell()


def sort_by_age(paths: Iterable[Path]) -> list[Path]:
    """Sort by modification time. A time in the future, from a fast clock, counts as oldest."""
    future_threshold = time.time() + 60

    def get_sort_key(path: Path) -> tuple[bool, int, int, str]:
        stat = path.stat()
        return stat.st_mtime < future_threshold, stat.st_mtime_ns, len(path.name), path.name

    return sorted(paths, key=get_sort_key)


def prune_paths(paths: Sequence[Path], *, max_count: int, max_bytes: int) -> None:
    """Delete the first of `paths` until both limits hold. The last always stays."""
    total_bytes = 0
    for index, path in enumerate(reversed(paths)):
        total_bytes += sum(part.stat().st_size for part in (path, *path.rglob("*")))
        if index and (index >= max_count or total_bytes > max_bytes):
            remove_path(path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_directory(link: Path, target: Path) -> None:
    if sys.platform == "win32":  # where a symbolic link needs a privilege
        import_module("_winapi").CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target, target_is_directory=True)
