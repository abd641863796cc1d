"""Comparing a file with one stage of a network, a tile at a time.

`comparison_of` picks one of two kinds. An `OutputComparison` is for a layer's result, which it can compute in parts. A
`StageComparison` is for any other stage, such as `col` or `dW`, which it holds whole.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from convcli.check.actual import Actual, ActualFile
from convcli.check.change import LESS_COMMON, Change, settings_by_layer
from convcli.check.differences import Differences, count_differences, first_difference
from convcli.check.gradient_tolerance import gradient_bounds
from convcli.check.interval import Interval, epsilon_of, finite_abs
from convcli.check.tolerance import Arithmetic, output_intervals, reference_tensors
from convcli.engine.arrays import Array, Readable, in_memory, mapped, placed
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.explain.stages import find_stage
from convcli.files.outbox import allocate_anywhere
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.geometry import Shape
from convcli.layers import kernels
from convcli.layers.dtypes import FLOAT32, FLOAT64, precision
from convcli.layers.layer import in_float64
from convcli.layers.quantizing import STORAGE_SETTINGS
from convcli.layers.settings import QUANTIZING
from convcli.layers.weights import spelled
from convcli.layout import Layout, reorder
from convcli.network.inputs import is_no_data
from convcli.network.network import Network
from convcli.network.run import Run
from convcli.pictures.reading import read_picture
from convcli.pictures.rendering import as_frames, frames_shape, from_frames, plan_picture
from convcli.pictures.tones import ToneMapping

_SETTINGS_AFTER_THE_SUMS = (QUANTIZING | STORAGE_SETTINGS | {"activation", "dtype"}) - {"input_zero", "kernel_zero"}

type IntervalOfTile = Callable[[Tile], Interval]


class Rules(NamedTuple):
    """How to compare."""

    rtol: float | None = None
    atol: float | None = None
    style: PictureStyle | None = None
    """How we would write a picture. It matters if the file is one."""
    source: PictureInfo | None = None
    """What the input's file said about its pixels."""
    stored_epsilon: float = 0
    """The epsilon of the type in which the other program stores every layer's values, if our arrays cannot show it."""

    @property
    def has_user_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None


class StageName(NamedTuple):
    """A stage's name in its two parts: "3.dW" is the array "dW" of layer 3, and "out" has no layer."""

    layer: int | None
    array: str

    @classmethod
    def parse(cls, name: str) -> StageName:
        number, _, array = name.rpartition(".")
        return cls(int(number) if number else None, array)

    @property
    def is_network_output(self) -> bool:
        return self.layer is None and self.array == "out"

    def __str__(self) -> str:
        return self.array if self.layer is None else f"{self.layer}.{self.array}"


class CheckedStage(NamedTuple):
    name: StageName
    run: Run | None = None
    """The run that gives the stage's values. It is None if they are the output of the comparison's network."""

    @property
    def is_output(self) -> bool:
        return self.run is None

    @property
    def is_gradient(self) -> bool:
        """Whether the backward pass computes this stage."""
        return self.name.array in ("dx", "dW", "db")


def comparison_of(run: Run, name: StageName, file: ActualFile, rules: Rules) -> Comparison:
    """Set up the comparison of a file with a stage that the run has."""
    network = run.network
    if network.x.dtype == file.tensor.array.dtype == np.float16:
        # The other program's layers then keep float16, where ours would widen it.
        in_float16 = [layer if layer.dtype else layer.replace(dtype="float16") for layer in network.descriptions]
        network = Network(network.input, network.layout, in_float16, network.numbered)
        run = Run(network, run.dout)

    # An earlier layer's output, or its accumulators, are the output of a network that is cut short.
    descriptions = list(network.descriptions[: name.layer])
    if name.array == "acc" and descriptions[-1].kind in ("conv", "dense"):
        unset: dict[str, Any] = dict.fromkeys(_SETTINGS_AFTER_THE_SUMS)
        descriptions[-1] = descriptions[-1].replace(**unset)
    elif name.array != "out":
        return StageComparison(network, CheckedStage(name, run), file, rules)
    if not name.is_network_output:
        network_input = network.input if name.layer is None else network.input._replace(output_layout=None)
        network = Network(network_input, network.layout, descriptions, network.numbered, network)
    return OutputComparison(network, CheckedStage(name), file, rules)


