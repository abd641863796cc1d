"""NumPy's and safetensors' files. Pickles are never loaded."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, unknown_name
from convcli.formats.tensor import Tensor
from convcli.geometry import Shape

_MAPPED_FROM_BYTES = 2**25


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Decoders report a damaged file with errors of every type."""
    try:
        yield
    except (ConvError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:120] or type(error).__name__
        raise ConvError(
            f"this {what} file is damaged, cut short or of a rare kind ({reason})", "Save it again."
        ) from None


def read_npy(file: BinaryIO) -> Tensor:
    with decoding(".npy"):
        shape, fortran, dtype = _header(file)
        start, size = file.tell(), prod(shape) * dtype.itemsize
        if (stored := file.seek(0, os.SEEK_END) - start) < size:
            raise EOFError(f"shape {shape} needs {size:,} bytes, and it has {stored:,}")
        if size >= _MAPPED_FROM_BYTES:
            return Tensor(np.asarray(np.memmap(file, dtype, "r", start, shape, "F" if fortran else "C")), "npy")
        file.seek(0)
        return Tensor(npy.read_array(file, allow_pickle=False), "npy")


def read_npz(file: BinaryIO, member: str | None) -> Tensor:
    from zipfile import ZipFile

    with decoding(".npz"), ZipFile(file) as archive:
        headers = {}
        for entry in archive.namelist():
            if entry.endswith(".npy"):
                with archive.open(entry) as stream:
                    headers[entry.removesuffix(".npy")] = _header(stream, refuse_objects=False)
        if not headers:
            remedy = (
                "Save a spreadsheet as CSV, and a PyTorch or Keras model as .safetensors; pickles are never loaded."
            )
            raise ConvError("this zip archive holds no arrays", remedy)

        def load(name: str) -> Array:
            with archive.open(f"{name}.npy") as stream:
                shape, _, dtype = _header(stream)
                limits.require_memory(prod(shape) * dtype.itemsize, f"'{name}'", "Large arrays stream as .npy files.")
                stream.seek(0)
                return npy.read_array(stream, allow_pickle=False)

        return _pick({name: header[0] for name, header in headers.items()}, member, load)


def read_safetensors(file: BinaryIO, path: Path | None, member: str | None) -> Tensor:
    import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
    from safetensors import safe_open

    if path is None or not path.is_file():
        raise ConvError("a .safetensors file cannot be read from a pipe", "Give it as FILE:NAME.")
    with decoding(".safetensors"), safe_open(path, "numpy") as model:

        def load(name: str) -> Array:
            array = model.get_tensor(name)
            return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)

        names = model.keys()
        return _pick({name: tuple(model.get_slice(name).get_shape()) for name in names}, member, load)


def write_npy_header(file: BinaryIO, shape: Shape, dtype: np.dtype) -> None:
    npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})


def write_npy(file: BinaryIO, array: Array) -> None:
    """Unlike `numpy.save`, this works on a pipe."""
    write_npy_header(file, array.shape, array.dtype)
    file.write(np.ascontiguousarray(array).data)


def _header(stream: IO[bytes], refuse_objects: bool = True) -> tuple[Shape, bool, np.dtype]:
    first_version = npy.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)
    if dtype.hasobject and refuse_objects:
        raise ConvError("it holds pickled Python objects, and loading them could run code", "Save plain numbers.")
    return shape, fortran, dtype


def _pick(shapes: Mapping[str, Shape], member: str | None, load: Callable[[str], Array]) -> Tensor:
    if member is None and len(shapes) != 1:
        names = sorted(shapes, key=lambda name: len(shapes[name]) != 4)
        listing = ", ".join(f"{name} {shapes[name]}" for name in names[:200]) + (", ..." if len(names) > 200 else "")
        raise ConvError(f"it holds {len(names)} arrays; pick one with FILE:NAME", listing)
    name = next(iter(shapes)) if member is None else member
    if name not in shapes:
        raise unknown_name("array", name, list(shapes))
    siblings = (re.sub(r"(weight|kernel)$", "bias", name), re.sub(r"\bW(?=\d*$)", "b", name))
    bias = next((load(other) for other in siblings if other != name and len(shapes.get(other, ())) == 1), None)
    return Tensor(load(name), "npy", bias=bias)
