"""Converting between weights as the user holds them and as the engine applies them.

Axes are named by letters: o for the layer's outputs, i for its inputs, and d, h and w for the window. An *order* is a
string of them, such as "oihw". The *standard* form is PyTorch's: (filters, channels / groups, window...).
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

_AXIS_NAMES = {"o": "FN", "i": "C", "d": "FD", "h": "FH", "w": "FW"}


class Weights(NamedTuple):
    """The user's array of weights, with the meaning of its axes."""

    values: Array
    axes: str
    """The order of the axes. With neither o nor i, the array is one kernel that filters each channel on its own."""
    rank: int
    """The number of axes of the window."""
    groups: int = 1
    """The number of groups if axis i counts all channels and axis o only one group's filters, and otherwise 1.

    Transposed layers and Keras's depthwise layers store their weights in that way.
    """

    @property
    def is_one_kernel(self) -> bool:
        return "o" not in self.axes and "i" not in self.axes

    @property
    def standard_axes(self) -> str:
        return f"oi{window_letters(self.rank)}"

    @property
    def standard(self) -> Array:
        """The weights in the standard form: (filters, the channels that each filter reads, window...)."""
        weights = reorder(self.values, self.axes, self.standard_axes)
        return swap_channel_axes(weights.swapaxes(0, 1), self.groups) if self.groups > 1 else weights

    def like(self, standard: Array) -> Array:
        """Convert an array from the standard form to the form of `values`. This is the inverse of `standard`."""
        if self.groups > 1:
            standard = swap_channel_axes(standard, self.groups).swapaxes(0, 1)
        return reorder(standard, self.standard_axes, self.axes)

    def normalized(self) -> Weights:
        """Return a copy in which each filter sums to 1."""
        standard = self.standard
        filter_axes = tuple(range(1, standard.ndim))
        totals = standard.sum(filter_axes, np.float64, keepdims=True)
        absolute_totals = np.abs(standard, dtype=np.float64).sum(filter_axes, keepdims=True)
        if (np.abs(totals) <= 1e-6 * absolute_totals).any():
            raise ConvError(
                "the kernel sums to 0, so it cannot be scaled to sum to 1", f"Remove {setting('normalize_kernel')}."
            )
        return self._replace(values=self.like(standard / totals))


def swap_channel_axes(weights: Array, groups: int) -> Array:
    """Swap the two channel axes within each group: (A, B / groups, window...) becomes (B, A / groups, window...).

    Doing it twice changes nothing.
    """
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    return by_group.swapaxes(1, 2).reshape(-1, by_group.shape[1], *weights.shape[2:])


def spelled(axes: str) -> str:
    """Write an order for a message: "oihw" becomes "(FN, C, FH, FW)"."""
    return f"({', '.join(_AXIS_NAMES[letter] for letter in axes)})"


def flipped_axes(description: Description, rank: int) -> str:
    """Return the letters of the window's axes along which the description flips the kernel."""
    letters = window_letters(rank)
    axis = description.flip_axis
    if axis == "none":
        return letters if description.flip else ""
    if axis not in letters:
        raise ConvError(f"the window has no axis {axis} to flip", f"Choose from: {', '.join(letters)}.")
    return axis


def flipped(standard: Array, letters: Iterable[str]) -> Array:
    """Flip weights in the standard form along the window's axes with these letters."""
    axes = tuple(2 + window_letters(standard.ndim - 2).index(letter) for letter in letters)
    return np.flip(standard, axes) if axes else standard


def to_applied_form(weights: Weights, description: Description) -> Array:
    """Return the standard form of the weights after the description's `reflatten`, `transpose_kernel` and `flip`.

    It only moves cells and never changes a value, as it is also used on gradients, indices and masks.
    """
    standard = weights.standard
    if description.reflatten:
        written_order, read_order = description.reflatten
        standard = _reflattened(standard, written_order, read_order, weights.groups if description.transposed else 1)
    return _apply_flip(_apply_transpose(standard, description), description)


