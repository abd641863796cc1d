"""Weights as the user holds them, and as the engine applies them.

Axes are named by letters: o for the layer's outputs, i for its inputs, and d, h and w for the window.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convcli import notation
from convcli.costs import count_groups
from convcli.engine.arrays import Array
from convcli.errors import ConvError, MisfitError, setting
from convcli.layers.records import ArrayInfo
from convcli.layers.settings import Description
from convcli.layout import reorder, window_letters
from convcli.notation import counted, times

_SPELLED = {"o": "FN", "i": "C", "d": "FD", "h": "FH", "w": "FW"}


class Weights(NamedTuple):
    values: Array
    axes: str
    """With neither o nor i, it is one kernel that filters each channel on its own."""
    rank: int
    groups: int = 1
    """Where i counts all channels and o one group's filters, as in transposed layers and Keras's depthwise form."""

    @property
    def is_one_kernel(self) -> bool:
        return "o" not in self.axes and "i" not in self.axes

    @property
    def standard_axes(self) -> str:
        return f"oi{window_letters(self.rank)}"

    @property
    def standard(self) -> Array:
        """(filters, the channels that each reads, window...)."""
        weights = reorder(self.values, self.axes, self.standard_axes)
        return exchanged(weights.swapaxes(0, 1), self.groups) if self.groups > 1 else weights

    def like(self, standard: Array) -> Array:
        """The way back from `standard`."""
        if self.groups > 1:
            standard = exchanged(standard, self.groups).swapaxes(0, 1)
        return reorder(standard, self.standard_axes, self.axes)

    def normalized(self) -> Weights:
        standard = self.standard
        each_filter = tuple(range(1, standard.ndim))
        totals = standard.sum(each_filter, np.float64, keepdims=True)
        if (np.abs(totals) <= 1e-6 * np.abs(standard, dtype=np.float64).sum(each_filter, keepdims=True)).any():
            raise ConvError(
                "the kernel sums to 0, so it cannot be made to sum to 1", f"Leave out {setting('normalize_kernel')}."
            )
        return self._replace(values=self.like(standard / totals))


def exchanged(weights: Array, groups: int) -> Array:
    """(A, B / groups, window...) as (B, A / groups, window...). Doing it twice changes nothing."""
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    return by_group.swapaxes(1, 2).reshape(-1, by_group.shape[1], *weights.shape[2:])


def spelled(axes: str) -> str:
    return f"({', '.join(_SPELLED[letter] for letter in axes)})"


def flipped_axes(description: Description, rank: int) -> str:
    letters, axis = window_letters(rank), description.flip_axis
    if axis == "none":
        return letters if description.flip else ""
    if axis not in letters:
        raise ConvError(f"the window has no axis {axis} to flip", f"Choose from: {', '.join(letters)}.")
    return axis


def flipped(standard: Array, letters: Iterable[str]) -> Array:
    axes = tuple(2 + window_letters(standard.ndim - 2).index(letter) for letter in letters)
    return np.flip(standard, axes) if axes else standard


def turned(weights: Weights, description: Description) -> Array:
    """`standard`, reflattened, transposed and flipped as far as the description says so."""
    standard = weights.standard
    if orders := description.reflatten:
        standard = _reflattened(standard, orders[0], orders[1], weights.groups if description.transposed else 1)
    return _flipped(_transposed(standard, description), description)


def turned_back(standard: Array, weights: Weights, description: Description) -> Array:
    """The way back from `turned`, to the form of the given `weights`."""
    standard = _transposed(_flipped(standard, description), description)
    if orders := description.reflatten:
        standard = _reflattened(standard, orders[1], orders[0], weights.groups if description.transposed else 1)
    return weights.like(standard)


def _reflattened(standard: Array, written: str, read: str, groups: int) -> Array:
    """`groups` is as in `Weights`."""
    axes = f"oi{window_letters(standard.ndim - 2)}"
    if sorted(written) != sorted(axes):
        raise ConvError(f"the order {written} does not fit weights with the axes {axes}")
    form = Weights(standard, axes, standard.ndim - 2, groups)
    stored = form.like(standard)
    misread = reorder(stored, axes, written).reshape(reorder(stored, axes, read).shape)
    return form._replace(values=misread, axes=read).standard


def _transposed(standard: Array, description: Description) -> Array:
    if description.transpose_kernel and standard.ndim < 4:
        raise ConvError(
            "a window of one axis has no rows and columns to swap", f"Leave out {setting('transpose_kernel')}."
        )
    return standard.swapaxes(-1, -2) if description.transpose_kernel else standard


def _flipped(standard: Array, description: Description) -> Array:
    return flipped(standard, flipped_axes(description, standard.ndim - 2))


# Telling which axis of given weights is which: from what fits, and never by a guess.


def usual_orders(description: Description, rank: int) -> tuple[str, str]:
    """PyTorch's and Keras's."""
    window = window_letters(rank)
    return (f"io{window}", f"{window}oi") if description.transposed else (f"oi{window}", f"{window}io")


def order_to_make(description: Description, x: ArrayInfo) -> str:
    """For weights that come from an initializer."""
    torch, keras = usual_orders(description, x.rank)
    return _spelled_order(description, x.rank) or (torch if x.has_layout and not x.channels_last else keras)


def read_weights(kernel: Array, description: Description, x: ArrayInfo) -> Weights:
    """Weights with an axis for the channels, in the one order that the evidence points to."""
    if not (fitting := _fitting(kernel, description, x)):
        raise _misfit(_readings(kernel, description, x), description, x)
    return _choose(fitting, description, x)


def weights_alone(kernel: Array, order: str | None) -> Weights:
    """With no input to fit, for showing them: the order with the smallest square window, and among equals PyTorch's."""
    if kernel.ndim < 3 and order is None:
        return Weights(np.atleast_2d(kernel), "hw", 2)
    if order is not None:
        if len(order := notation.weight_axes(order)) != kernel.ndim:
            raise ConvError(f"kernel layout {order} does not name the axes of weights of shape {kernel.shape}")
        return Weights(kernel, order, max(1, kernel.ndim - 2))
    window = window_letters(kernel.ndim - 2)
    readings = [Weights(kernel, axes, len(window)) for axes in (f"oi{window}", f"{window}io", f"o{window}i")]
    square = [each for each in readings if len(window) > 1 and _is_square(each)]
    return min(square, key=lambda each: each.standard.shape[2]) if square else readings[0]


