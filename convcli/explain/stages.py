"""Every stage of a network's work as a named array, for dumps and archives of gradients."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Array, Readable, by_tile, order_like
from convcli.engine.backend import stored
from convcli.engine.tiles import Tile
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, setting, unknown_name
from convcli.explain.output import bits_needed
from convcli.files.outbox import allocate_anywhere
from convcli.layers.dtypes import integer_type
from convcli.layers.elementwise import input_factor
from convcli.layers.layer import Layer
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
_ORDER = ("col", "W", "col_W", "b")  # A dump's shapes.txt lists them so.


class Stage(NamedTuple):
    """Its name and size are known before any work, and its values are made only when they are asked for."""

    name: str
    axes: str
    size: int
    values: Callable[[], Array]
    by_rows: Readable | None = None
    """The same values, for a matrix that may be far larger than what it is made from."""
    word: WordType | None = None
    """The type of its values, if that has fewer bits than their array's."""

    @property
    def type(self) -> WordType:
        """It may have to make the values to tell."""
        return self.word or WordType.of(self.values().dtype)


def every_stage(run: Run) -> Iterator[Stage]:
    """Those of a dump. Listing them computes nothing."""
    network = run.network
    yield from forward_stages(network, run.tensors)
    if run.dout is not None:
        yield tensor_stage("dout", run.dout, network.output_layout)
        yield from gradient_stages(network, lambda: run.backward)


def find_stage(run: Run, name: str) -> Stage:
    stages = {stage.name.lower(): stage for stage in every_stage(run)}
    if name.lower() in stages:
        return stages[name.lower()]
    if run.dout is None and is_gradient(name):
        raise ConvError(f"{name} needs the output's gradient", f"Add {setting('dout')}.")
    raise unknown_name("stage", name, [stage.name for stage in stages.values()][:60])


def is_gradient(stage_name: str) -> bool:
    return stage_name.rpartition(".")[2].lower() in ("dx", "dw", "db", "dout")


def forward_stages(network: Network, tensors: list[Readable]) -> Iterator[Stage]:
    yield tensor_stage("x", tensors[0], network.layout, network.infos[0].stated)
    for number, (layer, sources) in enumerate(zip(network.layers, network.sources, strict=True), 1):
        stages = [*_matrices(layer, tensors[sources[0]]), *_parameters(layer)]
        stages.sort(key=lambda stage: _ORDER.index(stage.name))
        layout = network.layout if network.numbered else network.output_layout
        stages += _requantizing(layer, [tensors[source] for source in sources], layout)
        if network.numbered:
            stages.append(tensor_stage("out", tensors[number], layout, layer.output.word))
        yield from (stage._replace(name=prefix(network, number) + stage.name) for stage in stages)
    yield tensor_stage("out", tensors[network.graph.last], network.output_layout, network.output.word)


def gradient_stages(network: Network, backward: Callable[[], Backward], rate: float | None = None) -> Iterator[Stage]:
    """`dx`, `dW` and `db`, then `W` and `b` after a descent step at this `rate`, if there is one."""
    dx = tensor_stage("dx", network.x, network.layout)
    yield dx._replace(values=lambda: network.layout.from_engine(stored(backward().tensors[0], allocate_anywhere)))
    for number, layer in enumerate(network.layers, 1):
        stages = _parameter_gradients(layer, lambda number=number: backward().layers[number - 1], rate)  # type: ignore[misc]
        yield from (stage._replace(name=prefix(network, number) + stage.name) for stage in stages)


def tensor_stage(name: str, values: Readable, layout: Layout, word: WordType | None = None) -> Stage:
    layout = layout.holding(values.shape)
    return Stage(
        name, layout.axes, prod(values.shape), lambda: layout.from_engine(stored(values, allocate_anywhere)), word=word
    )


def prefix(network: Network, number: int) -> str:
    return f"{number}." if network.numbered else ""


