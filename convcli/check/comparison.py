"""Holding someone else's array against one stage of our work, a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from convcli.check.change import Change, merged_settings
from convcli.check.differences import Differences, first_difference, tally
from convcli.check.interval import Interval, finite_size
from convcli.check.theirs import File, Laid
from convcli.check.tolerance import Arithmetic
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.geometry import Shape
from convcli.layers import kernels
from convcli.layers.dtypes import FLOAT32, precision
from convcli.layout import reorder
from convcli.network.network import Network
from convcli.network.run import Run

Expected = Callable[[Tile], Interval]


class Rules(NamedTuple):
    """How to compare."""

    rtol: float | None = None
    atol: float | None = None
    style: PictureStyle | None = None
    """That of the picture which we would write, if theirs is one."""
    source: PictureInfo | None = None
    """What the input's file said about its pixels."""
    stored_epsilon: float = 0
    """That of the type in which they store every layer's values, where our arrays cannot show it."""


class Subject(NamedTuple):
    """The stage that is checked, by the name that a dump gives it."""

    name: str
    is_output: bool = False
    """It is the result of the network that it is compared with."""
    run: Run | None = None
    """It gives the values of any other stage."""

    @property
    def is_gradient(self) -> bool:
        return self.name.rpartition(".")[2] in ("dx", "dW", "db")


