"""Every stage of a network's work as a named array, such as `col`, `W` or `dx`. Dumps and checks use these."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Array, Readable, by_tile, order_like
from convcli.engine.backend import stored
from convcli.engine.rounding import Requantization
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType, bits_needed
from convcli.errors import ConvError, setting, unknown_name
from convcli.files.outbox import allocate_anywhere
from convcli.layers.dtypes import integer_type
from convcli.layers.elementwise import input_factor
from convcli.layers.layer import Layer, accumulators
from convcli.layers.records import Gradients
from convcli.layers.training import Training
from convcli.layout import Layout
from convcli.network.network import Backward, Network
from convcli.network.run import Run

STAGE_NAMES = (
    *("x", "col", "W", "col_W", "b", "acc", "out", "dout", "dx", "dW", "db"),
    *("input_zero", "kernel_zero", "output_zero", "input_multiplier", "input_shift"),
    *("multiplier", "shift", "right_shift", "clamp"),
)
_OPERAND_ORDER = ("col", "W", "col_W", "b")  # as they are listed in a dump's shapes.txt
_MAX_NAMES_IN_ERROR = 60


class Stage(NamedTuple):
    """One named array. Its name and size are known before any work, and its values are computed only on request."""

    name: str
    """In a network of several layers, it starts with the layer's number, as in "2.col"."""
    axes: str
    """What its axes count, in words or letters."""
    size: int
    values: Callable[[], Array]
    by_rows: Readable | None = None
    """The same values, to be read a part at a time. It is for a matrix that may be far larger than its source."""
    word: WordType | None = None
    """The type of its values, if that has fewer bits than the dtype of their array."""

    @property
    def type(self) -> WordType:
        """The type of its values. Finding that out may compute them."""
        return self.word or WordType.of(self.values().dtype)


def every_stage(run: Run) -> Iterator[Stage]:
    """List all the stages that a dump of this run holds. Listing them computes nothing."""
    network = run.network
    yield from forward_stages(network, run.tensors)
    if run.dout is not None:
        yield tensor_stage("dout", run.dout, network.output_layout)
        yield from gradient_stages(network, lambda: run.backward)


def find_stage(run: Run, name: str) -> Stage:
    """Look up a stage by its name, in upper or lower case."""
    stages = {stage.name.lower(): stage for stage in every_stage(run)}
    if name.lower() in stages:
        return stages[name.lower()]
    if run.dout is None and is_gradient(name):
        raise ConvError(f"{name} needs the output's gradient", f"Add {setting('dout')}.")
    names = [stage.name for stage in stages.values()]
    raise unknown_name("stage", name, names[:_MAX_NAMES_IN_ERROR])


def is_gradient(stage_name: str) -> bool:
    _, _, name_in_layer = stage_name.rpartition(".")
    return name_in_layer.lower() in ("dx", "dw", "db", "dout")


def forward_stages(network: Network, tensors: list[Readable]) -> Iterator[Stage]:
    """List the stages of the forward pass. `tensors` holds the input, and then each layer's output."""
    yield tensor_stage("x", tensors[0], network.layout, network.infos[0].stated)
    layout = network.layout if network.numbered else network.output_layout
    for number, (layer, sources) in enumerate(zip(network.layers, network.sources, strict=True), 1):
        xs = [tensors[source] for source in sources]
        stages = [*_matrix_stages(layer, xs[0]), *_parameter_stages(layer)]
        stages.sort(key=lambda stage: _OPERAND_ORDER.index(stage.name))
        if requantization := layer.epilogue.requantization:
            stages.append(_accumulator_stage(layer, xs, layout))
            if layer.description.is_quantized:
                stages += _quantization_stages(layer, requantization)
        if network.numbered:
            stages.append(tensor_stage("out", tensors[number], layout, layer.output.word))
        for stage in stages:
            yield stage._replace(name=prefix(network, number) + stage.name)
    yield tensor_stage("out", tensors[network.graph.last], network.output_layout, network.output.word)


def gradient_stages(network: Network, backward: Callable[[], Backward], rate: float | None = None) -> Iterator[Stage]:
    """List `dx`, and each layer's `dW` and `db`. `backward` is called only when their values are needed.

    With a learning `rate`, also list `W` and `b` as they are after one step of gradient descent.
    """

    def dx() -> Array:
        return _in_user_layout(backward().tensors[0], network.layout)

    def gradients_of_layer(number: int) -> Gradients:
        return backward().layers[number - 1]

    yield tensor_stage("dx", network.x, network.layout)._replace(values=dx)  # dx has the shape and the axes of x.
    for number, layer in enumerate(network.layers, 1):
        for stage in _parameter_gradient_stages(layer, partial(gradients_of_layer, number), rate):
            yield stage._replace(name=prefix(network, number) + stage.name)


def tensor_stage(name: str, values: Readable, layout: Layout, word: WordType | None = None) -> Stage:
    """Make a stage that gives a tensor of shape (N, C, ...) in the user's layout."""
    layout = layout.holding(values.shape)
    return Stage(name, layout.axes, prod(values.shape), lambda: _in_user_layout(values, layout), word=word)


