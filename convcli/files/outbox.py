"""Safe writing: the files of one job appear whole and together, or not at all."""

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

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, about
from convcli.geometry import Shape

STANDARD_OUTPUT = 1

_unfinished: set[Outbox] = set()


class Outbox:
    """Files are written under a temporary name, and renamed when the block ends without an error."""

    def __init__(self) -> None:
        self._staged: list[tuple[Path, Path]] = []
        self._new_folders: list[Path] = []
        self.allowed_mode = 0o777
        """A file gets no permission beyond these."""

    def __enter__(self) -> Outbox:
        _unfinished.add(self)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            for temporary, path in self._staged if failure is None else ():
                with about(str(path)):
                    os.replace(temporary, path)
        finally:
            self.clear_up()
            _unfinished.discard(self)

    def make_folder(self, folder: Path, allowed_mode: int = 0o777) -> None:
        """It is taken away again if nothing is put there. `allowed_mode` does not apply to its parents."""
        self._new_folders[:0] = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
        with about(str(folder)):
            folder.mkdir(allowed_mode, parents=True, exist_ok=True)

    def clear_up(self) -> None:
        for temporary, _ in self._staged:
            with suppress(OSError):
                temporary.unlink()
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()

    @contextmanager
    def open(self, path: Path | None) -> Iterator[BinaryIO]:
        """A file to write to. None is standard output."""
        with about("standard output" if path is None else str(path)):
            if path is None or is_stream(path):
                with _opened_stream(path) as file:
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
    """The temporary files that a killed process left on its way to these."""
    stems: dict[Path, set[str]] = {}
    for path in map(Path, map(os.path.realpath, paths)):
        stems.setdefault(path.parent, set()).add(_temporary_stem(path))
    for folder, own in stems.items():
        for temporary in folder.glob(".convcli-*.tmp"):
            if temporary.name.rpartition("-")[0] in own:
                temporary.unlink(missing_ok=True)


def _temporary_stem(path: Path) -> str:
    return f".convcli-{zlib.crc32(os.fsencode(path.name)):08x}"


def _opened_stream(path: Path | None) -> BinaryIO:
    if path is None:
        return open(STANDARD_OUTPUT, "wb", closefd=False)
    # Opening /dev/stdout anew would empty a file that the shell has opened for appending.
    number = descriptor(path)
    return open(path, "wb") if number is None else open(number, "wb", closefd=False)


def abandon_all() -> None:
    """For a process that must end without unwinding."""
    for outbox in [*_unfinished] * 2:  # One's folder may hold another's files.
        outbox.clear_up()


def descriptor(path: Path) -> int | None:
    """The number of the open file that a path such as /dev/stdout or /dev/fd/3 stands for, also through links."""
    for _ in range(40):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    return None


def is_stream(path: Path) -> bool:
    """A device, a pipe or a file that is already open, none of which can be replaced."""
    return descriptor(path) is not None or (os.path.exists(path) and not path.is_file())


def fits_in_memory(size: int) -> bool:
    return size <= limits.memory_bytes() // 4


def require_disk(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise ConvError(f"the result needs {limits.in_bytes(size)}, and {folder} has {limits.in_bytes(free)} free")


def mapped(file: BinaryIO, shape: Shape, dtype: np.dtype) -> Array:
    """An array that lives in `file`, from its current position."""
    start = file.tell()
    file.flush()
    if hasattr(os, "posix_fallocate"):  # Without it, a full disk would end the process with a signal.
        os.posix_fallocate(file.fileno(), start, prod(shape) * dtype.itemsize)
    return np.asarray(np.memmap(file, dtype, "r+", start, shape))


def anywhere(shape: Shape, dtype: np.dtype) -> Array:
    """An `Allocate`: in memory if that is comfortable, and else in a nameless temporary file."""
    size = prod(shape) * dtype.itemsize
    if fits_in_memory(size):
        return np.empty(shape, dtype)
    import tempfile

    require_disk(Path(tempfile.gettempdir()), size)
    with tempfile.TemporaryFile() as file:
        return mapped(file, shape, dtype)
