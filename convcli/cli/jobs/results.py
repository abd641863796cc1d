"""Computing a network's result, and sending it where it is to go."""

import os
from math import prod
from pathlib import Path
from typing import Any

from convcli import limits
from convcli.engine.arrays import Allocate, Readable, empty_in_order
from convcli.engine.backend import copy, stored
from convcli.engine.tiles import interleaved
from convcli.files.outbox import Outbox, allocate_anywhere
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PICTURE_FORMATS, Destination, PictureStyle, TensorFile
from convcli.network.network import Forward, Network

Lines = list[tuple[str, str]]

_SMALL_VALUES = 2**26


def produce(
    network: Network,
    source: PictureInfo | None,
    outbox: Outbox,
    destination: Destination | None,
    style: PictureStyle,
    keep: bool,
) -> tuple[Forward, Lines]:
    """The forward pass, and lines for the summary. If `keep`, every layer's output is held."""
    if destination is None:
        return _compute(network, allocate_anywhere, keep), []
    if destination.format in PICTURE_FORMATS:
        return _write_picture(network, source, outbox, destination, style, keep)
    file = TensorFile(outbox, destination)
    done = _compute(network, file.allocate, keep)
    file.save(
        network.output_layout.from_engine(stored(done.tensors[-1])), network.output_layout.axes, network.output.word
    )
    return done, []


def is_small(network: Network) -> bool:
    """A larger result that nobody keeps is only computed where it is shown."""
    return all(prod(layer.output.shape) <= _SMALL_VALUES for layer in network.layers)


def require_printable(shape: tuple[int, ...]) -> None:
    limits.enforce(prod(shape), limits.TEXT_RESULT_VALUES, "values as JSON", "Add -o FILE.npy.")


def as_json(network: Network, out: Readable) -> Any:
    from convcli.files.vectors import jsonable

    return jsonable(network.output_layout.from_engine(stored(out)))


def _compute(network: Network, allocate: Allocate, keep: bool) -> Forward:
    out = network.output_layout.to_engine(allocate(network.output_shape, network.output.dtype))
    done = network.forward(out, allocate_anywhere, keep)
    return done._replace(tensors=[*done.tensors[:-1], out])


def _write_picture(
    network: Network,
    source: PictureInfo | None,
    outbox: Outbox,
    destination: Destination,
    style: PictureStyle,
    keep: bool,
) -> tuple[Forward, Lines]:
    from convcli.pictures.metadata import metadata_level_in_place
    from convcli.pictures.rendering import as_frames, plan_picture

    is_in_place = source is not None and _is_same_file(source.source, destination.path)
    if source and is_in_place and style.metadata is None:
        style = style._replace(metadata=metadata_level_in_place(source, destination.format))
    style = style._replace(metadata=style.metadata or ("basic" if style.is_editor else "none"))
    picture, tone = plan_picture(network, source, destination.format, style)
    if is_in_place:
        picture.require_as_good_as_source()
    pixels = empty_in_order(network.output.shape, tone.dtype, interleaved(len(network.output.shape)), allocate_anywhere)
    if keep or tone.needs_result:
        done = _compute(network, allocate_anywhere, keep)
        tone = tone.fitted(done.tensors[-1])
        copy(done.tensors[-1], pixels, tone.pixels)
    else:  # Each tile becomes pixels at once, so the wider values are never held.
        done = network.forward(pixels, allocate_anywhere, then=tone.pixels)
    arranged, notes = picture.arrange(as_frames(pixels))
    with outbox.open(destination.path) as file:
        picture.encode(file, arranged)
    lines = [("pixels", str(tone)), *(("format", note) for note in notes)]
    if picture.dropped:
        lines.append(("dropped", f"{', '.join(picture.dropped)} (--metadata {style.metadata})"))
    return done, lines


def _is_same_file(source: str | int | None, destination: Path | None) -> bool:
    if source is None or destination is None:
        return False
    try:
        return os.path.samestat(os.stat(source), os.stat(destination))
    except OSError:
        return False
