"""The small pictures of the whole input and output, beside a figure that shows only a part of them."""

from collections.abc import Sequence

import numpy as np

from convcli.explain.excerpt import Excerpt
from convcli.figures.description import Thumbnail
from convcli.geometry import Shape
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.settings import QUANTIZING, Family, settings_in
from convcli.network.network import Network
from convcli.pictures.rendering import output_thumbnail, thumbnail
from convcli.pictures.tones import filters_each_channel

_THUMBNAIL_SIDE = 400


def thumbnails_of(network: Network, excerpt: Excerpt, with_output: bool) -> list[Thumbnail]:
    """Make small pictures of a 2-D input and its output, if the panels show only a part of them."""
    if excerpt.is_uncut or len(excerpt.geometry) != 2 or min(network.x.shape[2:]) == 1:
        return []
    input_part: Sequence[Sequence[int]] = excerpt.cells
    output_part: Sequence[Sequence[int]] = excerpt.positions
    output_channel = excerpt.filter
    if excerpt.layer.description.transposed:
        input_part, output_part = output_part, input_part
        output_channel = excerpt.channel

    pixels = thumbnail(network, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE, excerpt.image)
    thumbnails = [Thumbnail("whole input", "input", pixels, _crop(input_part, network.x.shape))]
    if with_output and min(network.output.shape[2:]) > 1:
        has_feature_maps = network.output.shape[1] > 1 and not filters_each_channel(excerpt.layer)
        if has_feature_maps:
            title = f"whole output, filter {output_channel}"
            narrow_network, channel = _narrowed(network, output_channel)
            pixels = output_thumbnail(narrow_network, _THUMBNAIL_SIDE, excerpt.image, channel)
        else:
            title = "whole output"
            pixels = output_thumbnail(network, _THUMBNAIL_SIDE, excerpt.image, None)
        thumbnails.append(Thumbnail(title, "result", pixels, _crop(output_part, network.output.shape)))
    return thumbnails


def _narrowed(network: Network, channel: int) -> tuple[Network, int]:
    """Make a network that computes one output channel and few others, and give that channel's number in it.

    A layer computes all filters of a group together, so each group keeps only one of its filters.
    """
    (layer,) = network.layers
    weights = weights_of(layer)
    filters_per_group = len(weights.standard) // layer.parameters.groups
    if filters_per_group == 1 or layer.epilogue.activation.mixes_channels:
        return network, channel
    group, filter_in_group = divmod(channel, filters_per_group)
    kept = slice(filter_in_group, None, filters_per_group)

    # The layer's kernels are already flipped, and have their zero point subtracted.
    settings = dict.fromkeys(settings_in(Family.KERNEL_CHANGES, "kernel_zero", "filters", "size", "reflatten"))
    settings["kernel"] = weights.like(kernels_of(layer)[kept])
    settings["kernel_layout"] = weights.axes
    if layer.epilogue.bias is not None:
        settings["bias"] = layer.epilogue.bias[kept]
    (description,) = network.descriptions
    for name in QUANTIZING & description.given.keys():
        values = np.ravel(getattr(description, name))
        settings.setdefault(name, values[kept] if values.size > 1 else values)
    return Network(network.input, network.layout, [description.replace(**settings)]), group


def _crop(part: Sequence[Sequence[int]], shape: Shape) -> tuple[float, float, float, float]:
    """Give the edges of some rows and columns, as fractions of a tensor's height and width."""
    rows, columns = part
    height, width = shape[2:]
    edges = (columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height)
    left, top, right, bottom = (min(max(edge, 0), 1) for edge in edges)
    return left, top, right, bottom
