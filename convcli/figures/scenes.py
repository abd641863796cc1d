"""Which figure a layer gets, and which part of it."""

from collections.abc import Callable

import numpy as np

from convcli.engine.arrays import Readable
from convcli.errors import ConvError
from convcli.explain.excerpt import Excerpt, Focus, weight_in_focus
from convcli.explain.output import index_in
from convcli.figures import forward, gradients
from convcli.figures.description import Figure, Key, Thumbnail
from convcli.figures.panels import Panels
from convcli.geometry import WindowGeometry
from convcli.layers.conv import Conv, weights_of
from convcli.layers.pool import Pool
from convcli.layers.records import Gradients
from convcli.layers.sliding import Sliding
from convcli.network.network import Backward, Network
from convcli.notation import counted, describe_border, describe_window, times
from convcli.pictures.rendering import thumbnail

_THUMBNAIL_SIDE = 400


@np.errstate(all="ignore")
def figure_of(
    network: Network,
    backward: Backward | None = None,
    explain: str | None = None,
    bare: bool = False,
    with_col: bool = True,
) -> Figure:
    """Of a network's only layer: its backward pass, if there is one and `explain` does not ask for an output.

    A `bare` figure has no numbers.
    """
    (layer,) = network.layers
    if not isinstance(layer, Conv | Pool):
        raise ConvError("a figure shows one kernel, and edge strength has two", "Draw one, such as sobel-x.")
    stage, _, index = (explain or "").rpartition(":")
    stage = {"dx": "dx", "dw": "dW", "db": "db"}.get(stage.strip().lower().removeprefix("1."), "output")
    if explain is not None and stage == "output":
        backward = None
    focus, key = (Focus(), None) if explain is None else _focus(network, layer, stage, index)
    panels = Panels(Excerpt(layer, focus, network.input.is_picture and not bare), bare)
    if backward:
        figure = _backward(layer)(network, panels, backward.tensors[-1], backward.layers[0])
    else:
        figure = (forward.transposed_figure if layer.description.transposed else forward.sliding_figure)(
            network, panels
        )
    return figure._replace(
        title=_title(layer) + ", backward" * bool(backward),
        note="; ".join([_window(panels.excerpt), *_left_out(panels.excerpt)]),
        equations=figure.equations if with_col else figure.equations[:-1],
        still=figure.still if key is None else figure.answers[key],
        thumbnail=None if bare else _thumbnail(network, panels.excerpt),
    )


def _backward(layer: Sliding) -> Callable[[Network, Panels, Readable, Gradients], Figure]:
    if isinstance(layer, Pool):
        return gradients.of_pooling
    return gradients.of_transposed if layer.description.transposed else gradients.of_convolution


def _focus(network: Network, layer: Sliding, stage: str, index: str) -> tuple[Focus, Key]:
    """What must be shown to answer for one value, and that value's key."""
    is_transposed = layer.description.transposed
    if stage == "dW":
        assert isinstance(layer, Conv)
        focus = weight_in_focus(layer, index_in(index, weights_of(layer).values.shape, stage))
        return focus, (stage, focus.filter or 0, focus.channel or 0, *(focus.tap or ()))
    if stage == "db":
        (channel,) = index_in(index, layer.output.shape[1:2], stage)
        return Focus(channel=channel) if is_transposed else Focus(filter=channel), (stage, channel)
    layout, shape = (
        (network.layout, network.input_shape) if stage == "dx" else (network.output_layout, network.output_shape)
    )
    image, channel, *place = layout.engine(index_in(index, shape, stage), missing=0)
    if (stage == "dx") == is_transposed:
        return Focus(image, filter=channel, position=tuple(place)), (stage, channel, *place)
    return Focus(image, channel=channel, cell=tuple(place)), (stage, channel, *place)


def _title(layer: Sliding) -> str:
    if isinstance(layer, Pool):
        return "Average pooling" if layer.reduction.is_average else "Max pooling"
    return "Transposed convolution" if layer.description.transposed else "Convolution"


def _window(excerpt: Excerpt) -> str:
    layer, geometry = excerpt.layer, WindowGeometry(excerpt.geometry[excerpt.is_row :])
    words = f"window {times(geometry.size)}, {describe_window(geometry)}"
    if not any(geometry.pad):
        return words
    is_ignored = isinstance(layer, Pool) and not layer.padding.counts
    remark = ", which is cropped away" if layer.description.transposed else ", which takes no part" * is_ignored
    return words + describe_border(layer.padding.mode, layer.padding.value) + remark


def _left_out(excerpt: Excerpt) -> list[str]:
    layer, parts = excerpt.layer, []
    inputs, outputs = (excerpt.channels, excerpt.filters)[:: -1 if layer.description.transposed else 1]
    images, channels = layer.input.shape[:2]
    if images > 1:
        parts.append(f"image {excerpt.image} of {images:,}")
    if len(inputs) < channels:
        parts.append(
            f"channel {inputs[0]} of {channels:,}"
            if len(inputs) == 1
            else f"{len(inputs)} of {counted(channels, 'channel')}"
        )
    if len(excerpt.group_filters) * len(excerpt.group_channels) > 1 and len(outputs) < layer.output.shape[1]:
        parts.append(f"{len(outputs)} of {counted(layer.output.shape[1], 'filter')}")
    return [f"showing {', '.join(parts)}"] if parts else []


def _thumbnail(network: Network, excerpt: Excerpt) -> Thumbnail | None:
    if excerpt.is_integer_valued or len(excerpt.geometry) != 2 or min(network.x.shape[2:]) == 1:
        return None
    rows, columns = excerpt.positions if excerpt.layer.description.transposed else excerpt.cells
    height, width = network.x.shape[2:]
    crop = (columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height)
    left, top, right, bottom = (min(max(part, 0), 1) for part in crop)
    return Thumbnail(thumbnail(network, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, excerpt.image), (left, top, right, bottom))