def to_user_form(standard: Array, weights: Weights, description: Description) -> Array:
    """Undo `to_applied_form`. This brings an array such as a gradient into the form of the user's `weights`."""
    standard = _apply_transpose(_apply_flip(standard, description), description)
    if description.reflatten:
        written_order, read_order = description.reflatten
        standard = _reflattened(standard, read_order, written_order, weights.groups if description.transposed else 1)
    return weights.like(standard)


def _reflattened(standard: Array, written_order: str, read_order: str, groups: int) -> Array:
    """Flatten weights in one order and read them back in another. `groups` has the same meaning as in `Weights`."""
    axes = f"oi{window_letters(standard.ndim - 2)}"
    if sorted(written_order) != sorted(axes):
        raise ConvError(
            f"the order {written_order} must use the same letters as the axes of the weights, which are {axes}"
        )
    form = Weights(standard, axes, standard.ndim - 2, groups)
    stored = form.like(standard)
    misread = reorder(stored, axes, written_order).reshape(reorder(stored, axes, read_order).shape)
    return form._replace(values=misread, axes=read_order).standard


def _apply_transpose(standard: Array, description: Description) -> Array:
    if description.transpose_kernel and standard.ndim < 4:
        raise ConvError("a 1-D kernel has no rows and columns to swap", f"Remove {setting('transpose_kernel')}.")
    return standard.swapaxes(-1, -2) if description.transpose_kernel else standard


def _apply_flip(standard: Array, description: Description) -> Array:
    return flipped(standard, flipped_axes(description, standard.ndim - 2))


# Finding the order of the user's weights. Each possible order is a *candidate*. If the evidence leaves several that
# differ, that is an error: nothing is guessed.


def usual_orders(description: Description, rank: int) -> tuple[str, str]:
    """Return PyTorch's order and Keras's order for the weights of this layer."""
    window = window_letters(rank)
    if description.transposed:
        return f"io{window}", f"{window}oi"
    return f"oi{window}", f"{window}io"


def initializer_order(description: Description, x: ArrayInfo) -> str:
    """Return the order for weights that come from an initializer: the user's, or else the one that suits the input."""
    if user_order := _user_order(description, x.rank):
        return user_order
    torch_order, keras_order = usual_orders(description, x.rank)
    return torch_order if x.has_layout and not x.channels_last else keras_order


def read_weights(kernel: Array, description: Description, x: ArrayInfo) -> Weights:
    """Interpret an array that has an axis for the channels, in the one order that the evidence points to."""
    candidates = _fitting_candidates(kernel, description, x)
    if not candidates:
        raise _misfit_error(_candidates(kernel, description, x), description, x)
    return _choose(candidates, description, x)


def weights_without_input(kernel: Array, order: str | None) -> Weights:
    """Interpret weights that are only to be shown, so that there is no input to fit.

    Without an `order`, the one with the smallest square window is taken, and PyTorch's if that does not decide.
    """
    if order is not None:
        order = notation.weight_axes(order)
        if len(order) != kernel.ndim:
            raise ConvError(
                f"the kernel layout {order} has {counted(len(order), 'axis')}, "
                f"but the weights have shape {kernel.shape}",
                "Give one letter for each axis of the weights.",
            )
        return Weights(kernel, order, max(1, kernel.ndim - 2))
    if kernel.ndim < 3:
        return Weights(np.atleast_2d(kernel), "hw", 2)
    window = window_letters(kernel.ndim - 2)
    candidates = [Weights(kernel, axes, len(window)) for axes in (f"oi{window}", f"{window}io", f"o{window}i")]
    square = [weights for weights in candidates if len(window) > 1 and _is_square(weights)]
    return min(square, key=lambda weights: weights.standard.shape[2], default=candidates[0])


