"""Layers whose windows leave missing cells out. Inside a network, a missing cell is NaN.

Without these steps NaN spreads to every window that holds it, which is the rule `spread`.
"""

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, setting
from convcli.layers.layer import Layer, Step
from convcli.layers.normalized import Certainty, FillIn, Normalize, UncertainCells, is_blur
from convcli.layers.sliding import centre_cells

_MISSING = Certainty(has_missing=True)


def leaving_out_missing(layer: Layer) -> Layer:
    """Add the steps for the rule `ignore` or `fill` to a layer. One without a window simply passes NaN on."""
    if not layer.geometry:
        return layer
    if layer.description.transposed:
        remedy = f"Fill in the missing cells first, or add {setting('missing', 'spread')}."
        raise ConvError("a transposed convolution cannot skip missing cells", remedy)
    steps: list[Step] = list(layer.steps)
    # A maximum or a median skips NaN by itself, and the steps for alpha deal with missing cells too.
    if not (layer.reduction.picks or any(isinstance(step, Normalize | FillIn) for step in steps)):
        steps.append(_step_for(layer))

    # An output of a pooling that shrinks the input stands for its whole window, and not for the cell at its centre.
    shrinks = layer.description.global_ or any(axis.stride > 1 for axis in layer.geometry)
    if layer.input.missing == "ignore" and not (layer.reduction.is_pooling and shrinks):
        steps.insert(0, _StayMissing())
    return layer.replace(steps=tuple(steps))


def _step_for(layer: Layer) -> Step:
    if is_blur(layer):
        return Normalize(_MISSING)
    return Normalize.for_unsharp_mask(layer, _MISSING) or FillIn(layer, _MISSING)


class _StayMissing(UncertainCells):
    """An output is missing if the cell at its window's centre is, in any channel that it reads."""

    certainty = _MISSING
    sums_words = "set to missing if the centre of the window is missing"

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        backend = super().backend(layer, xs, region)
        source = PaddedInput(xs[0], layer.geometry, xs[0].dtype, layer.padding.mode)
        filters = layer.reduction.channel_unit  # in each group
        channels = layer.input.shape[1] * filters // layer.output.shape[1]

        def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
            sums = backend.compute(tile, scratch, target)
            groups = np.array(tile.channels) // filters
            read = range(groups[0] * channels, (groups[-1] + 1) * channels)
            is_missing = np.isnan(source.read(centre_cells(layer.geometry, tile).with_channels(read)))
            if filters > 1 or channels > 1:
                by_group = is_missing.reshape(len(sums), -1, channels, *sums.shape[2:]).any(2)
                is_missing = by_group[:, groups - groups[0]]
            np.copyto(sums, np.nan, where=is_missing)
            return sums

        return backend.with_compute(compute)