def _parameters(layer: Layer) -> Iterator[Stage]:
    weights, bias = layer.parameters.weights, layer.epilogue.bias
    if weights is not None:
        yield Stage("W", weights.axes, weights.values.size, lambda: _in_work_type(layer, weights.values))
    if bias is not None:
        yield Stage("b", "filter", bias.size, lambda: _in_work_type(layer, bias))


def _requantizing(layer: Layer, xs: list[Readable], layout: Layout) -> Iterator[Stage]:
    """The accumulators, and the numbers that a C kernel or a testbench needs to finish them."""
    if (how := layer.epilogue.requantization) is None:
        return

    def accumulators(tile: Tile) -> Array:
        whole = tile.with_channels(range(layer.output.shape[1]))
        return layer.epilogue.accumulators(layer.sums(xs, whole), whole)[tile.within(whole)]

    def constants(name: str, axes: str, values: ArrayLike) -> Stage:
        array = np.array(values, object).ravel()
        dtype = np.uint64 if array.max() >= 2**63 else integer_type(max(array.max(), ~array.min()))
        return Stage(name, axes, array.size, lambda: array.astype(dtype))

    totals = by_tile(layer.output.shape, layer.types.sums, order_like(xs[0], len(layer.output.shape)), accumulators)
    yield tensor_stage("acc", totals, layout, WordType.of(totals.dtype))
    if not layer.description.is_quantized:
        return
    given, sum_bits = layer.description, bits_needed(*layer.accumulator_range())
    yield constants("input_zero", "input", layer.input_zeros)
    if given.kernel_zero is not None:
        yield constants("kernel_zero", "filter", np.broadcast_to(given.kernel_zero, layer.output.shape[1]))
    if factor := input_factor(layer):
        yield constants("input_multiplier", "input", factor.multiplier)
        yield constants("input_shift", "input", factor.shift)
    elif given.gains:
        yield constants("input_multiplier", "input", given.gains)
    if given.right_shift is not None:
        yield constants("right_shift", "filter", 1 - how.factor.shift)
    elif given.input_scale is not None or given.multiplier is not None:
        # As in TFLite, a factor that makes every sum 0 is stored as 0, since C cannot shift that far.
        vanishes = (how.factor.shift < -31) & (sum_bits <= 32 and how.rounding != "floor")
        yield constants("multiplier", "filter", np.where(vanishes, 0, how.factor.multiplier))
        yield constants("shift", "filter", np.where(vanishes, 0, how.factor.shift))
    yield constants("output_zero", "output", how.zero)
    yield constants("clamp", "end", how.clamp)


def _parameter_gradients(layer: Layer, found: Callable[[], Gradients], rate: float | None) -> Iterator[Stage]:
    weights, bias, training = layer.parameters.weights, layer.epilogue.bias, Training.of(layer.description)
    if weights is None:
        return

    def gradient(name: str) -> Array:
        return getattr(found(), name)

    def stepped(values: Array) -> Array:
        return values.astype(gradient("dW").dtype if gradient("dW").dtype.kind == "f" else np.float64)

    size = weights.values.size
    yield Stage("dW", weights.axes, size, lambda: gradient("dW"))
    if rate is not None:
        yield Stage("W", weights.axes, size, lambda: stepped(training.descend_kernel(weights, gradient("dW"), rate)))
    if bias is not None:
        yield Stage("db", "filter", bias.size, lambda: gradient("db"))
        if rate is not None:
            yield Stage("b", "filter", bias.size, lambda: stepped(training.descend_bias(bias, gradient("db"), rate)))


def _matrices(layer: Layer, x: Readable) -> Iterator[Stage]:
    matrices = layer.matrices()
    if col := matrices.get("col"):
        yield Stage(
            "col", col.axes, prod(layer.costs.col_shape or ()), lambda: np.asarray(col.make(x, allocate_anywhere))
        )
    if "col_W" in matrices:
        col_w = matrices["col_W"].make(x, allocate_anywhere)
        yield Stage("col_W", matrices["col_W"].axes, prod(col_w.shape), lambda: col_w[:, :], col_w)


def _in_work_type(layer: Layer, values: Array) -> Array:
    return values.astype(layer.types.of_weights(values.dtype))
