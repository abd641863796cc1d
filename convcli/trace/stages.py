"""Every stage of a network's work as a named array, for dumps and archives of gradients."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable
from convcli.engine.path import stored
from convcli.formats.outbox import anywhere
from convcli.layers.layer import Gradients, Layer
from convcli.layout import Layout
from convcli.network import Backward, Network

_ORDER = ("col", "W", "col_W", "b")  # A dump's shapes.txt lists them so.


class Stage(NamedTuple):
    """Its name and size are known before any work, and its values are made only when they are asked for."""

    name: str
    axes: str
    size: int
    values: Callable[[], Array]
    by_rows: Readable | None = None
    """The same values, for a matrix that may be far larger than what it is made from."""


def forward_stages(network: Network, tensors: list[Readable]) -> Iterator[Stage]:
    yield tensor_stage("x", tensors[0], network.layout)
    for number, (layer, sources) in enumerate(zip(network.layers, network.sources, strict=True), 1):
        stages = [*_matrices(layer, tensors[sources[0]]), *_parameters(layer)]
        stages.sort(key=lambda stage: _ORDER.index(stage.name))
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
    axes = layer.matrix_axes
    if "col" in axes:
        yield Stage("col", axes["col"], prod(layer.costs.col_shape or ()), lambda: layer.col(x, anywhere))
    if "col_W" in axes:
        col_w = layer.col_w()
        yield Stage("col_W", axes["col_W"], prod(col_w.shape), lambda: col_w[:, :], col_w)


def _in_work_type(layer: Layer, values: Array) -> Array:
    return values.astype(layer.types.of_weights(values.dtype))
