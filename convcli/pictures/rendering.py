"""A network's tensors as pictures: the plan for writing its output to a file, and a thumbnail of its input."""

from math import prod

import numpy as np

from convcli.engine.arrays import Array, LazyArray, extent, memory_order, type_extent
from convcli.engine.tiles import Tile
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.geometry import Shape, ceil_div
from convcli.layers.alpha import opaque_level
from convcli.layers.kinds import layer_class_of
from convcli.layers.settings import Description
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.pictures.metadata import PictureChange
from convcli.pictures.tones import ToneMapping, choose_tone, filters_each_channel
from convcli.pictures.volumes import as_pages
from convcli.pictures.writing import PictureFile, is_grid, max_sample_bits


def as_frames(x: Array, source: PictureInfo | None) -> Array:
    """Reshape (N, C, ...) to (frames, H, W, C). A signal becomes one row, and a volume's slices become frames.

    If the volumes come from the stack `source`, their slices get the order that its pages have.
    """
    if source and x.ndim == 5:
        return as_pages(np.moveaxis(x, 1, -1), source)
    return np.moveaxis(x, 1, -1).reshape(frames_shape(x.shape))


def from_frames(frames: Array, shape: Shape, source: PictureInfo | None) -> Array:
    """Undo `as_frames`, for an array that had this shape."""
    images, _, *sides = shape
    if source and len(shape) == 5:
        numbers = np.arange(len(frames)).reshape(images, sides[0], 1, 1, 1)
        frames = frames[np.argsort(as_pages(numbers, source).ravel())]
    return np.moveaxis(frames.reshape(images, *sides, -1), -1, 1)


def frames_shape(shape: Shape) -> Shape:
    """Return the shape that `as_frames` gives to an array of this shape."""
    images, channels, *sides = shape
    *depth, height, width = (1, 1, *sides)
    return images * prod(depth), height, width, channels


def plan_picture(
    network: Network, source: PictureInfo | None, format_name: str, style: PictureStyle
) -> tuple[PictureFile, ToneMapping]:
    """Decide how the network's output will be written as a picture, before any of it is computed.

    `source` is what the input's file said about its pixels, if the input was a picture.
    """
    output = network.output
    keeps_channels = all(map(filters_each_channel, network.layers))
    # Alpha that was filtered as plain data is still the picture's alpha.
    has_alpha = bool(output.extra or (source and source.alpha and keeps_channels))
    change = PictureChange(
        strides=(_total_stride(network, axis=-1), _total_stride(network, axis=-2)),
        colours=output.shape[1] - 1 if has_alpha else output.shape[1],
        alpha=has_alpha,
        keeps_images=output.rank > 0 and output.shape[2:-2] == network.x.shape[2:-2],
        keeps_channels=keeps_channels,
        depth=(output.shape[2], _total_stride(network, axis=-3)) if output.rank == 3 else None,
    )
    tone_style = style
    if style.range == "auto" and is_grid(format_name, change, style):
        tone_style = style._replace(range="each")
    tone = choose_tone(network, tone_style, max_sample_bits(format_name, change, style))
    tone = tone._replace(is_linear_light=network.input.linear and keeps_channels)
    source = source or PictureInfo()
    if format_name == "tif" and not is_grid(format_name, change, style):
        tone = tone._replace(no_data=_no_data_of_output(network.input, tone.dtype))
        source = source._replace(no_data=tone.no_data)
    return PictureFile(frames_shape(output.shape), tone.dtype, source, change, format_name, style), tone


def _no_data_of_output(input: Input, dtype: np.dtype) -> float | None:
    """Choose the value that marks a missing cell in a TIFF of this type: the input's, if the type can hold it."""
    no_data = input.no_data
    if no_data is None:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return no_data if np.isfinite(dtype.type(no_data)) == np.isfinite(float(no_data)) else np.nan
    lowest, highest = type_extent(dtype)
    if lowest <= no_data <= highest and no_data == int(no_data):
        return int(no_data)
    return lowest if input.missing_cells else None


def thumbnail(network: Network, max_rows: int, max_columns: int, image: int = 0) -> Array:
    """Shrink one image of a 2-D input to fit a size. The result has shape (H, W, 3), and levels in 0..255."""
    dtype = network.x.dtype
    values = _shrink(network, 0, image, max_rows, max_columns)
    colours = values[:3] if network.infos[0].data_channels == 3 else values[:1]
    low, high = type_extent(dtype) if dtype.kind == "u" and network.input.is_picture else extent(colours)
    return _as_rgb(colours, low, high, values[-1], opaque_level(network.infos[0]))


def output_thumbnail(network: Network, max_side: int, image: int, channel: int | None) -> Array:
    """Make a `thumbnail` of the output, or of one channel of it. Results that are not pixel levels are stretched."""
    values = _shrink(network, network.graph.last, image, max_side, max_side)
    is_colour = channel is None and network.output.data_channels == 3
    colours = values[:3] if is_colour else values[[channel or 0]]
    tone = choose_tone(network, PictureStyle("auto", grid=False, quality=None), max_bits=8)
    low, high = (tone.low, tone.high) if tone.rule == "clip" and network.input.is_picture else extent(colours)
    return _as_rgb(colours, low, high, values[-1], tone.opaque)


def _as_rgb(colours: Array, low: float, high: float, alpha: Array, opaque: float) -> Array:
    """Map one or three planes from low..high to (H, W, 3) levels. `opaque` is 0 if there is no alpha."""
    brightness = (colours - low) / ((high - low) or 1)
    if opaque:
        brightness = 0.5 + (brightness - 0.5) * alpha / opaque  # Transparent pixels fade to mid-grey.
    levels = np.rint(255 * brightness.clip(0, 1)).astype(int)
    return np.broadcast_to(levels, (3, *levels.shape[1:])).transpose(1, 2, 0)


def _shrink(network: Network, tensor: int, image: int, max_rows: int, max_columns: int) -> Array:
    """Average blocks of one image of the tensor with this number, and return finite values of shape (C, H, W)."""
    x = network.lazily()[tensor]
    _, channels, height, width = x.shape
    factor = max(ceil_div(height, max_rows), ceil_div(width, max_columns))
    one_image = LazyArray(
        (1, channels, height, width), x.dtype, memory_order(x), lambda index: x[image : image + 1, *index[1:]]
    )
    info = network.infos[tensor]._replace(shape=one_image.shape)
    average = Description("pool", mode="avg", size=[min(factor, height), min(factor, width)], ceil=True)
    layer = info.extra.bind(average, [info]) if info.extra else layer_class_of(average)(average, [info])
    averages = layer.sums([one_image], Tile.whole(layer.output.shape))[0]
    return np.nan_to_num(averages.astype(float), posinf=0, neginf=0)


def _total_stride(network: Network, axis: int) -> float:
    """Return the distance between neighbouring output pixels, in input pixels. `axis` counts from the end."""
    total_strides = [1.0]  # for the input, and then for each layer's output
    for layer, sources in zip(network.layers, network.sources, strict=True):
        stride: float = layer.geometry[axis].stride if len(layer.geometry) >= -axis else 1
        if layer.description.transposed:
            stride = stride**-1
        total_strides.append(total_strides[sources[0]] * stride)
    return total_strides[-1]