def prefix(network: Network, number: int) -> str:
    """Return the start of the names of one layer's stages, such as "2.". It is empty if layers have no numbers."""
    return f"{number}." if network.numbered else ""


def _in_user_layout(values: Readable, layout: Layout) -> Array:
    return layout.from_engine(stored(values, allocate_anywhere))


def _matrix_stages(layer: Layer, x: Readable) -> Iterator[Stage]:
    """List `col` and `col_W`, if the layer has them."""
    matrices = layer.matrices()
    if col := matrices.get("col"):
        size = prod(layer.costs.col_shape or ())
        yield Stage("col", col.axes, size, lambda: np.asarray(col.make(x, allocate_anywhere)))
    if col_w := matrices.get("col_W"):
        lazy_matrix = col_w.make(x, allocate_anywhere)
        yield Stage("col_W", col_w.axes, prod(lazy_matrix.shape), lambda: lazy_matrix[:, :], by_rows=lazy_matrix)


def _parameter_stages(layer: Layer) -> Iterator[Stage]:
    """List `W` and `b`, if the layer has them, in the type that the layer computes with."""

    def as_computed(values: Array) -> Array:
        return values.astype(layer.types.of_weights(values.dtype))

    weights = layer.parameters.weights
    bias = layer.epilogue.bias
    if weights is not None:
        yield Stage("W", weights.axes, weights.values.size, lambda: as_computed(weights.values))
    if bias is not None:
        yield Stage("b", "filter", bias.size, lambda: as_computed(bias))


def _accumulator_stage(layer: Layer, xs: list[Readable], layout: Layout) -> Stage:
    """Make `acc`: an integer layer's sums with their bias, before they are requantised."""
    shape = layer.output.shape

    def compute(tile: Tile) -> Array:
        with_all_channels = tile.with_channels(range(shape[1]))
        return accumulators(layer, xs, with_all_channels)[tile.within(with_all_channels)]

    values = by_tile(shape, layer.types.sums, order_like(xs[0], len(shape)), compute)
    return tensor_stage("acc", values, layout, WordType.of(values.dtype))


def _quantization_stages(layer: Layer, requantization: Requantization) -> Iterator[Stage]:
    """List the zero points, multipliers, shifts and limits that a C kernel or a testbench needs for this layer."""
    description = layer.description
    yield _integer_stage("input_zero", "input", layer.input_zeros)
    if description.kernel_zero is not None:
        yield _integer_stage("kernel_zero", "filter", np.broadcast_to(description.kernel_zero, layer.output.shape[1]))

    if input_scaling := input_factor(layer):
        yield _integer_stage("input_multiplier", "input", input_scaling.multiplier)
        yield _integer_stage("input_shift", "input", input_scaling.shift)
    elif description.gains:
        yield _integer_stage("input_multiplier", "input", description.gains)

    factor = requantization.factor
    if description.right_shift is not None:
        yield _integer_stage("right_shift", "filter", 1 - factor.shift)
    elif description.input_scale is not None or description.multiplier is not None:
        # As in TFLite, a factor that makes every sum 0 is stored as 0, because C cannot shift that far.
        sums_fit_int32 = bits_needed(*layer.accumulator_range()) <= 32
        vanishes = (factor.shift < -31) & (sums_fit_int32 and requantization.rounding != "floor")
        yield _integer_stage("multiplier", "filter", np.where(vanishes, 0, factor.multiplier))
        yield _integer_stage("shift", "filter", np.where(vanishes, 0, factor.shift))

    yield _integer_stage("output_zero", "output", requantization.zero)
    yield _integer_stage("clamp", "end", requantization.clamp)


def _integer_stage(name: str, axes: str, values: ArrayLike) -> Stage:
    """Make a stage from a few integers, in a type that is wide enough for them."""
    integers = np.array(values, object).ravel()
    # A signed type that holds n also holds ~n, which is -n - 1.
    magnitude = max(integers.max(), ~integers.min())
    dtype = np.uint64 if integers.max() >= 2**63 else integer_type(magnitude)
    return Stage(name, axes, integers.size, lambda: integers.astype(dtype))


def _parameter_gradient_stages(layer: Layer, gradients: Callable[[], Gradients], rate: float | None) -> Iterator[Stage]:
    """List `dW` and `db`. With a learning `rate`, each is followed by its parameter after one step of descent."""
    weights = layer.parameters.weights
    bias = layer.epilogue.bias
    training = Training.of(layer.description)
    if weights is None:
        return

    def dW() -> Array:
        gradient = gradients().dW
        assert gradient is not None
        return gradient

    def db() -> Array:
        gradient = gradients().db
        assert gradient is not None
        return gradient

    def as_floats(updated: Array) -> Array:
        dtype = dW().dtype
        return updated.astype(dtype if dtype.kind == "f" else np.float64)

    size = weights.values.size
    yield Stage("dW", weights.axes, size, dW)
    if rate is not None:
        yield Stage("W", weights.axes, size, lambda: as_floats(training.descend_kernel(weights, dW(), rate)))
    if bias is not None:
        yield Stage("db", "filter", bias.size, db)
        if rate is not None:
            yield Stage("b", "filter", bias.size, lambda: as_floats(training.descend_bias(bias, db(), rate)))
