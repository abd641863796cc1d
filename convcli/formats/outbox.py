"""Safe writing: the files of one job appear whole and together, or not at all."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, about
from convcli.geometry import Shape


class Outbox:
    """Files are written under a temporary name, and renamed when the block ends without an error."""

    def __init__(self) -> None:
        self._staged: list[tuple[Path, Path]] = []

    def __enter__(self) -> "Outbox":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            for temporary, path in self._staged if failure is None else ():
                with about(str(path)):
                    os.replace(temporary, path)
        finally:
            for temporary, _path in self._staged:
                with suppress(OSError):
                    temporary.unlink()

    @contextmanager
    def open(self, path: Path | None) -> Iterator[BinaryIO]:
        """A file to write to. None is standard output."""
        with about("standard output" if path is None else str(path)):
            if path is None or is_stream(path):
                with open(sys.stdout.fileno() if path is None else path, "wb", closefd=path is not None) as file:
                    yield file
                return
            path = Path(os.path.realpath(path))  # Write through a link, not over it.
            old_mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
            if old_mode is not None and not os.access(path, os.W_OK):
                raise ConvError("the file is read-only")
            temporary = path.with_name(f".convcli-{os.urandom(6).hex()}.tmp")
            self._staged.append((temporary, path))
            with open(temporary, "x+b") as file:
                if old_mode is not None:
                    temporary.chmod(old_mode)  # A private file stays private.
                yield file


@contextmanager
def folder_for_outputs(folder: Path | None) -> Iterator[None]:
    """Make the folder, and take it away again if nothing was put there."""
    new = [] if folder is None else [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        if folder is not None:
            with about(str(folder)):
                folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


def is_stream(path: Path) -> bool:
    """A device or a pipe, which cannot be replaced."""
    return str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/")) or (
        os.path.exists(path) and not path.is_file()
    )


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