class Comparison(ABC):
    """A file, and the stage of a network that it should equal."""

    shape: Shape
    """The stage's shape as (N, C, ...), whatever the stage."""
    engine_axes: str
    """A letter for each axis of `shape`."""
    axes: str
    """The same letters, in the order in which the user holds the axes."""
    is_picture = False
    is_stretched = False
    """The picture is stretched over the pixel range, so `values` are right only up to a factor and an offset."""

    def __init__(
        self, network: Network, stage: CheckedStage, file: ActualFile, rules: Rules, **arithmetic: Any
    ) -> None:
        """The keywords are fields of `Arithmetic`."""
        self.network = network
        self.stage = stage
        self.file = file
        self.rules = rules
        dtype = self._coarsest_type()
        self.epsilon = 0.0 if dtype is None else epsilon_of(dtype)
        self.arithmetic: Arithmetic | None = None
        """The rounding to allow for. It is None if both sides work in integers, or the user gave a tolerance."""
        if dtype is not None and not rules.has_user_tolerance:
            self.arithmetic = Arithmetic(dtype, rules.stored_epsilon, **arithmetic)
        self._probed: dict[Tile, Interval] = {}

    @abstractmethod
    def values(self, region: Tile) -> Array:
        """The expected values, computed quickly and without a tolerance."""

    @abstractmethod
    def intervals(self, region: Tile) -> IntervalOfTile:
        """Prepare a function that says what a correct result may hold in any tile of this region."""

    @abstractmethod
    def _axis_mixups(self) -> Iterator[Change]:
        """The other orders in which a program is likely to hold this stage's axes."""

    @cached_property
    def axis_mixups(self) -> list[Change]:
        """The likely other orders of the axes. Those that differ only in axes of size 1 count as one order."""
        if self.is_picture:
            return []
        by_order: dict[str, Change] = {}
        for change in self._axis_mixups():
            by_order.setdefault(self._long_axes(change.axes), change)
        return [change for order, change in by_order.items() if order != self._long_axes(self.axes)]

    @cached_property
    def interior(self) -> Tile:
        """The block of values that no padding reaches."""
        return Tile.whole(self.shape)

    @property
    def shape_and_interior(self) -> tuple[Shape, Tile]:
        return self.shape, self.interior

    @property
    def user_shape(self) -> Shape:
        return self.to_user_axes(self.shape)

    def to_user_axes(self, index: Shape, axes: str = "") -> Shape:
        """Put an index or a shape that is (N, C, ...) into the order of these axes, or else of the user's."""
        return tuple(index[self.engine_axes.index(letter)] for letter in axes or self.axes)

    def actual(self, changes: Sequence[Change] = ()) -> Actual | None:
        """The file's values as (N, C, ...), read as the changes say. It is None if the file has no such shape."""
        axes = next((change.axes for change in changes if change.axes), self.axes)
        lag = next((change.lag for change in changes if change.lag is not None), None)
        shape = self.to_user_axes(self.shape, axes)
        # A buffer in one order is often given the shape of another.
        if lag is None and not (self.file.fits_shape(shape) or self.file.fits_shape(self.user_shape)):
            return None
        values, known = self.file.reshaped(shape, lag)
        if known is not None:
            known = reorder(known, axes, self.engine_axes)
        return Actual(reorder(values, axes, self.engine_axes), known)

    def finish(self, interval: Interval, tile: Tile, changes: Sequence[Change]) -> Interval:
        """Do what comes after the network to a tile: the effects of these changes, and any rounding to pixels."""
        for change in changes:
            if change.effect:
                interval = change.effect(interval, tile)
        return interval

    def probe(self, region: Tile, changes: Sequence[Change] = ()) -> Interval:
        """What a small region may hold after the effects of these changes. The region is computed only once."""
        if region not in self._probed:
            self._probed[region] = self.intervals(region)(region)
        return self.finish(self._probed[region], region, changes)

    def differences(self, actual: Actual) -> Differences:
        interval_of = self.intervals(Tile.whole(self.shape))
        return count_differences(actual, self.interior, lambda tile: self.finish(interval_of(tile), tile, ()))

    def first_difference(self, actual: Actual, changes: Sequence[Change] = ()) -> Shape | None:
        """The index of a value that differs after the effects of these changes. Unknown values are skipped."""
        interval_of = self.intervals(Tile.whole(self.shape))
        return first_difference(actual, lambda tile: self.finish(interval_of(tile), tile, changes))

    def reproduces(self, actual: Actual) -> bool:
        return self.first_difference(actual) is None

    def changed(self, changes: Sequence[Change]) -> Comparison:
        """The same comparison with the settings and the bugs of these changes."""
        network = self.network
        descriptions = list(network.descriptions)
        layer_settings = settings_by_layer(changes, len(descriptions))
        other_settings = layer_settings.pop(None, {})
        for number, settings in layer_settings.items():
            assert number is not None
            if isinstance(settings.get("kernel"), str):
                settings["kernel"] = kernels.named(settings["kernel"])
            descriptions[number - 1] = descriptions[number - 1].replace(**settings)
            descriptions[number - 1].check()

        # Each other setting goes to the record that has it: the picture's style, the rules or the input.
        style = self.rules.style and _with_known_fields(self.rules.style, other_settings)
        rules = _with_known_fields(self.rules._replace(style=style), other_settings)
        network_input = _with_known_fields(network.input, other_settings)
        changed = Network(network_input, network.layout, descriptions, network.numbered, network)
        for change in changes:
            for part in change.parts or (change,):
                if part.bug:
                    index = part.layers[0] - 1
                    changed.layers[index] = part.bug(changed.layers[index])
        run = self.stage.run and Run(changed, self.stage.run.dout)
        return type(self)(changed, self.stage._replace(run=run), self.file, rules)

    def _with_user_tolerance(self, values: Array) -> Interval:
        relative = self.rules.rtol * finite_abs(values) if self.rules.rtol else 0
        return Interval.exactly(values).widened((self.rules.atol or 0) + relative)

    def _long_axes(self, axes: str) -> str:
        """These axes without those of size 1."""
        return "".join(
            letter for letter, size in zip(axes, self.to_user_axes(self.shape, axes), strict=True) if size > 1
        )

    def _coarsest_type(self) -> np.dtype | None:
        """The float type whose rounding is allowed for, or None if both sides work in integers."""
        layers, tensor = self.network.layers, self.file.tensor
        types = [precision(layer.output.dtype) for layer in layers if layer.output.dtype.kind == "f"]
        types += [layer.types.work for layer in layers if not layer.types.exact]
        types += [FLOAT32 for layer in layers if layer.description.may_use_floats]
        dout = self.stage.run.dout if self.stage.run and self.stage.is_gradient else None
        if dout is not None and dout.dtype.kind == "f" and not types:
            types.append(precision(self.network.x.dtype))
        if tensor.array.dtype.kind == "f":
            # Plain text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant.
            is_plain_text = tensor.format == "text" and not tensor.stated_type
            types.append(FLOAT32 if is_plain_text else precision(tensor.array.dtype))
        return min(types, key=lambda dtype: dtype.itemsize, default=None)


