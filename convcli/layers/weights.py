"""Weights as the user holds them, and as the engine applies them.

Axes are named by letters: o for the layer's outputs, i for its inputs, and d, h and w for the window.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.layers.description import Description
from convcli.layout import reorder, window_letters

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
    letters, axis = window_letters(rank), description.parsed("flip_axis")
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
    if orders := description.parsed("reflatten"):
        standard = _reflattened(standard, orders[0], orders[1], weights.groups if description.transposed else 1)
    return _flipped(_transposed(standard, description), description)


def turned_back(standard: Array, weights: Weights, description: Description) -> Array:
    """The way back from `turned`, to the form of the given `weights`."""
    standard = _transposed(_flipped(standard, description), description)
    if orders := description.parsed("reflatten"):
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
