"""Choosing where a result goes and in which format, and writing it there as an array file."""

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
    allocate_anywhere,
    descriptor,
    fits_in_memory,
    is_stream,
    memory_mapped_array,
    require_disk,
)
from convcli.geometry import Shape

TEXT_FORMATS = ("csv", "json", "hex", "mem", "h")
TENSOR_FORMATS = ("npy", "bin", *TEXT_FORMATS)
PICTURE_FORMATS = ("png", "jpg", "tif", "webp", "avif", "gif", "bmp", "pnm", "ppm", "pgm")
RANGES = ("auto", "clip", "abs", "stretch", "each")
METADATA_LEVELS = ("none", "basic", "all")
COMPRESSIONS = ("none", "deflate", "lzw", "zstd")
HEIC_EXTENSIONS = (".heic", ".heif", ".hif")
_READ_ONLY_EXTENSIONS = (*HEIC_EXTENSIONS, ".pam", ".pbm", ".pfm")
_ALIASES = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tiff": "tif", "apng": "png"}


def format_of(extension: str) -> str | None:
    """Return the format that an extension such as `.JPEG` stands for, or None if convcli cannot write it."""
    name = extension.lower().removeprefix(".")
    name = _ALIASES.get(name, name)
    return name if name in TENSOR_FORMATS + PICTURE_FORMATS else None


def is_picture_extension(extension: str) -> bool:
    """Return whether the extension belongs to a picture format, even one that convcli can only read."""
    return format_of(extension) in PICTURE_FORMATS or extension.lower() in _READ_ONLY_EXTENSIONS


def known_format(extension: str) -> str:
    """Return the format that an extension stands for, or raise an error if convcli cannot write it."""
    if extension.lower().removeprefix(".") in ("heic", "heif"):
        raise ConvError("convcli can read HEIC, but cannot write it", "Write a .jpg, .avif or .png file.")
    format_name = format_of(extension)
    if format_name is None:
        raise unknown_name("format", extension.removeprefix("."), TENSOR_FORMATS + PICTURE_FORMATS)
    return format_name


class PictureStyle(NamedTuple):
    """The options for writing a picture. A field is None if the user did not give that option."""

    range: str
    """How values become pixel levels: one of `RANGES`, or "exact" for a checked file that holds the values."""
    grid: bool
    quality: int | None
    metadata: str | None = None
    """One of `METADATA_LEVELS`."""
    bits: int | None = None
    compression: str | None = None
    """One of `COMPRESSIONS`."""
    is_editor: bool = False
    """Whether to use a picture editor's defaults: basic metadata, and results that fill the levels."""


class Destination(NamedTuple):
    """Where a result is written, and in which format."""

    path: Path | None
    """The file to write, or None for standard output."""
    format: str

    @classmethod
    def of(cls, path: Path | None, requested_format: str | None, default_format: str = "npy") -> Destination:
        """Choose the format from `--format` and the path's extension. Only a stream gets `default_format`."""
        if path is None or is_stream(path):
            format_of_path = format_of(path.suffix) if path else None
            stream = cls(path, known_format(requested_format or format_of_path or default_format))
            if stream.is_standard_output and stream.format not in TEXT_FORMATS and sys.stdout.isatty():
                alternative = f"add {setting('format', 'csv')}" if default_format == "npy" else "write a file"
                raise ConvError(
                    f"{stream.format} is a binary format, so it cannot be printed in a terminal",
                    f"Send it to another program with |, or {alternative}.",
                )
            return stream
        if not (requested_format or path.suffix):
            remedy = f"Add an extension, such as .{default_format}. For a folder, end the name with /."
            raise ConvError(f"{path} has no extension, so its format is not known", remedy)
        if requested_format and format_of(path.suffix) not in (None, known_format(requested_format)):
            raise ConvError(
                f"{setting('format', requested_format)} does not match the extension of {path}",
                f"Remove {setting('format')}, or change the extension.",
            )
        return cls(path, known_format(requested_format or path.suffix))

    @property
    def is_standard_output(self) -> bool:
        return self.path is None or descriptor(self.path) == STANDARD_OUTPUT

    @property
    def name(self) -> str:
        return f"standard output, as {self.format}" if self.path is None else str(self.path)

    def require_room(self, shape: Shape, dtype: np.dtype) -> None:
        """Refuse a result that is too large to write as text, or too large for the disk."""
        if self.format in TEXT_FORMATS:
            limits.enforce(prod(shape), limits.TEXT_RESULT_VALUES, "values for a text file", "Write a .npy file.")
        elif self.path is not None and not is_stream(self.path):
            require_disk(self.path.parent, prod(shape) * dtype.itemsize)


class TensorFile:
    """Allocates the array for a result, and saves it.

    If the result is too large for memory and goes to a .npy file, the array is that file, memory-mapped.
    """

    def __init__(self, outbox: Outbox, destination: Destination) -> None:
        self.outbox = outbox
        self.destination = destination
        self._is_memory_mapped = False

    def allocate(self, shape: Shape, dtype: np.dtype) -> Array:
        """Return an uninitialised array to compute the result into."""
        path, format_name = self.destination
        self.destination.require_room(shape, dtype)
        if fits_in_memory(prod(shape) * dtype.itemsize) or format_name != "npy" or path is None or is_stream(path):
            return allocate_anywhere(shape, dtype)
        self._is_memory_mapped = True
        with self.outbox.open(path) as file:
            binary.write_npy_header(file, shape, dtype)
            return memory_mapped_array(file, shape, dtype)

    def save(self, array: Array, axes: str, word_type: WordType | None = None) -> None:
        """Write the result. `word_type` is the values' type, if that has fewer bits than the array's."""
        if self._is_memory_mapped:
            return
        path, format_name = self.destination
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
            write = writers.get(format_name, vectors.write_hex)
            label = vectors.ArrayLabel(path.stem if path else "out", axes, word_type or WordType.of(array.dtype))
            write(file, array, label)
