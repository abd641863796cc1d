"""The comparison for each stage that a dump has. Those that are no layer's result are held whole."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from convcli.check.backward import gradient_bounds
from convcli.check.change import Change
from convcli.check.comparison import Comparison, Expected, Rules, Subject, axis_orders
from convcli.check.interval import Interval, finite_size
from convcli.check.outputs import OutputComparison
from convcli.check.reference import tensors_of
from convcli.check.theirs import File
from convcli.check.tolerance import Arithmetic
from convcli.engine.arrays import Array, in_memory, mapped
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.explain.stages import find_stage
from convcli.layers.dtypes import FLOAT64
from convcli.layers.layer import in_float64
from convcli.layers.quantizing import STORING
from convcli.layers.settings import QUANTIZING
from convcli.layers.weights import spelled
from convcli.layout import Layout, reorder
from convcli.network.network import Network
from convcli.network.run import Run

_AFTER_THE_SUMS = (QUANTIZING | STORING | {"activation", "dtype"}) - {"input_zero", "kernel_zero"}


def comparison_of(run: Run, name: str, file: File, rules: Rules) -> Comparison:
    """`name` is that of a stage which the network has."""
    network = run.network
    if network.x.dtype == file.tensor.array.dtype == np.float16:  # Then their layers keep float16, where ours widen it.
        halves = [each if each.dtype else each.replace(dtype="float16") for each in network.descriptions]
        network = Network(network.input, network.layout, halves, network.numbered)
        run = Run(network, run.dout)
    number, _, own = name.rpartition(".")
    descriptions = list(network.descriptions[: int(number or len(network.layers))])
    if own == "acc" and descriptions[-1].kind in ("conv", "dense"):
        unset: dict[str, Any] = dict.fromkeys(_AFTER_THE_SUMS)
        descriptions[-1] = descriptions[-1].replace(**unset)
    elif own != "out":
        return StageComparison(network, Subject(name, False, run), file, rules)
    if name != "out":
        input = network.input._replace(output_layout=None) if number else network.input
        network = Network(input, network.layout, descriptions, network.numbered, network)
    return OutputComparison(network, Subject(name, True), file, rules)


class StageComparison(Comparison):
    def __init__(self, network: Network, stage: Subject, file: File, rules: Rules, **arithmetic: Any) -> None:
        super().__init__(network, stage, file, rules, **arithmetic)
        assert stage.run is not None
        self.run = stage.run
        if self.run.dout is not None and self.run.dout.shape != network.output.shape:
            raise ConvError("dout is for an output of another shape")
        found = find_stage(self.run, stage.name)
        array, self.axes = found.values(), found.axes
        if not (self.axes.isalpha() and len(self.axes) == array.ndim):
            self.axes = "rk"[-array.ndim :]
        self.is_maps = stage.name.rpartition(".")[2] in ("x", "dx", "dout", "acc")
        window = "".join(letter for letter in self.axes if letter not in "nc")
        self.engine_axes = f"nc{window}"
        self.ours = reorder(array, self.axes, self.engine_axes)
        self.shape = self.ours.shape
        if self.ours.dtype.kind == "f" and self.arithmetic is None and rules.rtol is rules.atol is None:
            self.arithmetic, self.epsilon = Arithmetic(), float(np.finfo(np.float32).eps)

    def values(self, region: Tile) -> Array:
        return self.ours[region.slices]

    def expected(self, region: Tile) -> Expected:
        if self.arithmetic is None:
            return lambda tile: self.within_own_tolerance(self.ours[tile.slices])
        values, radius = self._bounded
        return lambda tile: Interval.around(values[tile.slices], radius[tile.slices])

    @cached_property
    def _bounded(self) -> tuple[Array, Array]:
        assert self.arithmetic is not None
        prefix, _, own = self.stage.name.rpartition(".")
        number = int(prefix or 1)
        if self.stage.is_gradient:
            found = gradient_bounds(self.run, self.arithmetic)[own, number]
            axes = self.engine_axes if own == "dx" else self.axes
            return reorder(found[0], axes, self.engine_axes), reorder(found[1], axes, self.engine_axes)
        if own in ("col", "x"):
            source = self.network.sources[number - 1][0]
            x = tensors_of(self.network, self.arithmetic, source)[source]
            radius = np.zeros(x.values.shape) if x.radius is None else x.radius[Tile.whole(x.values.shape).slices]
            radius = radius + 2 * self.epsilon * finite_size(x.values[Tile.whole(x.values.shape).slices])
            if own == "col":  # Our own values have such an error too.
                twin = in_float64(self.network.layers[number - 1], np.abs, np.zeros_like)
                radius = np.asarray(twin.matrices()["col"].make(mapped(2 * radius, np.asarray, FLOAT64), in_memory))
            return self.ours, finite_size(radius).reshape(self.shape)
        return self.ours, self.epsilon * finite_size(self.ours)

    def _other_orders(self) -> Iterator[Change]:
        if self.is_maps:
            layout = Layout(len(self.shape) - 2, not self.axes.endswith("c"), len(self.axes))
            place = "last" if layout.channels_last else "first"
            yield Change(f"its axes are in another order: channels {place}", axes=layout.axes)
        elif {"o", "i"} <= set(self.axes):
            window = "".join(letter for letter in "dhw" if letter in self.axes)
            for axes in (f"oi{window}", f"{window}io", f"o{window}i", f"io{window}"):
                yield Change(f"its axes are in another order: {spelled(axes)}", axes=axes)
        yield from axis_orders(self.axes)