class OutputComparison(Comparison):
    """A network's result in the form that the file has: values, or the pixels that we would write."""

    def __init__(
        self, network: Network, stage: CheckedStage, file: ActualFile, rules: Rules, **arithmetic: Any
    ) -> None:
        super().__init__(network, stage, file, rules, **arithmetic)
        self.shape = network.output.shape
        self.engine_axes = network.output_layout.engine_axes
        self.axes = network.output_layout.axes
        self.picture = None
        self.tone = None
        """How values become pixel levels. It is None if they are the same."""
        if file.tensor.picture and rules.style:
            style = _style_of_file(rules.style, file.tensor.array.dtype, network)
            self.picture, self._planned_tone = plan_picture(network, rules.source, file.tensor.format, style)
            self.tone = None if self._planned_tone.rule == "exact" else self._planned_tone
            self.is_picture = True
            self.is_stretched = self._planned_tone.needs_result

    def actual(self, changes: Sequence[Change] = ()) -> Actual | None:
        actual = self._as_stored(changes)
        picture = self.file.tensor.picture
        if actual and picture and picture.no_data is not None and self._expects_missing_cells:
            return actual._replace(values=np.where(is_no_data(actual.values, picture.no_data), np.nan, actual.values))
        return actual

    @property
    def _expects_missing_cells(self) -> bool:
        """Whether the expected values may hold NaN for a missing cell. Most formats of pictures make those black."""
        can_mark_them = self.picture is None or self._planned_tone.no_data is not None
        return can_mark_them and bool(self.network.input.missing_cells)

    @cached_property
    def _undeclared_no_data(self) -> float | None:
        """The input's no-data value, if the file uses it in place of NaN and does not declare it.

        A real result may equal that value too, so the file's cells cannot simply be read as missing.
        """
        no_data = self.network.input.no_data
        tensor = self.file.tensor
        is_declared = tensor.picture is not None and tensor.picture.no_data is not None
        if no_data is None or is_declared or not self._expects_missing_cells or np.isnan(tensor.array).any():
            return None
        marked = tensor.array[is_no_data(tensor.array, no_data)]
        return float(marked[0]) if marked.size else None

    def _as_stored(self, changes: Sequence[Change]) -> Actual | None:
        """The file's values along our axes, with any no-data value still in them."""
        if self.picture is None:
            return super().actual(changes)
        frames = _as_nhwc(self.file.tensor.array)
        if frames.shape != frames_shape(self.shape):
            return None
        return Actual(from_frames(frames, self.shape, self.rules.source))

    def values(self, region: Tile) -> Array:
        values = self.network.part(len(self.network.layers), region)
        if self.tone is None or self.is_stretched:
            return values
        return self.tone.levels(values.astype(np.float64), region)

    def intervals(self, region: Tile) -> IntervalOfTile:
        if self.tone and self.is_stretched:
            self.tone = self._fitted_tone
        if self.arithmetic:
            interval_of = output_intervals(self.network, self.arithmetic, region)
            return lambda tile: self._as_levels(interval_of(tile), tile)
        if region.shape == self.shape:
            result = self._whole_result
        else:
            result = placed(self.network.part(len(self.network.layers), region), region, self.shape)
        return lambda tile: self._as_levels(self._with_user_tolerance(result[tile.slices]), tile)

    def finish(self, interval: Interval, tile: Tile, changes: Sequence[Change]) -> Interval:
        interval = super().finish(interval, tile, changes)
        if self.tone:
            interval = interval.mapped(np.rint)
        no_data = self._planned_tone.no_data if self.picture else None
        if no_data is not None and self._planned_tone.dtype.kind != "f":  # A pixel with that value is moved by one.
            interval = interval.widened(1.0 * ((interval.low <= no_data) & (no_data <= interval.high)))
        if (marker := self._undeclared_no_data) is not None:
            is_missing = np.isnan(interval.values)
            interval = interval.mapped(lambda values: np.where(is_missing, marker, values))
        return interval

    def differences_as_written(self) -> Differences | None:
        """Compare a lossy file or a grid with our own picture, encoded and decoded. None means another size."""
        assert self.picture is not None
        whole = Tile.whole(self.shape)
        out = self._whole_result[whole.slices]
        pixels = self._fitted_tone.pixels(out.copy(), whole).astype(self._planned_tone.dtype)
        encoded = io.BytesIO()
        arranged, _ = self.picture.arrange(as_frames(pixels, self.rules.source), self._fitted_tone.maps_about_zero())
        self.picture.encode(encoded, arranged)
        encoded.seek(0)
        decoded = read_picture(encoded, self.file.tensor.format).array
        expected = np.moveaxis(_as_nhwc(decoded), -1, 1)
        actual = np.moveaxis(_as_nhwc(self.file.tensor.array), -1, 1)
        if expected.shape != actual.shape:
            return None

        def interval_of(tile: Tile) -> Interval:
            return Interval.exactly(expected[tile.slices]).widened(self.rules.atol or 0)

        return count_differences(Actual(actual), Tile.whole(expected.shape), interval_of)

    @cached_property
    def interior(self) -> Tile:
        interiors = [Tile.whole(self.network.x.shape).sides]
        for layer, sources in zip(self.network.layers, self.network.sources, strict=True):
            sides = interiors[sources[0]]
            if layer.geometry and layer.output.rank and not layer.description.transposed:
                sides = tuple(axis.outputs_within(side) for axis, side in zip(layer.geometry, sides, strict=True))
            elif layer.geometry or layer.output.shape[2:] != layer.input.shape[2:]:
                sides = Tile.whole(layer.output.shape).sides
            interiors.append(sides)
        whole = Tile.whole(self.shape)
        return Tile((whole.images, whole.channels, *interiors[-1]))

    def _axis_mixups(self) -> Iterator[Change]:
        layout = self.network.output_layout
        other = layout._replace(channels_last=not layout.channels_last)
        place, tools = ("last", "Keras, OpenCV") if other.channels_last else ("first", "PyTorch, ONNX")
        explanation = f"the output has its axes in another order: channels {place}"
        yield Change(explanation, {"output_layout": other.name}, tools, axes=other.axes)
        yield from _transpositions(self.axes)

    @cached_property
    def _whole_result(self) -> Readable:
        """The result as `-o` would compute it. A single layer gives the same a tile at a time, so it is not held."""
        network = self.network
        if len(network.layers) == 1 and not self.is_stretched:
            return network.lazily()[-1]
        return network.output_layout.to_engine(Run(network, allocate=allocate_anywhere).compute())

    @cached_property
    def _fitted_tone(self) -> ToneMapping:
        return self._planned_tone.fitted(self._whole_result)

    def _as_levels(self, interval: Interval, tile: Tile) -> Interval:
        """Turn values into pixel levels, which are not yet rounded."""
        if self.tone is None:
            return interval
        bounds = interval.values, interval.low - interval.slack, interval.high + interval.slack
        levels = [self.tone.levels(np.array(bound, np.float64), tile) for bound in bounds]
        tie_margin = 4e-7 * np.iinfo(self.tone.dtype).max
        return Interval(levels[0], np.minimum.reduce(levels) - tie_margin, np.maximum.reduce(levels) + tie_margin)


