"""Binary array files: .npy, .npz, .safetensors and raw words. Pickles are never loaded."""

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
from convcli.files.modifiers import Modifiers
from convcli.files.tensor import Tensor
from convcli.geometry import Shape
from convcli.layers.dtypes import real_array

if TYPE_CHECKING:
    from zipfile import ZipFile

_MIN_MAPPED_BYTES = 2**25
_FLOAT8_TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@contextmanager
def decoding(format_name: str) -> Iterator[None]:
    """Report any error in the block as a damaged file. Decoders raise errors of every type for those."""
    try:
        yield
    except ConvError, MemoryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:120] or type(error).__name__
        raise ConvError(
            f"this {format_name} file is damaged, incomplete or of an unsupported kind ({reason})",
            "Save or download the file again.",
        ) from None


def read_npy(file: BinaryIO) -> Tensor:
    """Read a .npy file. A large one is memory-mapped."""
    with decoding(".npy"):
        shape, fortran_order, dtype = _read_npy_header(file)
        start = file.tell()
        size = prod(shape) * dtype.itemsize
        available = file.seek(0, os.SEEK_END) - start
        if available < size:
            raise EOFError(f"shape {shape} needs {size:,} bytes, but the file has only {available:,}")
        file.seek(start + size)
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise ConvError("the file holds several arrays, one after another", "Save each array in a separate file.")
        array = _read_bytes(file, start, size).view(dtype).reshape(shape, order="F" if fortran_order else "C")
        return Tensor(real_array(array), "npy")


def read_raw(file: BinaryIO, modifiers: Modifiers, dump_type: WordType | None) -> Tensor:
    """Read a file without a header as a flat array. Its type comes from the modifiers, or else from `dump_type`."""
    modifiers.allow_only("raw bytes", "raw", "big_endian")
    word_type = modifiers.type or dump_type
    if word_type is None:
        raise ConvError(
            "a file of raw bytes does not say its type or shape", "Add them after the file's name, like :int8:28x28."
        )
    size = file.seek(0, os.SEEK_END)
    if size % word_type.bytes:
        message = (
            f"the file has {size} bytes, which is not a multiple of {word_type.bytes}, "
            f"the size of one {word_type} value"
        )
        raise ConvError(message, "Add the right type after the file's name, like :int16.")
    data = _read_bytes(file, 0, size)
    byte_order = ">" if modifiers.big_endian else "<"
    if word_type.kind == "bfloat":
        return Tensor(word_type.from_bits(data.view(f"{byte_order}u2")), "bin")
    return Tensor(data.view(f"{byte_order}{word_type.dtype.char}"), "bin")


def read_npz(file: BinaryIO, modifier_parts: list[str]) -> Tensor:
    """Read the array that the modifiers name from an .npz archive."""
    from zipfile import ZipFile

    with decoding(".npz"), ZipFile(file) as archive:
        headers = _read_npz_headers(archive)
        if not headers:
            raise ConvError(
                "this zip archive holds no arrays",
                "Save a spreadsheet as CSV, and a PyTorch or Keras model as .safetensors. "
                "convcli never loads pickle files.",
            )

        def load(name: str) -> Array:
            with archive.open(f"{name}.npy") as stream:
                shape, _, dtype = _read_npy_header(stream)
                limits.require_memory(
                    prod(shape) * dtype.itemsize,
                    f"'{name}'",
                    "Save it as a .npy file, which may be larger than memory.",
                )
                stream.seek(0)
                return npy.read_array(stream, allow_pickle=False)

        shapes = {name: shape for name, (shape, _, _) in headers.items()}
        return _load_chosen_array(shapes, modifier_parts, load)