def choose_input(kernel: Array, description: Description, inputs: list[ArrayInfo]) -> ArrayInfo:
    """Return the one of `inputs` that the weights are meant for. They are forms of one input, such as with alpha.

    An order that fits several of them counts for the earliest.
    """
    by_order: dict[str, tuple[Weights, ArrayInfo]] = {}
    for x in inputs:
        for weights in _fitting_candidates(kernel, description, x):
            by_order.setdefault(weights.axes, (weights, x))
    if not by_order:
        return inputs[0]
    chosen = _choose([weights for weights, _ in by_order.values()], description, inputs[0])
    return by_order[chosen.axes][1]


def _choose(candidates: list[Weights], description: Description, x: ArrayInfo) -> Weights:
    """Narrow the candidates down to one, rule by rule. A rule that would leave none is skipped."""
    for rule in (_with_equal_groups, _likeliest, _distinct):
        if len(candidates) > 1:
            candidates = rule(candidates, description, x) or candidates
    if len(candidates) > 1:
        meanings = " or as ".join(f"{weights.axes} ({_describe_filters(weights)})" for weights in candidates)
        choices = " or ".join(
            setting("kernel_layout", _full_order(weights.axes, description, x.rank)) for weights in candidates
        )
        raise ConvError(
            f"weights of shape {candidates[0].values.shape} can be read as {meanings}", f"To choose one, add {choices}."
        )
    return candidates[0]