class StageComparison(Comparison):
    """Any stage of a dump other than a layer's result."""

    def __init__(
        self, network: Network, stage: CheckedStage, file: ActualFile, rules: Rules, **arithmetic: Any
    ) -> None:
        super().__init__(network, stage, file, rules, **arithmetic)
        assert stage.run is not None
        self.run = stage.run
        if self.run.dout is not None and self.run.dout.shape != network.output.shape:
            raise ConvError("dout is for an output of another shape")
        dumped = find_stage(self.run, str(stage.name))
        array = dumped.values()
        has_a_letter_per_axis = dumped.axes.isalpha() and len(dumped.axes) == array.ndim
        self.axes = dumped.axes if has_a_letter_per_axis else "rk"[-array.ndim :]  # a matrix's rows and columns
        self.engine_axes = "nc" + "".join(letter for letter in self.axes if letter not in "nc")
        self.expected = reorder(array, self.axes, self.engine_axes)
        self.shape = self.expected.shape
        if self.expected.dtype.kind == "f" and self.arithmetic is None and not rules.has_user_tolerance:
            self.arithmetic = Arithmetic()
            self.epsilon = epsilon_of(FLOAT32)

    def values(self, region: Tile) -> Array:
        return self.expected[region.slices]

    def intervals(self, region: Tile) -> IntervalOfTile:
        if self.arithmetic is None:
            return lambda tile: self._with_user_tolerance(self.expected[tile.slices])
        values, radius = self._values_and_radius
        return lambda tile: Interval.around(values[tile.slices], radius[tile.slices])

    @cached_property
    def _values_and_radius(self) -> tuple[Array, Array]:
        assert self.arithmetic is not None
        array = self.stage.name.array
        number = self.stage.name.layer or 1
        if self.stage.is_gradient:
            values, radius = gradient_bounds(self.run, self.arithmetic)[array, number]
            axes = self.engine_axes if array == "dx" else self.axes
            return reorder(values, axes, self.engine_axes), reorder(radius, axes, self.engine_axes)
        if array not in ("col", "x"):
            return self.expected, self.epsilon * finite_abs(self.expected)

        # These two are as uncertain as the layer's input.
        source = self.network.sources[number - 1][0]
        x = reference_tensors(self.network, self.arithmetic, source)[source]
        everything = Tile.whole(x.values.shape).slices
        radius = np.zeros(x.values.shape) if x.radius is None else x.radius[everything]
        radius = radius + 2 * self.epsilon * finite_abs(x.values[everything])
        if array == "col":
            doubled = mapped(2 * radius, np.asarray, FLOAT64)  # The expected values have such an error too.
            layer = in_float64(self.network.layers[number - 1], np.abs, np.zeros_like)
            radius = np.asarray(layer.matrices()["col"].make(doubled, in_memory))
        return self.expected, finite_abs(radius).reshape(self.shape)

    def _axis_mixups(self) -> Iterator[Change]:
        is_feature_maps = self.stage.name.array in ("x", "dx", "dout", "acc")
        is_weights = {"o", "i"} <= set(self.axes)
        if is_feature_maps:
            layout = Layout(len(self.shape) - 2, not self.axes.endswith("c"), len(self.axes))
            place = "last" if layout.channels_last else "first"
            yield Change(f"the axes are in another order: channels {place}", axes=layout.axes)
        elif is_weights:
            window = "".join(letter for letter in "dhw" if letter in self.axes)
            for axes in (f"oi{window}", f"{window}io", f"o{window}i", f"io{window}"):
                yield Change(f"the axes are in another order: {spelled(axes)}", axes=axes)
        yield from _transpositions(self.axes)


