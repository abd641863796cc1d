"""Where each result goes, and writing it there. Files that would clash are refused before any work is done."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

from convcli import limits, loading
from convcli.cli.options import OutputOptions
from convcli.engine.arrays import Allocate, empty_in_order
from convcli.engine.backend import copy, stored
from convcli.engine.tiles import interleaved
from convcli.errors import ConvError
from convcli.files.outbox import STANDARD_OUTPUT, Outbox, allocate_anywhere, descriptor, is_stream
from convcli.files.tensor import PictureInfo
from convcli.files.writing import (
    HEIC_EXTENSIONS,
    PICTURE_FORMATS,
    Destination,
    PictureStyle,
    TensorFile,
    format_of,
    is_picture_extension,
    known_format,
)
from convcli.network.run import Run

SummaryLines = list[tuple[str, str]]
"""Lines of the summary, each as a label and a text."""

_WRITTEN_AS = {"pnm": "tif", "heic": "jpg"}  # These formats can be read but not written.


# Naming the output files.


def output_folder(options: OutputOptions) -> Path | None:
    """Return the folder that -o names, or None if it does not name one."""
    name = options.output
    if name and (name.endswith(("/", os.sep)) or os.path.isdir(name)):
        return Path(name)
    return None


def destinations(
    inputs: Sequence[str], options: OutputOptions, format_is_shared: bool = False, default_format: str = "npy"
) -> list[Destination | None]:
    """Return where each input's result goes, which is None without -o.

    If `format_is_shared`, then --format is there for --dump, and the extension of -o takes precedence over it.
    """
    if options.output is None:
        return [None] * len(inputs)
    if not options.output:
        raise ConvError("-o is empty", "Give a file name, a folder such as out/, or - for standard output.")
    if folder := output_folder(options):
        return [Destination.of(folder / output_name(argument, options.format), None) for argument in inputs]
    if len(inputs) > 1:
        raise ConvError(
            f"there are {len(inputs)} inputs, but {options.output} can hold only one result",
            "Give a folder, such as -o out/.",
        )
    path = None if options.output == "-" else Path(options.output)
    if path is not None and not os.path.isdir(path.parent):
        raise ConvError(f"cannot write {path}: there is no folder {path.parent}", "Create the folder first.")
    follows_extension = format_is_shared and path is not None and format_of(path.suffix)
    return [Destination.of(path, None if follows_extension else options.format, default_format)]


def output_name(argument: str, format_name: str | None, avoids_clashes: bool = False) -> str:
    """Name the file for an input's result in an output folder.

    If `avoids_clashes`, and a.tif lies beside another picture named a, it is converted to a.tif.jpg instead of a.jpg.
    A HEIC file is always treated so, because its format changes without anyone asking for it.
    """
    name = _plain_output_name(argument, format_name)
    path = Path(argument)
    avoids_clashes = avoids_clashes or path.suffix.lower() in HEIC_EXTENSIONS
    if avoids_clashes and name != path.name and os.path.isfile(argument) and _shares_its_stem(path):
        return path.name + Path(name).suffix
    return name


def _plain_output_name(argument: str, format_name: str | None) -> str:
    path, member = loading.locate(argument)
    if path is None:
        if loading.is_standard_input(argument):
            path = Path("stdin")
        elif loading.is_random(argument):
            path = Path("random")
        elif loading.looks_typed(argument):
            path = Path("matrix")
        else:
            path = Path(argument)
    stem = path.stem
    if member:
        stem += "." + member.replace("/", "_").replace("\\", "_")
    if format_name:
        known_format(format_name)
        return f"{stem}.{format_name.removeprefix('.')}"
    if format_of(path.suffix) in (*PICTURE_FORMATS, "csv", "json"):
        return stem + path.suffix
    if picture_format := loading.picture_format_at(path):  # It is a picture with an extension that we do not write.
        return f"{stem}.{_WRITTEN_AS.get(picture_format, picture_format)}"
    return f"{stem}.npy"


def _shares_its_stem(path: Path) -> bool:
    """Tell whether the name of another picture in the same folder differs only in its extension."""
    stems = _picture_stems(path.parent.absolute(), path.parent.stat().st_mtime_ns)
    return stems[path.stem.casefold()] > 1


@lru_cache(16)
def _picture_stems(folder: Path, modified_ns: int) -> Counter[str]:
    """Count a folder's pictures by their stems. `modified_ns` only keeps the cache from going stale."""
    return Counter(path.stem.casefold() for path in folder.iterdir() if is_picture_extension(path.suffix))


# Protecting files.


