"""Weights as the user holds them, and as the engine applies them.

Axes are named by letters: o for filters (outputs), i for input channels, h and w for the window.
"""

from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Pair, Shape
from convcli.layers.frames import Signal, reorder
from convcli.notation import times

KERNEL_LAYOUTS = ("oihw", "hwio", "ohwi")
_SPELLED = {"o": "FN", "i": "C", "h": "FH", "w": "FW"}


class Turn(NamedTuple):
    """Rearrangements of the weights, made in this order."""

    reflatten: tuple[str, str] | None = None
    """Flatten in the first axis order, and read back in the second."""
    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply(self, weights: Array) -> Array:
        if self.reflatten:
            written, read = self.reflatten
            flat = reorder(weights, "oihw", written).ravel()
            weights = reorder(flat.reshape(reorder(weights, "oihw", read).shape), read, "oihw")
        if self.transpose:
            weights = weights.swapaxes(2, 3)
        return weights[:, :, :: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def undo(self, weights: Array) -> Array:
        weights = Turn(None, False, self.flip_rows, self.flip_columns).apply(weights)
        weights = Turn(transpose=self.transpose).apply(weights)
        return Turn(self.reflatten[::-1]).apply(weights) if self.reflatten else weights


class Weights(NamedTuple):
    values: Array
    axes: str
    """`hw` is a 2-D kernel, which filters each channel on its own."""

    @property
    def oihw(self) -> Array:
        return reorder(self.values, self.axes, "oihw")

    def like(self, oihw: Array) -> Array:
        return reorder(oihw, "oihw", self.axes)

    def normalized(self) -> "Weights":
        totals = self.oihw.sum((1, 2, 3), np.float64, keepdims=True)
        if (np.abs(totals) <= 1e-6 * np.abs(self.oihw, dtype=np.float64).sum((1, 2, 3), keepdims=True)).any():
            raise ConvError("the kernel sums to 0, so it cannot be made to sum to 1", "Leave out --normalize-kernel.")
        return self._replace(values=self.like(self.oihw / totals))


def spelled(axes: str) -> str:
    return f"({', '.join(_SPELLED[letter] for letter in axes)})"


def default_axes(signal: Signal, kernel_layout: str | None) -> str:
    return kernel_layout or ("oihw" if signal.layout == "nchw" else "hwio")


def read_layer(kernel: Array, signal: Signal, groups: int, kernel_layout: str | None) -> Weights:
    """3-D or 4-D weights, in the one layout that the evidence points to."""
    layouts = [kernel_layout] if kernel_layout else ["oihw", "hwio"]
    readings = [Weights(kernel, name if kernel.ndim == 4 else name.replace("o", "")) for name in layouts]
    channels = {signal.colours, signal.shape[1]}
    fitting = [each for each in readings if each.oihw.shape[1] * groups in channels]
    fitting = [each for each in fitting if len(each.oihw) % groups == 0] or fitting
    if not fitting:
        raise _misfit(readings, signal.colours, groups)
    if len(fitting) == 1 or kernel.size == 1:
        return fitting[0]
    square = [index for index, each in enumerate(fitting) if each.oihw.shape[2] == each.oihw.shape[3]]
    clues = set(square if len(square) == 1 else [])
    if signal.layout:
        clues.add(("nchw", "nhwc").index(signal.layout))
    if len(clues) == 1:
        return fitting[clues.pop()]
    both = " or as ".join(
        f"{name} ({_described(each.oihw.shape)})" for name, each in zip(layouts, fitting, strict=True)
    )
    raise ConvError(
        f"weights of shape {kernel.shape} can be read as {both}", "Say which with --kernel-layout oihw|hwio."
    )


def layer_shape(signal: Signal, filters: int, groups: int, size: Pair) -> Shape:
    """(FH, FW, C / groups, FN) for a layer that reads the input's colour channels."""
    if signal.colours % groups:
        raise MisfitError(
            f"{groups} groups do not divide the input's {signal.colours} channels", _groups(signal.colours)
        )
    return *size, signal.colours // groups, filters


def require_even_groups(filters: int, groups: int) -> None:
    if filters % groups:
        raise ConvError(f"{groups} groups do not divide the {filters} filters", _groups(filters))


def _groups(total: int) -> str:
    divisors = [str(number) for number in range(1, min(total, 4096) + 1) if total % number == 0]
    return f"Groups can be {', '.join(divisors)}."


def _described(shape: Shape) -> str:
    return f"{shape[0]} filters of {times(shape[2:])}"


def _misfit(readings: list[Weights], channels: int, groups: int) -> MisfitError:
    kernel = readings[0].values
    if channels % groups:
        return MisfitError(f"{groups} groups do not divide the input's {channels} channels", _groups(channels))
    wanted = " or ".join(f"{each.oihw.shape[1] * groups} as {spelled(each.axes)}" for each in readings)
    spans = readings[0].oihw.shape[1]
    remedy = "Check the input's --layout and the weights' --kernel-layout."
    if kernel.ndim == 4 and kernel.shape[3] * groups == channels:
        remedy = "If the weights are (FN, FH, FW, C), add --kernel-layout ohwi."
    elif channels % spans == 0 and len(kernel) % (channels // spans) == 0:
        remedy = f"If each filter reads {spans} of them, add --groups {channels // spans}."
    grouped = f" in {groups} groups" if groups > 1 else ""
    return MisfitError(f"the input has {channels} channels, but weights {kernel.shape}{grouped} need {wanted}", remedy)
