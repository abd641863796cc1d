"""From a network's result to a picture file."""

import numpy as np

from convcli.engine.arrays import Array
from convcli.formats.picture import Picture
from convcli.formats.pictures.changes import Change
from convcli.formats.pictures.writing import PictureFile, holds_bits, is_grid
from convcli.formats.writing import PictureStyle
from convcli.network import Network
from convcli.pictures.tones import Tone, choose_tone, filters_each_channel


def as_frames(x: Array) -> Array:
    """(N, C, ...) as (frames, H, W, C). A signal is one row, and a volume's slices are frames."""
    height, width = (1, 1, *x.shape[2:])[-2:]
    return np.moveaxis(x, 1, -1).reshape(-1, height, width, x.shape[1])


def plan_picture(network: Network, source: Picture | None, name: str, style: PictureStyle) -> tuple[PictureFile, Tone]:
    """`source` is what the input's file said about its pixels, and `name` the output's format."""
    shape = as_frames(np.broadcast_to(0, network.output.shape)).shape
    keeps_channels = all(map(filters_each_channel, network.layers))
    # Alpha that was filtered as plain data is still the picture's alpha.
    alpha = bool(network.output.extra or (source and source.alpha and keeps_channels))
    change = Change(
        strides=(_spacing(network, -1), _spacing(network, -2)),
        colours=network.output.shape[1] - alpha,
        alpha=alpha,
        keeps_images=network.output.rank > 0 and network.output.shape[2:-2] == network.x.shape[2:-2],
        keeps_channels=keeps_channels,
    )
    wanted = "each" if style.range == "auto" and is_grid(name, change, style) else style.range
    tone = choose_tone(network, style._replace(range=wanted), holds_bits(name, change, style))
    return PictureFile(shape, tone.dtype, source or Picture(), change, name, style), tone


def _spacing(network: Network, index: int) -> float:
    """How many input pixels lie between two output pixels along an axis."""
    spacings = [1.0]
    for layer, sources in zip(network.layers, network.sources, strict=True):
        stride = layer.plan[index].stride if len(layer.plan) >= -index else 1
        spacings.append(spacings[sources[0]] * stride ** (-1 if layer.description.transposed else 1))
    return spacings[-1]
