"""A cache of bound layers. Programs repeat their calls, so what depends only on shapes and settings is kept."""

from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array, in_memory
from convcli.im2col import as_columns, as_maps
from convcli.layers.activations import LINEAR
from convcli.layers.conv import kernels_of, weights_of
from convcli.network.network import Network

_MAX_ENTRIES = 64
_TINY_CELLS = 2**14
_TINY_MACS = 2**17  # BLAS does such a product on one thread.
_PLAIN_SETTINGS = frozenset(
    {"layout", "kernel_layout", "stride", "pad", "pad_mode", "dilation", "groups", "depthwise", "flip"}
    | {"transposed", "output_padding", "activation", "dtype", "size", "mode", "ceil", "count_pad"}
)
_PLAIN_VALUES = frozenset({int, bool, str, tuple, type(None)})


class CacheEntry(NamedTuple):
    network: Network
    """It is bound to zeros, so that it keeps none of the caller's arrays alive."""
    indices: tuple[Array, Array, Array] | None
    """For a tiny layer, the flat indices that gather `col` from x, `col_W` from w, and the result from the product."""


_cache: dict[object, CacheEntry] = {}


def key_of(call: object, x: object, settings: dict[str, Any]) -> object:
    """Return the call's cache key, or None if it must not be cached.

    Only floats of one type are cached, because the binding of other arrays can depend on their values.
    """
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


def find(key: object) -> CacheEntry | None:
    return _cache.get(key)


def keep(key: object, network: Network, x: Array, kernel: Array | None, bias: Array | None) -> None:
    if len(_cache) >= _MAX_ENTRIES:
        _cache.clear()
    blank_kernel = None if kernel is None else _blank(kernel)
    blank_bias = None if bias is None else _blank(bias)
    blank = with_arrays(network, _blank(x), blank_kernel, blank_bias)
    _cache[key] = CacheEntry(blank, _gather_indices(network))


def with_arrays(bound: Network, x: Array, kernel: Array | None, bias: Array | None) -> Network:
    """Copy a network of one layer, with other arrays of the same shapes and types."""
    network = bound.on(x)
    if kernel is not None:
        layer = bound.layers[0].with_weights(kernel)
        layer.description = layer.description.replace(kernel=kernel, bias=bias)
        if bias is not None:
            layer.epilogue = layer.epilogue._replace(bias=np.broadcast_to(bias.ravel(), layer.output.shape[1]))
        network.layers, network.descriptions = [layer], [layer.description]
    return network


def tiny_result(entry: CacheEntry, x: Array, kernel: Array, bias: Array | None) -> Array | None:
    """Compute a tiny layer as two gathers and a product.

    Return None if the result has a NaN or an infinity, which may be an overflow that the engine can avoid.
    """
    assert entry.indices
    col_indices, col_W_indices, out_indices = entry.indices
    cells = np.zeros(1 + x.size, x.dtype)
    cells[1:] = x.ravel()
    with np.errstate(all="ignore"):
        out = cells.take(col_indices).T @ kernel.take(col_W_indices).T
        if bias is not None:
            out += bias.ravel()
        return out.take(out_indices) if isfinite(np.vdot(out, out)) else None


def _blank(array: Array) -> Array:
    return np.broadcast_to(array.dtype.type(0), array.shape)


def _gather_indices(network: Network) -> tuple[Array, Array, Array] | None:
    """Return `CacheEntry.indices`, or None unless the layer is a tiny, plain convolution.

    They are found by unfolding arrays in which each cell holds its own index. The input's indices start at 1, so that
    0 stands for padding.
    """
    layer = network.layers[0]
    x = network.input.array
    is_convolution = layer.reduction.operation == "dot" and layer.geometry and not layer.description.transposed
    if not is_convolution or layer.parameters.groups > 1 or layer.epilogue.activation is not LINEAR:
        return None
    rows, depth = layer.geometry.col_shape(*layer.input.shape[:2])
    is_tiny = max(x.size, rows * depth) <= _TINY_CELLS and rows * depth * layer.output.shape[1] <= _TINY_MACS
    if not is_tiny or not layer.types.work == layer.types.result == x.dtype:
        return None

    def numbered_like(array: Array) -> Array:
        return np.arange(array.size, dtype=x.dtype).reshape(array.shape)

    numbered = with_arrays(network, numbered_like(x) + 1, numbered_like(weights_of(layer).values), None)
    col = np.asarray(numbered.layers[0].matrices()["col"].make(numbered.x, in_memory))
    col_W = as_columns(kernels_of(numbered.layers[0]))
    product = np.arange(prod(layer.output.shape)).reshape(rows, -1)
    out = network.output_layout.from_engine(as_maps(product, layer.input.shape[0], layer.geometry.outputs))
    return (
        np.ascontiguousarray(col.T, np.intp),
        np.ascontiguousarray(col_W.T, np.intp),
        np.ascontiguousarray(out, np.intp),
    )
