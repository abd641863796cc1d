"""Where a result goes, in which format, and writing it there."""

import sys
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting, unknown_name
from convcli.files import binary
from convcli.files.outbox import (
    STANDARD_OUTPUT,
    Outbox,
    anywhere,
    descriptor,
    fits_in_memory,
    is_stream,
    mapped,
    require_disk,
)
from convcli.geometry import Shape

TEXT_FORMATS = ("csv", "json", "hex", "mem", "h")
TENSOR_FORMATS = ("npy", "bin", *TEXT_FORMATS)
PICTURE_FORMATS = ("png", "jpg", "tif", "webp", "avif", "gif", "bmp", "pnm", "ppm", "pgm")
RANGES = ("auto", "clip", "abs", "stretch", "each")
METADATA_LEVELS = ("none", "basic", "all")
COMPRESSIONS = ("none", "deflate", "lzw", "zstd")
HEIC_ENDINGS = (".heic", ".heif", ".hif")
_ONLY_READ = (*HEIC_ENDINGS, ".pam", ".pbm", ".pfm")
_ALIASES = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tiff": "tif", "apng": "png"}


def format_of(ending: str) -> str | None:
    name = ending.lower().removeprefix(".")
    name = _ALIASES.get(name, name)
    return name if name in TENSOR_FORMATS + PICTURE_FORMATS else None


def is_picture_ending(ending: str) -> bool:
    return format_of(ending) in PICTURE_FORMATS or ending.lower() in _ONLY_READ


def known_format(ending: str) -> str:
    if ending.lower().removeprefix(".") in ("heic", "heif"):
        raise ConvError("HEIC is only read", "Write .jpg, .avif or .png.")
    if (name := format_of(ending)) is None:
        raise unknown_name("format", ending.removeprefix("."), TENSOR_FORMATS + PICTURE_FORMATS)
    return name


class PictureStyle(NamedTuple):
    range: str
    grid: bool
    quality: int | None
    """If it was asked for."""
    metadata: str | None = None
    """One of `METADATA_LEVELS`, if it was asked for."""
    bits: int | None = None
    compression: str | None = None
    """One of `COMPRESSIONS`, if it was asked for."""
    is_editor: bool = False
    """A picture editor's defaults: basic metadata, and results that fill the levels."""


class Destination(NamedTuple):
    path: Path | None
    """None is standard output."""
    format: str

    @classmethod
    def of(cls, path: Path | None, wanted: str | None, usual: str = "npy") -> Destination:
        if path is None or is_stream(path):
            found = cls(path, known_format(wanted or (path and format_of(path.suffix)) or usual))
            if found.is_standard_output and found.format not in TEXT_FORMATS and sys.stdout.isatty():
                raise ConvError(
                    f"{found.format} is binary, and the output is a terminal",
                    f"Pipe it, or add {setting('format', 'csv')}." if usual == "npy" else "Pipe it, or write a file.",
                )
            return found
        if not (wanted or path.suffix):
            raise ConvError(
                f"{path} has no ending to tell its format", f"Add one, such as .{usual}, or a / for a folder."
            )
        if wanted and format_of(path.suffix) not in (None, known_format(wanted)):
            raise ConvError(f"{setting('format', wanted)} contradicts the ending of {path}", "Leave it out.")
        return cls(path, known_format(wanted or path.suffix))

    @property
    def is_standard_output(self) -> bool:
        return self.path is None or descriptor(self.path) == STANDARD_OUTPUT

    @property
    def name(self) -> str:
        return f"standard output, as {self.format}" if self.path is None else str(self.path)

    def require_room(self, shape: Shape, dtype: np.dtype) -> None:
        if self.format in TEXT_FORMATS:
            limits.enforce(prod(shape), limits.TEXT_RESULT_VALUES, "values as text", "Write a .npy file.")
        elif self.path is not None and not is_stream(self.path):
            require_disk(self.path.parent, prod(shape) * dtype.itemsize)


class TensorFile:
    """Makes the array for a result, and saves it. A .npy file too large for memory is itself that array."""

    def __init__(self, outbox: Outbox, destination: Destination) -> None:
        self.outbox, self.destination, self.in_place = outbox, destination, False

    def allocate(self, shape: Shape, dtype: np.dtype) -> Array:
        path, format_name = self.destination
        self.destination.require_room(shape, dtype)
        if fits_in_memory(prod(shape) * dtype.itemsize) or format_name != "npy" or path is None or is_stream(path):
            return anywhere(shape, dtype)
        self.in_place = True
        with self.outbox.open(path) as file:
            binary.write_npy_header(file, shape, dtype)
            return mapped(file, shape, dtype)

    def save(self, array: Array, axes: str, word: WordType | None = None) -> None:
        """`word` is the values' type, if that has fewer bits than the array's."""
        path, format_name = self.destination
        if self.in_place:
            return
        self.destination.require_room(array.shape, array.dtype)
        with self.outbox.open(path) as file:
            if format_name == "npy":
                binary.write_npy(file, array)
                return
            from convcli.files import vectors

            writers = {
                "csv": vectors.write_csv,
                "json": vectors.write_json,
                "bin": vectors.write_raw,
                "h": vectors.write_c,
            }
            label = vectors.Label(path.stem if path else "out", axes, word or WordType.of(array.dtype))
            writers.get(format_name, vectors.write_hex)(file, array, label)
