"""A program makes the same call again and again, so what depends only on its shapes and settings is kept."""

from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array, in_memory
from convcli.im2col import as_columns, as_maps
from convcli.layers.activations import LINEAR
from convcli.layers.conv import Conv, kernels_of, weights_of
from convcli.network.network import Network

_MOST_KEPT = 64
_TINY_CELLS, _TINY_MACS = 2**14, 2**17  # BLAS does such a product on one thread.
_PLAIN_SETTINGS = frozenset(
    {"layout", "kernel_layout", "stride", "pad", "pad_mode", "dilation", "groups", "depthwise", "flip"}
    | {"transposed", "output_padding", "activation", "dtype", "size", "mode", "ceil", "count_pad"}
)
_PLAIN_VALUES = frozenset({int, bool, str, tuple, type(None)})


class Kept(NamedTuple):
    network: Network
    """Bound to blanks, so that it keeps none of the caller's arrays alive."""
    places: tuple[Array, Array, Array] | None
    """For a tiny layer: which cell of its array each cell of `col`, of `col_W` and of the result is."""


_kept: dict[object, Kept] = {}


def key_of(call: object, x: object, settings: dict[str, Any]) -> object:
    """None, unless the binding cannot depend on the arrays' values: they are floats of one type."""
    if type(x) is not np.ndarray or x.dtype.char not in "fd":
        return None
    key = [call, x.shape, x.dtype]
    for name, value in settings.items():
        if name in ("kernel", "bias") and type(value) is np.ndarray and value.dtype == x.dtype and value.ndim:
            key += name, value.shape
        elif value is None or (name in _PLAIN_SETTINGS and type(value) in _PLAIN_VALUES):
            key += name, repr(value)  # 1 and 1.0 are equal, but only one is a stride.
        else:
            return None
    return tuple(key)


def find(key: object) -> Kept | None:
    return _kept.get(key)


def keep(key: object, network: Network, x: Array, kernel: Array | None, bias: Array | None) -> None:
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    blank = with_arrays(network, _blank(x), *(None if each is None else _blank(each) for each in (kernel, bias)))
    _kept[key] = Kept(blank, _places(network))


def with_arrays(bound: Network, x: Array, kernel: Array | None, bias: Array | None) -> Network:
    network = bound.on(x)
    if kernel is not None:
        layer = bound.layers[0].with_weights(kernel)
        layer.description = layer.description.replace(kernel=kernel, bias=bias)
        if bias is not None:
            layer.epilogue = layer.epilogue._replace(bias=np.broadcast_to(bias.ravel(), layer.output.shape[1]))
        network.layers, network.descriptions = [layer], [layer.description]
    return network


def tiny_result(kept: Kept, x: Array, kernel: Array, bias: Array | None) -> Array | None:
    """None if there is a NaN or an infinity, which may be an overflow that the engine can avoid."""
    assert kept.places
    in_col, in_col_W, in_out = kept.places
    cells = np.zeros(1 + x.size, x.dtype)
    cells[1:] = x.ravel()
    with np.errstate(all="ignore"):
        out = cells.take(in_col).T @ kernel.take(in_col_W).T
        if bias is not None:
            out += bias.ravel()
        return out.take(in_out) if isfinite(np.vdot(out, out)) else None


def _blank(array: Array) -> Array:
    return np.broadcast_to(array.dtype.type(0), array.shape)


def _places(network: Network) -> tuple[Array, Array, Array] | None:
    """Found by unfolding arrays that hold their cells' own numbers. The input's start at 1, as padding is 0."""
    layer, x = network.layers[0], network.input.array
    if (
        type(layer) is not Conv
        or layer.parameters.weights is None
        or layer.parameters.groups > 1
        or layer.epilogue.activation is not LINEAR
    ):
        return None
    rows, depth = layer.geometry.col_shape(*layer.input.shape[:2])
    is_tiny = max(x.size, rows * depth) <= _TINY_CELLS and rows * depth * layer.output.shape[1] <= _TINY_MACS
    if not is_tiny or not layer.types.work == layer.types.result == x.dtype:
        return None
    numbers = (np.arange(each.size, dtype=x.dtype).reshape(each.shape) for each in (x, weights_of(layer).values))
    numbered = with_arrays(network, next(numbers) + 1, next(numbers), None)
    assert isinstance(twin := numbered.layers[0], Conv)
    out = as_maps(np.arange(prod(layer.output.shape)).reshape(rows, -1), layer.input.shape[0], layer.geometry.outputs)
    found = (
        np.asarray(twin.matrices()["col"].make(numbered.x, in_memory)).T,
        as_columns(kernels_of(twin)).T,
        network.output_layout.from_engine(out),
    )
    in_col, in_col_W, in_out = (np.ascontiguousarray(each, np.intp) for each in found)
    return in_col, in_col_W, in_out
