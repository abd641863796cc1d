"""Every stage of a network's work as a named array, for dumps and archives of gradients."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import im2col
from convcli.engine.arrays import Array, Readable
from convcli.engine.path import stored
from convcli.formats.outbox import anywhere
from convcli.layers import unfolding
from convcli.layers.conv import Conv
from convcli.layers.layer import Gradients, Layer
from convcli.layers.numbers import Types
from convcli.layers.pool import Pool
from convcli.layout import Layout, window_letters
from convcli.network import Backward, Network


class Stage(NamedTuple):
    """Its name and size are known before any work, and its values are made only when they are asked for."""

    name: str
    axes: str
    size: int
    values: Callable[[], Array]


def forward_stages(network: Network, tensors: list[Readable]) -> Iterator[Stage]:
    yield tensor_stage("x", tensors[0], network.layout)
    for number, (layer, sources) in enumerate(zip(network.layers, network.sources, strict=True), 1):
        stages = [*_matrices(layer, tensors[sources[0]]), *_parameters(layer)]
        if network.numbered:
            stages.append(tensor_stage("out", tensors[number], network.layout))
        yield from (stage._replace(name=prefix(network, number) + stage.name) for stage in stages)
    yield tensor_stage("out", tensors[-1], network.output_layout)


def gradient_stages(network: Network, backward: Backward, rate: float | None = None) -> Iterator[Stage]:
    """`dx`, `dW` and `db`, then `W` and `b` after a descent step at this `rate`, if there is one."""
    dx = tensor_stage("dx", network.x, network.layout)
    yield dx._replace(values=lambda: network.layout.from_engine(stored(backward.tensors[0], anywhere)))
    for number, layer in enumerate(network.layers, 1):
        stages = _parameter_gradients(layer, lambda number=number: backward.layers[number - 1], rate)  # type: ignore[misc]
        yield from (stage._replace(name=prefix(network, number) + stage.name) for stage in stages)


def tensor_stage(name: str, values: Readable, layout: Layout) -> Stage:
    layout = layout.holding(values.shape)
    return Stage(name, layout.axes, prod(values.shape), lambda: layout.from_engine(stored(values, anywhere)))


def prefix(network: Network, number: int) -> str:
    return f"{number}." if network.numbered else ""


def _parameters(layer: Layer) -> Iterator[Stage]:
    weights, bias = layer.weights, layer.bias
    if weights is not None:
        yield Stage("W", weights.axes, weights.values.size, lambda: _in_work_type(layer, weights.values))
    if bias is not None:
        yield Stage("b", "filter", bias.size, lambda: _in_work_type(layer, bias))


def _parameter_gradients(layer: Layer, found: Callable[[], Gradients], rate: float | None) -> Iterator[Stage]:
    weights, bias, training = layer.weights, layer.bias, layer.training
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
    """`col` and `col_W`, for the layers that have them."""
    if not isinstance(layer, Conv | Pool):
        return
    letters, size, transposed = (
        window_letters(len(layer.plan)),
        prod(layer.costs.col_shape or ()),
        layer.description.transposed,
    )
    rows = " ".join(["n", *(letter if transposed else f"o{letter}" for letter in letters)])
    if isinstance(layer, Pool):
        axes = f"({rows} c) by ({' '.join(letters)})"
        yield Stage("col", axes, size, lambda: unfolding.im2col(layer.source(x), anywhere).reshape(-1, layer.plan.taps))
        return
    cells = " ".join(["filter" if transposed else "c", *letters])
    yield Stage("col", f"({rows}) by ({cells})", size, lambda: _stamps(layer, x) if transposed else _col(layer, x))
    weights = layer.filters * layer.input.shape[1] * layer.plan.taps
    yield Stage("col_W", f"({cells}) by {'c' if transposed else 'filter'}", weights, lambda: _col_w(layer))


def _col(layer: Conv, x: Readable) -> Array:
    source = layer.source(x)
    return unfolding.im2col(unfolding.in_own_type(source) if layer.types.exact else source, anywhere)


def _stamps(layer: Conv, x: Readable) -> Array:
    """A transposed layer's `col`, whose col2im is its sums."""
    dtype = (
        np.dtype(np.int32 if (layer.types.bound or 0) < 2**31 else np.int64) if layer.types.exact else layer.types.work
    )
    rows, col_w = im2col.as_rows(stored(layer.seen(x), anywhere, dtype)), _col_w(layer).astype(dtype)
    return np.matmul(rows, col_w.T, out=anywhere((len(rows), len(col_w)), dtype))


def _col_w(layer: Conv) -> Array:
    """With zeros outside each filter's group, so that it is one matrix for any layer."""
    dtype = layer.kernels.dtype
    filters = layer.engine_filters(Types(dtype, dtype))
    blocks = filters.weights.reshape(filters.groups, filters.per_group, -1)
    matrix = np.zeros((filters.groups, blocks.shape[2], *blocks.shape[:2]), dtype)
    for group, block in enumerate(blocks):
        matrix[group, :, group] = block.T
    return _in_work_type(layer, matrix.reshape(-1, len(filters.weights)))


def _in_work_type(layer: Layer, values: Array) -> Array:
    """Whole weights that came as a narrow type keep it."""
    if not layer.types.exact:
        return values.astype(layer.types.work)
    if values.dtype.kind != "f" and values.itemsize < 8:
        return values.astype(values.dtype.newbyteorder("="))
    return values.astype(np.int32 if (layer.types.bound or 0) < 2**31 else np.int64)
