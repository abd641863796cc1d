"""From a network's result to a picture file."""

import numpy as np

from convcli.engine.arrays import Array, LazyArray, extent, memory_order, type_extent
from convcli.engine.tiles import Tile
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.layers.alpha import opaque_level
from convcli.layers.pool import Pool
from convcli.layers.settings import Description
from convcli.network.network import Network
from convcli.pictures.metadata import PictureChange
from convcli.pictures.tones import Tone, choose_tone, filters_each_channel
from convcli.pictures.writing import PictureFile, is_grid, max_sample_bits


def as_frames(x: Array) -> Array:
    """(N, C, ...) as (frames, H, W, C). A signal is one row, and a volume's slices are frames."""
    height, width = (1, 1, *x.shape[2:])[-2:]
    return np.moveaxis(x, 1, -1).reshape(-1, height, width, x.shape[1])


def plan_picture(
    network: Network, source: PictureInfo | None, name: str, style: PictureStyle
) -> tuple[PictureFile, Tone]:
    """`source` is what the input's file said about its pixels, and `name` the output's format."""
    shape = as_frames(np.broadcast_to(0, network.output.shape)).shape
    keeps_channels = all(map(filters_each_channel, network.layers))
    # Alpha that was filtered as plain data is still the picture's alpha.
    alpha = bool(network.output.extra or (source and source.alpha and keeps_channels))
    change = PictureChange(
        strides=(_spacing(network, -1), _spacing(network, -2)),
        colours=network.output.shape[1] - alpha,
        alpha=alpha,
        keeps_images=network.output.rank > 0 and network.output.shape[2:-2] == network.x.shape[2:-2],
        keeps_channels=keeps_channels,
    )
    wanted = "each" if style.range == "auto" and is_grid(name, change, style) else style.range
    tone = choose_tone(network, style._replace(range=wanted), max_sample_bits(name, change, style))
    return PictureFile(shape, tone.dtype, source or PictureInfo(), change, name, style), tone


def _spacing(network: Network, index: int) -> float:
    """How many input pixels lie between two output pixels along an axis."""
    spacings = [1.0]
    for layer, sources in zip(network.layers, network.sources, strict=True):
        stride = layer.geometry[index].stride if len(layer.geometry) >= -index else 1
        spacings.append(spacings[sources[0]] * stride ** (-1 if layer.description.transposed else 1))
    return spacings[-1]


# A network's input as a small picture.


def thumbnail(network: Network, most_rows: int, most_columns: int, image: int = 0) -> Array:
    """(H, W, 3) levels of 0..255, of one image of an input with two axes."""
    x, info = network.x, network.infos[0]
    opaque, colours = opaque_level(info), info.data_channels
    shrink = max(-(-x.shape[3] // most_columns), -(-x.shape[2] // most_rows))
    one = LazyArray((1, *x.shape[1:]), x.dtype, memory_order(x), lambda index: x[image : image + 1, *index[1:]])
    average = Description("pool", mode="avg", size=[min(shrink, side) for side in x.shape[2:]], ceil=True)
    inputs = [info._replace(shape=one.shape)]
    layer = info.extra.bind(average, inputs) if info.extra else Pool(average, inputs)
    values = np.nan_to_num(layer.sums([one], Tile.whole(layer.output.shape))[0].astype(float), posinf=0, neginf=0)
    shown = values[: 3 if colours == 3 else 1]
    low, high = type_extent(x.dtype) if x.dtype.kind == "u" and network.input.is_picture else extent(shown)
    levels = (shown - low) / ((high - low) or 1)
    if opaque:
        levels = 0.5 + (levels - 0.5) * values[-1] / opaque
    return np.broadcast_to(np.rint(255 * levels.clip(0, 1)).astype(int), (3, *levels.shape[1:])).transpose(1, 2, 0)
