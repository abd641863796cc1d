"""Safe writing: the files of one job appear complete and together, or not at all.

This module also finds room for pictures and results that are too large for memory.
"""

import os
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, about
from convcli.geometry import Shape

STANDARD_OUTPUT = 1
_MAX_LINKS = 40

_unfinished: set[Outbox] = set()
_arrays_in_memory: WeakValueDictionary[int, Array] = WeakValueDictionary()
"""The arrays that `allocate_anywhere` has put in memory and that are still in use, by their ids."""


class Outbox:
    """A context manager that writes files under temporary names, and renames them if its block succeeds."""

    def __init__(self) -> None:
        self._staged: list[tuple[Path, Path]] = []
        """The temporary path and the final path of each file."""
        self._new_folders: list[Path] = []
        """The folders that this outbox made. Each comes before its parent."""
        self.allowed_mode = 0o777
        """A file gets no permission beyond these bits."""

    def __enter__(self) -> Outbox:
        _unfinished.add(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                for temporary, path in self._staged:
                    with about(str(path)):
                        os.replace(temporary, path)
        finally:
            self.clean_up()
            _unfinished.discard(self)

    def make_folder(self, folder: Path, allowed_mode: int = 0o777) -> None:
        """Make a folder, which is removed again if it stays empty. `allowed_mode` does not apply to its parents."""
        missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
        self._new_folders = missing + self._new_folders
        with about(str(folder)):
            folder.mkdir(allowed_mode, parents=True, exist_ok=True)

    def clean_up(self) -> None:
        """Remove the temporary files that are left, and the new folders that are empty."""
        for temporary, _ in self._staged:
            with suppress(OSError):
                temporary.unlink()
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    @contextmanager
    def open(self, path: Path | None) -> Iterator[BinaryIO]:
        """Open a file for writing, or standard output if `path` is None. A stream is written directly."""
        with about("standard output" if path is None else str(path)):
            if path is None or is_stream(path):
                with _open_stream(path) as file:
                    yield file
                return
            path = Path(os.path.realpath(path))  # Write through a link, not over it.
            old_mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
            if old_mode is not None and not os.access(path, os.W_OK):
                raise ConvError("the file is read-only")
            temporary = path.with_name(f"{_temporary_stem(path)}-{os.urandom(6).hex()}.tmp")
            self._staged.append((temporary, path))
            mode = (0o666 if old_mode is None else old_mode) & self.allowed_mode
            with open(temporary, "x+b", opener=partial(os.open, mode=mode)) as file:
                if old_mode is not None:
                    temporary.chmod(mode)  # The umask applies to new files only.
                yield file


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Remove the temporary files that a killed process left while it was writing `paths`."""
    stems: dict[Path, set[str]] = {}
    for path in map(Path, map(os.path.realpath, paths)):
        stems.setdefault(path.parent, set()).add(_temporary_stem(path))
    for folder, stems_in_folder in stems.items():
        for temporary in folder.glob(".convcli-*.tmp"):
            if temporary.name.rpartition("-")[0] in stems_in_folder:
                temporary.unlink(missing_ok=True)


def abandon_all() -> None:
    """Clean up every unfinished outbox, for a process that must end without unwinding its stack."""
    outboxes = list(_unfinished)
    for _ in range(2):  # One outbox's folder may hold another's files, so it may be empty only in the second pass.
        for outbox in outboxes:
            outbox.clean_up()


def descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/3 stands for. Links are followed."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    return None


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or a file that is already open. These cannot be replaced."""
    return descriptor(path) is not None or (os.path.exists(path) and not path.is_file())


def fits_in_memory(size: int) -> bool:
    """Return whether an array of `size` bytes fits comfortably in memory.

    One array may take a quarter of the memory, and all that `allocate_anywhere` has put there may take half.
    """
    memory = limits.memory_bytes()
    in_use = sum(array.nbytes for array in _arrays_in_memory.values())
    return size <= memory // 4 and in_use + size <= memory // 2


def require_disk(folder: Path, size: int, what: str = "the result", remedy: str = "") -> None:
    """Refuse to write `size` bytes to a folder that has less free space."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise ConvError(
            f"{what} needs {limits.in_bytes(size)}, but {folder} has only {limits.in_bytes(free)} free", remedy
        )


def memory_mapped_array(file: BinaryIO, shape: Shape, dtype: np.dtype) -> Array:
    """Return an array that is stored in `file`, from the file's current position."""
    start = file.tell()
    file.flush()
    if hasattr(os, "posix_fallocate"):  # Without it, a full disk would end the process with a signal.
        os.posix_fallocate(file.fileno(), start, prod(shape) * dtype.itemsize)
    return np.asarray(np.memmap(file, dtype, "r+", start, shape))


def allocate_anywhere(shape: Shape, dtype: np.dtype) -> Array:
    """Allocate an array in memory if it fits comfortably, and otherwise in a nameless temporary file."""
    size = prod(shape) * dtype.itemsize
    if fits_in_memory(size):
        array = np.empty(shape, dtype)
        _arrays_in_memory[id(array)] = array
        return array
    with temporary_file(size) as file:
        return memory_mapped_array(file, shape, dtype)


def contiguous_anywhere(array: Array, dtype: np.dtype | None = None) -> Array:
    """Do what `np.ascontiguousarray` does, but make any copy with `allocate_anywhere`."""
    dtype = array.dtype if dtype is None else dtype
    if array.flags.c_contiguous and array.dtype == dtype:
        return array
    copy = allocate_anywhere(array.shape, dtype)
    copy[...] = array
    return copy


@contextmanager
def temporary_file(size: int = 0) -> Iterator[BinaryIO]:
    """Open a file in TMPDIR, which must have `size` bytes free. It has no name, so not even a crash leaves it there."""
    import tempfile

    with about("a temporary file"):
        folder = Path(tempfile.gettempdir())
    require_disk(folder, size, "a temporary file", "Set TMPDIR to a folder with more free space.")
    with about(f"a temporary file in {folder}"), tempfile.TemporaryFile() as file:
        yield file


def _temporary_stem(path: Path) -> str:
    """Return the start of every temporary name for `path`, by which leftovers can be found later."""
    return f".convcli-{zlib.crc32(os.fsencode(path.name)):08x}"


def _open_stream(path: Path | None) -> BinaryIO:
    if path is None:
        return open(STANDARD_OUTPUT, "wb", closefd=False)
    # Opening /dev/stdout anew would empty a file that the shell has opened for appending.
    file_descriptor = descriptor(path)
    return open(path, "wb") if file_descriptor is None else open(file_descriptor, "wb", closefd=False)