class Comparison(ABC):
    shape: Shape
    """As (N, C, ...), whatever the stage."""
    engine_axes: str
    axes: str
    """The order in which the user holds them."""
    is_picture = False
    is_stretched = False
    """`values` are right only up to a factor and an offset."""

    def __init__(self, network: Network, stage: Subject, file: File, rules: Rules, **arithmetic: Any) -> None:
        """The keywords are those of `Arithmetic`."""
        self.network, self.stage, self.file, self.rules = network, stage, file, rules
        dtype = self._coarsest_type()
        self.epsilon = 0.0 if dtype is None else float(np.finfo(dtype).eps)
        has_own_tolerance = rules.rtol is not None or rules.atol is not None
        self.arithmetic = (
            None if dtype is None or has_own_tolerance else Arithmetic(dtype, rules.stored_epsilon, **arithmetic)
        )
        self._probed: dict[Tile, Interval] = {}

    @abstractmethod
    def values(self, region: Tile) -> Array:
        """Ours, computed the quick way."""

    @abstractmethod
    def expected(self, region: Tile) -> Expected:
        """What a correct result may hold, for each tile of a region."""

    @abstractmethod
    def _other_orders(self) -> Iterator[Change]: ...

    @cached_property
    def other_orders(self) -> list[Change]:
        """Each mix-up of axes that moves a value."""
        orders: dict[str, Change] = {}
        for change in () if self.is_picture else self._other_orders():
            orders.setdefault(self._long_axes(change.axes), change)
        return [change for axes, change in orders.items() if axes != self._long_axes(self.axes)]

    @cached_property
    def interior(self) -> Tile:
        """The values that no padding reaches."""
        return Tile.whole(self.shape)

    @property
    def shape_and_interior(self) -> tuple[Shape, Tile]:
        return self.shape, self.interior

    @property
    def own_shape(self) -> Shape:
        return self.own(self.shape)

    def own(self, engine: Shape, axes: str = "") -> Shape:
        """A shape or an index along the user's axes, or these."""
        return tuple(engine[self.engine_axes.index(letter)] for letter in axes or self.axes)

    def theirs(self, changes: Sequence[Change] = ()) -> Laid | None:
        """Read as the changes say, if the file has such a shape."""
        axes = next((change.axes for change in changes if change.axes), self.axes)
        lag, shape = next((each.lag for each in changes if each.lag is not None), None), self.own(self.shape, axes)
        # A buffer in one order is often given the shape of another.
        if lag is None and not (self.file.holds(shape) or self.file.holds(self.own_shape)):
            return None
        values, known = self.file.as_shape(shape, lag)
        return Laid(
            reorder(values, axes, self.engine_axes), None if known is None else reorder(known, axes, self.engine_axes)
        )

    def after(self, interval: Interval, tile: Tile, changes: Sequence[Change]) -> Interval:
        for change in changes:
            interval = change.effect(interval, tile) if change.effect else interval
        return interval

    def probe(self, region: Tile, changes: Sequence[Change] = ()) -> Interval:
        """What is expected in a small region, which is remembered."""
        if region not in self._probed:
            self._probed[region] = self.expected(region)(region)
        return self.after(self._probed[region], region, changes)

    def differences(self, theirs: Laid) -> Differences:
        expected = self.expected(Tile.whole(self.shape))
        return tally(theirs, self.interior, lambda tile: self.after(expected(tile), tile, ()))

    def first_difference(self, theirs: Laid, changes: Sequence[Change] = ()) -> Shape | None:
        """Values that the file does not give are passed over."""
        expected = self.expected(Tile.whole(self.shape))
        return first_difference(theirs, lambda tile: self.after(expected(tile), tile, changes))

    def changed(self, changes: Sequence[Change]) -> Comparison:
        """Each setting goes to the description that has it: a layer's, the input's or the comparison's."""
        network, rules, descriptions = self.network, self.rules, list(self.network.descriptions)
        settings = merged_settings(changes, len(descriptions))
        others = settings.pop(None, {})
        for number, own in settings.items():
            assert number is not None
            if isinstance(own.get("kernel"), str):
                own["kernel"] = kernels.named(own["kernel"])
            descriptions[number - 1] = descriptions[number - 1].replace(**own)
            descriptions[number - 1].check()
        rules = _with(rules._replace(style=rules.style and _with(rules.style, others)), others)
        changed = Network(_with(network.input, others), network.layout, descriptions, network.numbered, network)
        for change in changes:
            for part in change.parts or (change,):
                if part.slip:
                    index = part.layers[0] - 1
                    changed.layers[index] = part.slip(changed.layers[index])
        run = self.stage.run and Run(changed, self.stage.run.dout)
        return type(self)(changed, self.stage._replace(run=run), self.file, rules)

    def within_own_tolerance(self, values: Array) -> Interval:
        rtol, atol = self.rules.rtol, self.rules.atol or 0
        return Interval.exactly(values).widened(atol + (rtol * finite_size(values) if rtol else 0))

    def _long_axes(self, axes: str) -> str:
        return "".join(letter for letter, size in zip(axes, self.own(self.shape, axes), strict=True) if size > 1)

    def _coarsest_type(self) -> np.dtype | None:
        """The float type whose rounding is allowed for, or None if both sides work in whole numbers."""
        layers, file = self.network.layers, self.file.tensor
        types = [precision(layer.output.dtype) for layer in layers if layer.output.dtype.kind == "f"]
        types += [layer.types.work for layer in layers if not layer.types.exact]
        types += [FLOAT32 for layer in layers if layer.description.may_use_floats]
        dout = self.stage.run.dout if self.stage.run and self.stage.is_gradient else None
        if dout is not None and dout.dtype.kind == "f" and not types:
            types.append(precision(self.network.x.dtype))
        if file.array.dtype.kind == "f":
            # Plain text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant.
            types.append(FLOAT32 if file.format == "text" and not file.stated_type else precision(file.array.dtype))
        return min(types, key=lambda dtype: dtype.itemsize, default=None)


def axis_orders(axes: str) -> Iterator[Change]:
    """The mix-ups that any array can suffer."""
    if "hw" in axes:
        words = "the output has its axes in another order: width before height"
        yield Change(words, {}, "[x][y] indexing", 1.3, axes=axes.replace("hw", "wh"))
    words = "the output has its axes in reverse order (transposed, or column-major)"
    yield Change(words, {}, "MATLAB, Fortran", 1.3, axes=axes[::-1])


def _with(description: Any, settings: dict[str, Any]) -> Any:
    return description._replace(**{name: value for name, value in settings.items() if name in description._fields})