def _with_equal_groups(candidates: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    """Keep the candidates whose filters divide evenly among the groups."""
    return [weights for weights in candidates if len(weights.standard) % description.groups == 0]


def _likeliest(candidates: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    """Keep the candidates that two clues point to: the input's layout, and a square window. The two must agree."""
    torch_order, _ = usual_orders(description, x.rank)

    def suits_layout(weights: Weights) -> bool:
        is_torch_order = weights.axes in (torch_order, torch_order.replace("o", ""))
        return not is_torch_order if x.channels_last else is_torch_order

    by_layout = [weights for weights in candidates if suits_layout(weights)]
    if not by_layout or not x.has_layout:
        by_layout = candidates
    if not any(map(_is_square, candidates)):
        return by_layout
    by_both = [weights for weights in by_layout if _is_square(weights)]
    # In other layers oblong windows are common, so a square one can only cast doubt.
    is_ordinary_2d = x.rank == 2 and not (description.transposed or description.depthwise)
    return by_both if is_ordinary_2d or not by_both else by_layout


def _is_square(weights: Weights) -> bool:
    return len(set(weights.standard.shape[2:])) == 1


def _distinct(candidates: list[Weights], description: Description, x: ArrayInfo) -> list[Weights]:
    """Drop each candidate that puts every weight where an earlier one does, as they differ only in axes of size 1."""
    kernel = candidates[0].values
    indices = np.arange(kernel.size).reshape(kernel.shape)
    placements = [weights._replace(values=indices).standard for weights in candidates]
    return [
        weights
        for position, weights in enumerate(candidates)
        if not any(np.array_equal(placements[position], earlier) for earlier in placements[:position])
    ]


def _user_order(description: Description, rank: int) -> str | None:
    """Return the order that the user gave as `kernel_layout`, if any. It must suit the window's rank."""
    order = description.kernel_layout
    if order and len(order) != rank + 2:
        message = (
            f"the kernel layout {order} is for a window with {counted(len(order) - 2, 'axis')}, "
            f"but this window has {rank}"
        )
        raise MisfitError(message, f"Check {setting('layout')} and {setting('kernel_layout')}.")
    return order


def _candidates(kernel: Array, description: Description, x: ArrayInfo) -> list[Weights]:
    """Interpret `kernel` in each order that is worth trying, whether or not it then fits the input."""
    torch_order, keras_order = usual_orders(description, x.rank)
    is_depthwise = description.depthwise and not description.transposed
    user_order = _user_order(description, x.rank)
    if user_order:
        orders = [user_order]
    elif is_depthwise and kernel.ndim == x.rank + 2:
        tflite_order = f"i{window_letters(x.rank)}o"
        orders = [torch_order, keras_order, tflite_order]
    else:
        orders = [torch_order, keras_order]

    channels = x.shape[1]
    groups = channels if description.depthwise else description.groups
    candidates = []
    for order in orders:
        axes = order if kernel.ndim == len(order) else order.replace("o", "")  # A single filter may lack axis o.
        may_count_all_channels = description.transposed or (
            is_depthwise and (user_order or order == keras_order or "o" not in axes)
        )
        counts_all = may_count_all_channels and kernel.shape[axes.index("i")] == channels and channels % groups == 0
        candidates.append(Weights(kernel, axes, x.rank, groups if counts_all else 1))
    return candidates


def _fitting_candidates(kernel: Array, description: Description, x: ArrayInfo) -> list[Weights]:
    return [weights for weights in _candidates(kernel, description, x) if _fits(weights, description, x)]


def _fits(weights: Weights, description: Description, x: ArrayInfo) -> bool:
    filters, filter_channels = weights.standard.shape[:2]
    channels = x.shape[1]
    if description.transposed:
        return filter_channels * weights.groups == channels and channels % description.groups == 0
    if description.depthwise:
        return filter_channels == 1 and filters % channels == 0
    return filter_channels * description.groups == channels


def _full_order(axes: str, description: Description, rank: int) -> str:
    """Return the order with its axis o put back, if `axes` is that of a single filter."""
    return next((order for order in usual_orders(description, rank) if order.replace("o", "") == axes), axes)


def _describe_filters(weights: Weights) -> str:
    filters, _, *size = weights.standard.shape
    return f"{counted(filters, 'filter')} of {times(size)}" if size else counted(filters, "unit")


def _misfit_error(candidates: list[Weights], description: Description, x: ArrayInfo) -> MisfitError:
    """Return the error for weights that do not fit the input's channels in any order."""
    kernel = candidates[0].values
    channels = x.shape[1]
    groups = description.groups
    noun = "channel" if x.rank else "value"
    start = f"the input has {counted(channels, noun)}, but weights of shape {kernel.shape}"
    if description.depthwise and not description.transposed:
        window = spelled(window_letters(x.rank)).strip("()")
        forms = f"({window}, {channels}, M), (1, {window}, {channels}*M) or ({channels}*M, 1, {window})"
        return MisfitError(
            f"{start} do not fit a depthwise convolution of that input",
            f"Give weights of shape {forms}. M is the number of filters for each channel.",
        )
    count_groups(channels, groups, description.depthwise)  # It raises a better error if the groups are the problem.
    factor = 1 if description.transposed else groups
    wanted = ", or ".join(
        f"{weights.standard.shape[1] * factor} if their axes are {spelled(weights.axes)}" for weights in candidates
    )
    grouped = f" in {groups} groups" if groups > 1 else ""
    return MisfitError(f"{start}{grouped} need {wanted}", _remedy(candidates, description, x))


def _remedy(candidates: list[Weights], description: Description, x: ArrayInfo) -> str:
    """Suggest a setting under which the weights would fit.

    Depthwise is tried first. Such weights also fit other settings, which would silently give a wrong result.
    """
    kernel = candidates[0].values
    channels = x.shape[1]
    window = window_letters(x.rank)
    general_advice = f"Check the input's {setting('layout')} and the weights' {setting('kernel_layout')}."
    if description.transposed or kernel.ndim != x.rank + 2 or not x.rank:
        return general_advice
    depthwise = description.replace(depthwise=True, groups=1, kernel_layout=None)
    if _fitting_candidates(kernel, depthwise, x):
        instead = f" in place of {setting('groups')}" if description.groups > 1 else ""
        return f"If each channel has filters of its own, give {setting('depthwise', True)}{instead}."
    if kernel.shape[-1] * description.groups == channels:
        return f"If the weights are {spelled(f'o{window}i')}, add {setting('kernel_layout', f'o{window}i')}."
    for weights in candidates:
        filters, filter_channels = weights.standard.shape[:2]
        if (
            filter_channels < channels
            and channels % filter_channels == 0
            and filters % (channels // filter_channels) == 0
        ):
            return (
                f"If each filter reads only {filter_channels} of the channels, "
                f"add {setting('groups', channels // filter_channels)}."
            )
    return general_advice
