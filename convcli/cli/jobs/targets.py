"""Which file each input's result goes to. Clashes are refused before any work."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from convcli import loading
from convcli.cli.options import OutputOptions
from convcli.errors import ConvError
from convcli.files.outbox import STANDARD_OUTPUT, descriptor, is_stream
from convcli.files.writing import (
    HEIC_EXTENSIONS,
    PICTURE_FORMATS,
    Destination,
    format_of,
    is_picture_extension,
    known_format,
)

_WRITTEN_AS = {"pnm": "tif", "heic": "jpg"}


def output_folder(options: OutputOptions) -> Path | None:
    name = options.output
    return Path(name) if name and (name.endswith(("/", os.sep)) or os.path.isdir(name)) else None


def destinations(
    inputs: Sequence[str], options: OutputOptions, format_is_shared: bool = False, usual_format: str = "npy"
) -> list[Destination | None]:
    """If `format_is_shared`, `--format` is there for `--dump`, and a file's own ending goes first."""
    if options.output is None:
        return [None] * len(inputs)
    if not options.output:
        raise ConvError("-o is empty", "Give a file, a folder/ or - for standard output.")
    if (folder := output_folder(options)) is not None:
        return [Destination.of(folder / name_for(argument, options.format), None) for argument in inputs]
    if len(inputs) > 1:
        raise ConvError(f"{len(inputs)} inputs cannot all go to {options.output}", "Give a folder, such as -o out/.")
    path = None if options.output == "-" else Path(options.output)
    if path is not None and not os.path.isdir(path.parent):
        raise ConvError(f"cannot write {path}: there is no folder {path.parent}", "Make it first.")
    own_ending = format_is_shared and path is not None and format_of(path.suffix)
    return [Destination.of(path, None if own_ending else options.format, usual_format)]


class Guard:
    """Keeps outputs off each other, and off the inputs unless that is forced."""

    def __init__(self, inputs: Iterable[Path | int], force: bool) -> None:
        self._inputs = {_identity(file) for file in inputs if os.path.exists(file)}
        self.force = force
        self._claimed: dict[str, str] = {}

    def claim(self, path: Path | None, owner: str) -> None:
        """None is standard output."""
        if path is None or is_stream(path):
            number = STANDARD_OUTPUT if path is None else descriptor(path)
            if number is not None and os.path.isfile(number) and _identity(number) in self._inputs:
                raise ConvError(f"{path or 'standard output'} leads into an input", "Write another file.")
            return
        name = _real_name(path)
        if name in self._claimed:
            raise ConvError(
                f"{self._claimed[name]} and {owner} would both be written to {path}", "Give them other names."
            )
        self._claimed[name] = owner
        if self.is_input(path) and not self.force:
            raise ConvError(f"{path} is an input, and would be overwritten", "Choose another name, or add --force.")

    def is_input(self, path: Path) -> bool:
        return os.path.exists(path) and _identity(path) in self._inputs

    def is_output(self, path: Path) -> bool:
        return _real_name(path) in self._claimed


def _real_name(path: Path) -> str:
    name = os.path.realpath(path)
    return name.casefold() if sys.platform in ("darwin", "win32") else name


def _identity(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def name_for(argument: str, wanted: str | None, keeps_apart: bool = False) -> str:
    """If `keeps_apart`, a picture that changes its format keeps clear of a namesake beside it: a.tif.jpg.

    HEIC always does, as nobody asks for its change.
    """
    name, path = _plain_name(argument, wanted), Path(argument)
    keeps_apart = keeps_apart or path.suffix.lower() in HEIC_EXTENSIONS
    if keeps_apart and name != path.name and os.path.isfile(argument) and has_namesake(path):
        return path.name + Path(name).suffix
    return name


def has_namesake(path: Path) -> bool:
    """Whether another picture in its folder differs only in the ending."""
    return _picture_stems(path.parent.absolute(), path.parent.stat().st_mtime_ns)[path.stem.casefold()] > 1


@lru_cache(16)
def _picture_stems(folder: Path, changed: int) -> Counter[str]:
    return Counter(each.stem.casefold() for each in folder.iterdir() if is_picture_extension(each.suffix))


def _plain_name(argument: str, wanted: str | None) -> str:
    path, member = loading.locate(argument)
    if path is None:
        is_piped = loading.is_standard_input(argument)
        path = Path("stdin" if is_piped else "matrix" if loading.looks_typed(argument) else argument)
    stem = path.stem + (f".{member}".replace("/", "_").replace("\\", "_") if member else "")
    if wanted:
        known_format(wanted)
        return f"{stem}.{wanted.removeprefix('.')}"
    if format_of(path.suffix) in (*PICTURE_FORMATS, "csv", "json"):
        return stem + path.suffix
    picture = loading.picture_format_at(path)  # under an ending that we do not write
    return f"{stem}.{_WRITTEN_AS.get(picture, picture) if picture else 'npy'}"
