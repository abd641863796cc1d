"""From an argument to a tensor. A file's contents decide how it is read, not its name."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convcli.errors import ConvError, about
from convcli.formats import arrays
from convcli.formats.tensor import Tensor
from convcli.layers.frames import real_array

_HEAD_BYTES = 512
_PICTURES = {
    "png": rb"\x89PNG",
    "jpg": rb"\xff\xd8\xff",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "avif": rb"....ftyp(....){0,8}avi[fs]",
    "pnm": rb"P[1-6Ff]\s+(#[^\n]*\s+|#[^\n]*$)*(\d+\s+(#[^\n]*\s+)*\d+\s|$)|P7\s+[#A-Z]",
}
_UNSUPPORTED = {
    rb"\x80[\x02-\x05]": ("a pickle, and loading one could run code", "Save the array with numpy.save."),
    rb"....ftyp(hei|hev|mif1)": ("a HEIC picture, which is not supported", "Export it as JPEG, PNG or AVIF."),
    rb"MATLAB \d": ("a binary MATLAB file, which is not supported", "Save the matrix with writematrix."),
    rb"%%MatrixMarket": ("a MatrixMarket file, which is not supported", "Save the dense matrix as CSV or .npy."),
    rb"(?i)\s*<(!doctype|html|\?xml|svg)": ("a web page or XML, not a picture or a matrix", "Did a download fail?"),
    rb"\x89HDF": ("an HDF5 file, which is not supported", "Save the weights as .npy, .npz or .safetensors."),
}


def read(argument: str, folder: Path = Path(), dump_type: np.dtype | None = None) -> Tensor:
    """A file, `file:name`, `-` or a typed matrix. `dump_type` is the type of a dump that does not state its own."""
    path, member = locate(argument, folder)
    if path is None and argument != "-":
        if not looks_typed(argument):
            raise missing(argument, folder)
        from convcli.formats import text

        return text.parse(argument, typed=True)
    with about("standard input" if path is None else argument), _opened(path) as file:
        tensor = _read_file(file, path, member, dump_type)
        return replace(tensor, array=real_array(tensor.array))


def locate(argument: str, folder: Path = Path()) -> tuple[Path | None, str | None]:
    """The file that an argument names, if any, and the array's name within it."""
    if argument in ("-", ""):
        return None, None
    ends = [len(argument), *(found.start() for found in re.finditer(":", argument[:4096]) if found.start())]
    for end in ends:
        path = folder / os.path.expanduser(argument[:end])
        if os.path.exists(path) and (end == len(argument) or os.path.isfile(path)):
            return path, argument[end + 1 :] or None
    return None, None


def picture_format_at(path: str | Path) -> str | None:
    """Only a regular file is looked into: a pipe can be read just once."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _picture_format(file.read(_HEAD_BYTES))
    return None


def _picture_format(head: bytes) -> str | None:
    return next((name for name, signature in _PICTURES.items() if re.match(signature, head, re.DOTALL)), None)


def looks_typed(argument: str) -> bool:
    if re.search(r"\.[A-Za-z]\w\w+(:[^:]*)?$|\.h$", argument) and not re.search(r"\d\.[eE]\d+$", argument):
        return False
    return bool(re.search(r"[,;\n]|^\W*(nan|inf)$|^[^A-Za-z]*\d([^A-Za-z]|[eE]|x\d)*$|^\s*[\[({]|array\(", argument))


def missing(argument: str, folder: Path) -> ConvError:
    from difflib import get_close_matches

    path = folder / argument
    names = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    nearest = get_close_matches(path.name, names[:2000], n=1, cutoff=0.75)
    guess = f"; did you mean {Path(argument).with_name(nearest[0])}?" if nearest else ""
    return ConvError(
        f"no such file: {argument}{guess}", "Give a file, - for standard input, or a matrix like '1,2;3,4'."
    )


@contextmanager
def _opened(path: Path | None) -> Iterator[BinaryIO]:
    if path is not None and path.is_dir():
        raise ConvError("this is a folder", f"Name the files in it, such as {path / '*.png'}.")
    with open(sys.stdin.fileno() if path is None else path, "rb", closefd=path is not None) as file:
        if path is not None and path.is_file():
            yield file
            return
        from tempfile import SpooledTemporaryFile

        with SpooledTemporaryFile(2**25) as copy:  # Readers seek, and a pipe cannot.
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy  # type: ignore[misc]


def _read_file(file: BinaryIO, path: Path | None, member: str | None, dump_type: np.dtype | None) -> Tensor:
    suffix = path.suffix.lower() if path else ""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if not head:
        raise ConvError("there is nothing in it")
    if suffix in (".hex", ".mem") or (suffix == ".bin" and dump_type is not None):
        from convcli.formats import vectors

        return vectors.read_raw(file, dump_type) if suffix == ".bin" else vectors.read_hex(file, dump_type)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return arrays.read_npz(file, member)
    if head[4:9] == b"\0\0\0\0{":
        return arrays.read_safetensors(file, path, member)
    if suffix == ".bin" and b"\0" in head and not head.startswith((b"\x93NUMPY", b"\x80")):
        raise ConvError("a raw file states no shape or type, so only --check reads it", "Save it as .npy or text.")
    if member is not None:
        raise ConvError(f"only .npz and .safetensors files hold named arrays, so there is no '{member}'")
    if head.startswith(b"\x93NUMPY"):
        return arrays.read_npy(file)
    return _read_picture_or_text(file, head, suffix)


def _read_picture_or_text(file: BinaryIO, head: bytes, suffix: str) -> Tensor:
    if name := _picture_format(head):
        from convcli.formats.pictures.reading import read_picture

        return read_picture(file, name)
    for signature, (what, remedy) in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise ConvError(f"this is {what}", remedy)
    from convcli.formats import text

    return text.read(file, suffix)