def _style_of_file(style: PictureStyle, file_dtype: np.dtype, network: Network) -> PictureStyle:
    """A picture of floats, or of signed integers that the input does not have, holds values and not pixel levels."""
    is_wider_integer = file_dtype.kind == network.output.dtype.kind == "i" and network.input.array.dtype.kind == "u"
    user_chose_pixels = style.range != "auto" or style.bits or style.grid
    if (file_dtype.kind == "f" or is_wider_integer) and not user_chose_pixels:
        return style._replace(range="exact")
    return style


def _transpositions(axes: str) -> Iterator[Change]:
    """The mix-ups of axes that any array can suffer."""
    if "hw" in axes:
        explanation = "the output has its axes in another order: width before height"
        yield Change(explanation, tools="[x][y] indexing", cost=LESS_COMMON, axes=axes.replace("hw", "wh"))
    explanation = "the output has its axes in reverse order (transposed, or column-major)"
    yield Change(explanation, tools="MATLAB, Fortran", cost=LESS_COMMON, axes=axes[::-1])


def _with_known_fields(record: Any, settings: dict[str, Any]) -> Any:
    """A copy of a named tuple with those of the settings that it has fields for."""
    return record._replace(**{name: value for name, value in settings.items() if name in record._fields})


def _as_nhwc(picture: Array) -> Array:
    return reorder(picture, Layout(2, True, picture.ndim).axes, "nhwc")
