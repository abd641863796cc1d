"""Binary arrays: NumPy's and safetensors' files, and raw words. Pickles are never loaded."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.lib import format as npy

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about
from convcli.files.modifiers import Declaration
from convcli.files.tensor import Tensor
from convcli.geometry import Shape
from convcli.layers.dtypes import real_array

if TYPE_CHECKING:
    from zipfile import ZipFile

_MAPPED_FROM_BYTES = 2**25
_FLOAT8_TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Decoders report a damaged file with errors of every type."""
    try:
        yield
    except ConvError, MemoryError:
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
        file.seek(start + size)
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise ConvError("it holds several arrays, one after another", "Save each in a file of its own.")
        array = _stored(file, start, size).view(dtype).reshape(shape, order="F" if fortran else "C")
        return Tensor(real_array(array), "npy")


def read_raw(file: BinaryIO, declared: Declaration, dump_type: WordType | None) -> Tensor:
    declared.allow("raw bytes", "raw", "big_endian")
    if (word := declared.type or dump_type) is None:
        raise ConvError("raw bytes state no type or shape", "Add them after the name, like :int8:28x28.")
    if (size := file.seek(0, os.SEEK_END)) % word.bytes:
        remedy = "Add their type after the name, like :int16."
        raise ConvError(f"{size} bytes are not a whole number of {word} words, of {word.bytes} bytes each", remedy)
    data, order = _stored(file, 0, size), ">" if declared.big_endian else "<"
    if word.kind == "bfloat":
        return Tensor(word.from_bits(data.view(f"{order}u2")), "bin")
    return Tensor(data.view(f"{order}{word.dtype.char}"), "bin")


def read_npz(file: BinaryIO, words: list[str]) -> Tensor:
    from zipfile import ZipFile

    with decoding(".npz"), ZipFile(file) as archive:
        if not (headers := _headers(archive)):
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

        return _pick({name: header[0] for name, header in headers.items()}, words, load)


def read_safetensors(file: BinaryIO, path: Path | None, words: list[str]) -> Tensor:
    import ml_dtypes  # Importing it also teaches NumPy bfloat16.
    from safetensors import safe_open

    if path is None or not path.is_file():
        raise ConvError("a .safetensors file cannot be read from a pipe", "Give it as FILE:NAME.")
    with decoding(".safetensors"), safe_open(path, "numpy") as model:

        def load(name: str) -> Array:
            stored = model.get_slice(name)
            if float8 := _FLOAT8_TYPES.get(stored.get_dtype()):  # safetensors gives these to PyTorch only.
                array = _tensor_bytes(file, name).view(getattr(ml_dtypes, float8)).reshape(stored.get_shape())
            else:
                array = model.get_tensor(name)
            return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)

        names = model.keys()
        return _pick({name: tuple(model.get_slice(name).get_shape()) for name in names}, words, load)


def contents(path: Path) -> dict[str, tuple[Shape, str]]:
    """The shape and type of each array in an .npz or .safetensors file."""
    from zipfile import ZipFile, is_zipfile

    with about(str(path)), decoding(".npz or .safetensors"):
        if is_zipfile(path):
            with ZipFile(path) as archive:
                return {name: (shape, dtype.name) for name, (shape, _, dtype) in _headers(archive).items()}
        from safetensors import safe_open

        with safe_open(path, "numpy") as model:
            names = model.keys()
            stored = {name: model.get_slice(name) for name in names}
            return {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in stored.items()}


def _headers(archive: ZipFile) -> dict[str, tuple[Shape, bool, np.dtype]]:
    headers = {}
    for entry in archive.namelist():
        if entry.endswith(".npy"):
            with archive.open(entry) as stream:
                headers[entry.removesuffix(".npy")] = _header(stream, refuse_objects=False)
    return headers


def write_npy_header(file: BinaryIO, shape: Shape, dtype: np.dtype) -> None:
    npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})


def write_npy(file: BinaryIO, array: Array) -> None:
    """Unlike `numpy.save`, this works on a pipe."""
    write_npy_header(file, array.shape, array.dtype)
    file.write(np.ascontiguousarray(array).data)


def _stored(file: BinaryIO, start: int, size: int) -> Array:
    """Some of a file's bytes."""
    if size >= _MAPPED_FROM_BYTES:
        return np.asarray(np.memmap(file, np.uint8, "r", start, size))
    file.seek(start)
    data = np.empty(size, np.uint8)
    return data[: file.readinto(data)]  # type: ignore[attr-defined]


def _tensor_bytes(file: BinaryIO, name: str) -> Array:
    file.seek(0)
    start, stop = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]["data_offsets"]
    return _stored(file, file.tell() + start, stop - start)


def _header(stream: IO[bytes], refuse_objects: bool = True) -> tuple[Shape, bool, np.dtype]:
    first_version = npy.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)
    if dtype.hasobject and refuse_objects:
        raise ConvError("it holds pickled Python objects, and loading them could run code", "Save plain numbers.")
    return shape, fortran, dtype


def _pick(shapes: Mapping[str, Shape], words: list[str], load: Callable[[str], Array]) -> Tensor:
    declared = Declaration.of(words, shapes)
    declared.allow("an archive of arrays", "name")
    weights_first = sorted(shapes, key=lambda name: len(shapes[name]) != 4)
    name = declared.chosen({name: str(shapes[name]) for name in weights_first})
    siblings = (re.sub(r"(weight|kernel)$", "bias", name), re.sub(r"\bW(?=\d*$)", "b", name))
    bias = next((load(other) for other in siblings if other != name and len(shapes.get(other, ())) == 1), None)
    return declared.applied_to(Tensor(real_array(load(name)), "npy", bias=bias))