def read_safetensors(file: BinaryIO, path: Path | None, modifier_parts: list[str]) -> Tensor:
    """Read the array that the modifiers name from a .safetensors file."""
    import ml_dtypes  # Importing it also teaches NumPy bfloat16.
    from safetensors import safe_open

    if path is None or not path.is_file():
        raise ConvError(
            "a .safetensors file cannot be read from a pipe", "Give the file's name and the array's name, as FILE:NAME."
        )
    with decoding(".safetensors"), safe_open(path, "numpy") as model:

        def load(name: str) -> Array:
            entry = model.get_slice(name)
            if float8 := _FLOAT8_TYPES.get(entry.get_dtype()):  # safetensors gives these to PyTorch only.
                array = _read_safetensors_bytes(file, name).view(getattr(ml_dtypes, float8)).reshape(entry.get_shape())
            else:
                array = model.get_tensor(name)
            return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)

        names = model.keys()
        return _load_chosen_array(
            {name: tuple(model.get_slice(name).get_shape()) for name in names}, modifier_parts, load
        )


def contents(path: Path) -> dict[str, tuple[Shape, str]]:
    """Return the shape and type of each array in an .npz or .safetensors file."""
    from zipfile import ZipFile, is_zipfile

    with about(str(path)), decoding(".npz or .safetensors"):
        if is_zipfile(path):
            with ZipFile(path) as archive:
                return {name: (shape, dtype.name) for name, (shape, _, dtype) in _read_npz_headers(archive).items()}
        from safetensors import safe_open

        with safe_open(path, "numpy") as model:
            names = model.keys()
            entries = {name: model.get_slice(name) for name in names}
            return {name: (tuple(entry.get_shape()), entry.get_dtype()) for name, entry in entries.items()}


def write_npy_header(file: BinaryIO, shape: Shape, dtype: np.dtype) -> None:
    npy.write_array_header_1_0(file, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})


def write_npy(file: BinaryIO, array: Array) -> None:
    """Write `array` in the .npy format. Unlike `numpy.save`, this works on a pipe."""
    write_npy_header(file, array.shape, array.dtype)
    file.write(np.ascontiguousarray(array).data)


def _read_bytes(file: BinaryIO, start: int, size: int) -> Array:
    """Return `size` bytes of the file, from offset `start`. A large range is memory-mapped instead of copied."""
    if size >= _MIN_MAPPED_BYTES:
        return np.asarray(np.memmap(file, np.uint8, "r", start, size))
    file.seek(start)
    data = np.empty(size, np.uint8)
    return data[: file.readinto(data)]  # type: ignore[attr-defined]


def _read_safetensors_bytes(file: BinaryIO, name: str) -> Array:
    """Return the bytes of one array, which are found through the file's JSON header."""
    file.seek(0)
    header_size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_size))
    start, stop = header[name]["data_offsets"]
    return _read_bytes(file, file.tell() + start, stop - start)


def _read_npy_header(stream: IO[bytes], refuse_objects: bool = True) -> tuple[Shape, bool, np.dtype]:
    """Return an array's shape, whether it is in Fortran order, and its type."""
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject and refuse_objects:
        raise ConvError(
            "the file holds pickled Python objects, and loading them could run code",
            "Save an array that holds only numbers.",
        )
    return shape, fortran_order, dtype


def _read_npz_headers(archive: ZipFile) -> dict[str, tuple[Shape, bool, np.dtype]]:
    headers = {}
    for entry in archive.namelist():
        if entry.endswith(".npy"):
            with archive.open(entry) as stream:
                headers[entry.removesuffix(".npy")] = _read_npy_header(stream, refuse_objects=False)
    return headers


def _load_chosen_array(shapes: Mapping[str, Shape], modifier_parts: list[str], load: Callable[[str], Array]) -> Tensor:
    """Load the array that the modifiers choose from an archive, together with its bias if it has one."""
    modifiers = Modifiers.parse(modifier_parts, shapes)
    modifiers.allow_only("an archive of arrays", "name")
    weights_first = sorted(shapes, key=lambda name: len(shapes[name]) != 4)
    name = modifiers.choose_array({name: str(shapes[name]) for name in weights_first})
    bias = None
    # The bias of conv1.weight is conv1.bias, and that of W1 is b1.
    for bias_name in (re.sub(r"(weight|kernel)$", "bias", name), re.sub(r"\bW(?=\d*$)", "b", name)):
        if bias_name != name and len(shapes.get(bias_name, ())) == 1:
            bias = load(bias_name)
            break
    return modifiers.applied_to(Tensor(real_array(load(name)), "npy", bias=bias))