class Guard:
    """Keeps outputs from overwriting each other, and from overwriting an input unless `force` is set."""

    def __init__(self, inputs: Iterable[Path | int], force: bool) -> None:
        self.force = force
        self._inputs = {_identity(file) for file in inputs if os.path.exists(file)}
        self._owners: dict[str, str] = {}

    def claim(self, path: Path | None, owner: str) -> None:
        """Reserve an output file for `owner`, which is an input or a flag. A `path` of None is standard output."""
        if path is None or is_stream(path):
            number = STANDARD_OUTPUT if path is None else descriptor(path)
            if number is not None and os.path.isfile(number) and _identity(number) in self._inputs:
                raise ConvError(
                    f"{path or 'standard output'} is redirected to an input file, which would be damaged",
                    "Send the output to another file.",
                )
            return
        name = _real_name(path)
        if name in self._owners:
            raise ConvError(
                f"{self._owners[name]} and {owner} would both be written to {path}", "Give them different names."
            )
        self._owners[name] = owner
        if self.is_input(path) and not self.force:
            raise ConvError(
                f"{path} is an input, and would be overwritten",
                "Choose another name for the output. To replace the input, add --force.",
            )

    def is_input(self, path: Path) -> bool:
        return os.path.exists(path) and _identity(path) in self._inputs

    def is_output(self, path: Path) -> bool:
        return _real_name(path) in self._owners


def _real_name(path: Path) -> str:
    name = os.path.realpath(path)
    return name.casefold() if sys.platform in ("darwin", "win32") else name


def _identity(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


# Writing a result.


def write_result(
    run: Run,
    source: PictureInfo | None,
    outbox: Outbox,
    destination: Destination,
    style: PictureStyle,
    keep: bool = False,
) -> SummaryLines:
    """Make the forward pass and write its output. If `keep` is set, the run holds every layer's output afterwards.

    `source` describes the input, if that is a picture.
    """
    if destination.format in PICTURE_FORMATS:
        return _write_picture(run, source, outbox, destination, style, keep)
    file = TensorFile(outbox, destination)
    compute_once(run, keep, file.allocate)
    layout = run.network.output_layout
    file.save(layout.from_engine(stored(run.output)), layout.axes, run.network.output.word)
    return []


def compute_once(run: Run, keep: bool, allocate: Allocate | None = None) -> None:
    """Make the forward pass, unless a check of the gradients has made it already."""
    if not run.has_every_tensor:
        run.compute(allocate, keep)


def require_printable(shape: tuple[int, ...]) -> None:
    limits.enforce(prod(shape), limits.TEXT_RESULT_VALUES, "values as JSON", "Add -o FILE.npy.")


def output_as_json(run: Run) -> Any:
    from convcli.files.vectors import jsonable

    return jsonable(run.network.output_layout.from_engine(stored(run.output)))


def _write_picture(
    run: Run, source: PictureInfo | None, outbox: Outbox, destination: Destination, style: PictureStyle, keep: bool
) -> SummaryLines:
    from convcli.pictures.metadata import metadata_level_in_place
    from convcli.pictures.rendering import as_frames, plan_picture

    is_in_place = source is not None and _is_same_file(source.source, destination.path)
    if source and is_in_place and style.metadata is None:
        style = style._replace(metadata=metadata_level_in_place(source, destination.format))
    if not style.metadata:
        style = style._replace(metadata="basic" if style.is_editor else "none")
    picture, tone = plan_picture(run.network, source, destination.format, style)
    if is_in_place:
        picture.require_as_good_as_source()

    shape = run.network.output.shape
    pixels = empty_in_order(shape, tone.dtype, interleaved(len(shape)), allocate_anywhere)
    if keep or tone.needs_result:
        compute_once(run, keep)
        tone = tone.fitted(run.output)
        copy(run.output, pixels, tone.pixels)
    else:  # Each tile becomes pixels at once, so the wider values are never held.
        run.compute_into(pixels, tone.pixels)

    arranged, notes = picture.arrange(as_frames(pixels, source), tone.maps_about_zero())
    with outbox.open(destination.path) as file:
        picture.encode(file, arranged)
    lines = [("pixels", str(tone)), *(("format", note) for note in notes)]
    if picture.dropped:
        lines.append(("dropped", f"{', '.join(picture.dropped)} (--metadata {style.metadata})"))
    return lines


def _is_same_file(source: str | int | None, destination: Path | None) -> bool:
    if source is None or destination is None:
        return False
    try:
        return os.path.samestat(os.stat(source), os.stat(destination))
    except OSError:
        return False