def input_meant(kernel: Array, description: Description, inputs: list[ArrayInfo]) -> ArrayInfo:
    """Which of these forms of one input the weights are for. An order that fits several is for the earliest."""
    by_order: dict[str, tuple[Weights, ArrayInfo]] = {}
    for x in inputs:
        for weights in _fitting(kernel, description, x):
            by_order.setdefault(weights.axes, (weights, x))
    if not by_order:
        return inputs[0]
    chosen = _choose([weights for weights, _ in by_order.values()], description, inputs[0])
    return by_order[chosen.axes][1]


def _choose(fitting: list[Weights], description: Description, x: ArrayInfo) -> Weights:
    """Each rule narrows the readings down, unless it would leave none."""
    for rule in (_with_whole_groups, _likeliest, _distinct):
        if len(fitting) > 1:
            fitting = rule(fitting, description, x) or fitting
    if len(fitting) > 1:
        both = " or as ".join(f"{each.axes} ({_described(each)})" for each in fitting)
        choices = " or ".join(setting("kernel_layout", _with_o(each.axes, description, x.rank)) for each in fitting)
        raise ConvError(
            f"weights of shape {fitting[0].values.shape} can be read as {both}", f"Say which with {choices}."
        )
    return fitting[0]


def _with_whole_groups(fitting: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    return [each for each in fitting if len(each.standard) % description.groups == 0]


def _likeliest(fitting: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    """The layout and a square window are the clues, and they must agree."""
    torch = usual_orders(description, x.rank)[0]
    usual = [each for each in fitting if (each.axes in (torch, torch.replace("o", ""))) != x.channels_last]
    usual = usual if usual and x.has_layout else fitting
    if not any(map(_is_square, fitting)):
        return usual
    agreed = list(filter(_is_square, usual))
    # In other layers oblong windows are common, so a square one can only cast doubt.
    is_ordinary = x.rank == 2 and not (description.transposed or description.depthwise)
    return agreed if is_ordinary or not agreed else usual


def _is_square(weights: Weights) -> bool:
    return len(set(weights.standard.shape[2:])) == 1


def _distinct(fitting: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    """Orders that differ only in axes of size 1 put every weight in the same place."""
    kernel = fitting[0].values
    places = np.arange(kernel.size).reshape(kernel.shape)
    placed = [each._replace(values=places).standard for each in fitting]
    return [
        each
        for index, each in enumerate(fitting)
        if not any(np.array_equal(placed[index], earlier) for earlier in placed[:index])
    ]


def _spelled_order(description: Description, rank: int) -> str | None:
    order = description.kernel_layout
    if order and len(order) != rank + 2:
        message = f"kernel layout {order} is for a window of {counted(len(order) - 2, 'axis')}, and this one has {rank}"
        raise MisfitError(message, f"Check {setting('layout')} and {setting('kernel_layout')}.")
    return order


def _readings(kernel: Array, description: Description, x: ArrayInfo) -> list[Weights]:
    orders = list(usual_orders(description, x.rank))
    is_depthwise = description.depthwise and not description.transposed
    if is_depthwise and kernel.ndim == x.rank + 2:
        orders.append(f"i{window_letters(x.rank)}o")  # TFLite's
    spelled_order = _spelled_order(description, x.rank)
    readings, channels = [], x.shape[1]
    groups = channels if description.depthwise else description.groups
    for order in [spelled_order] if spelled_order else orders:
        axes = order if kernel.ndim == len(order) else order.replace("o", "")
        may_count_all_channels = description.transposed or (
            is_depthwise and (spelled_order or order == orders[1] or "o" not in axes)
        )
        counts_all = may_count_all_channels and kernel.shape[axes.index("i")] == channels and channels % groups == 0
        readings.append(Weights(kernel, axes, x.rank, groups if counts_all else 1))
    return readings


def _fitting(kernel: Array, description: Description, x: ArrayInfo) -> list[Weights]:
    return [each for each in _readings(kernel, description, x) if _fits(each, description, x)]


def _fits(weights: Weights, description: Description, x: ArrayInfo) -> bool:
    (outputs, inputs), channels = weights.standard.shape[:2], x.shape[1]
    if description.transposed:
        return inputs * weights.groups == channels and channels % description.groups == 0
    if description.depthwise:
        return inputs == 1 and outputs % channels == 0
    return inputs * description.groups == channels


def _with_o(axes: str, description: Description, rank: int) -> str:
    return next((order for order in usual_orders(description, rank) if order.replace("o", "") == axes), axes)


def _described(weights: Weights) -> str:
    filters, _, *size = weights.standard.shape
    return f"{counted(filters, 'filter')} of {times(size)}" if size else counted(filters, "unit")


def _misfit(readings: list[Weights], description: Description, x: ArrayInfo) -> MisfitError:
    kernel, channels, groups = readings[0].values, x.shape[1], description.groups
    noun = "channel" if x.rank else "value"
    start = f"the input has {counted(channels, noun)}, but weights {kernel.shape}"
    if description.depthwise and not description.transposed:
        window = spelled(window_letters(x.rank))[1:-1]
        forms = f"({window}, {channels}, M), (1, {window}, {channels}*M) or ({channels}*M, 1, {window})"
        return MisfitError(f"{start} are not depthwise ones for them", f"Give {forms}.")
    count_groups(channels, groups, description.depthwise)
    factor = 1 if description.transposed else groups
    wanted = " or ".join(f"{each.standard.shape[1] * factor} as {spelled(each.axes)}" for each in readings)
    grouped = f" in {groups} groups" if groups > 1 else ""
    return MisfitError(f"{start}{grouped} need {wanted}", _remedy(readings, description, x))


def _remedy(readings: list[Weights], description: Description, x: ArrayInfo) -> str:
    """Weights that could be depthwise also fit other settings, which would give a wrong result without a word."""
    kernel, channels, window = readings[0].values, x.shape[1], window_letters(x.rank)
    check = f"Check the input's {setting('layout')} and the weights' {setting('kernel_layout')}."
    if description.transposed or kernel.ndim != x.rank + 2 or not x.rank:
        return check
    depthwise = description.replace(depthwise=True, groups=1, kernel_layout=None)
    if _fitting(kernel, depthwise, x):
        instead = f" in place of {setting('groups')}" if description.groups > 1 else ""
        return f"If each channel has filters of its own, give {setting('depthwise', True)}{instead}."
    if kernel.shape[-1] * description.groups == channels:
        return f"If the weights are {spelled(f'o{window}i')}, add {setting('kernel_layout', f'o{window}i')}."
    for each in readings:
        filters, spans = each.standard.shape[:2]
        if spans < channels and channels % spans == 0 and filters % (channels // spans) == 0:
            return f"If each filter reads {spans} of them, add {setting('groups', channels // spans)}."
    return check
