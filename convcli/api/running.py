"""From Python's arguments to a network of one layer: the same route as the commands take."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import forks, notation
from convcli.api import repeated
from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError, MisfitError
from convcli.layers import kernels
from convcli.layers.dtypes import real_array, without_torch
from convcli.layers.records import Gradients
from convcli.layers.settings import Description
from convcli.layers.weights import usual_orders
from convcli.layout import Layout, is_channels_last, layout_name, window_rank
from convcli.network import inputs
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.network import Network

_ALIASES = {"kernel_size": "size", "pool_size": "size", "strides": "stride", "padding": "pad"}
_ALIASES |= {"dilation_rate": "dilation", "data_format": "layout"}


@contextmanager
def working(threads: int | None = None) -> Iterator[None]:
    with forks.held_off(), workers.using(None if threads is None else notation.count(threads, "threads")):
        yield


def with_own(settings: dict[str, Any], **own: Any) -> dict[str, Any]:
    """`own` holds what a function's name and its other arguments say. A keyword may fill in, but not contradict."""
    aliased = [(_ALIASES[alias], settings.pop(alias)) for alias in _ALIASES.keys() & settings.keys()]
    for name, value in (*own.items(), *aliased):
        given = settings.get(name)
        if given is None:
            settings[name] = value
        elif value is not None and not np.array_equal(given, value):
            raise ConvError(f"this call already sets {name}, and the keyword differs", f"Leave out {name}.")
    return settings


def one_layer(kind: str, x: ArrayLike, rank: int | None, /, **settings: Any) -> Network:
    """Without a layout, `x` is channels first and the window has `rank` axes, or else all that follow (N, C)."""
    key, arrays = repeated.key_of((kind, rank), x, settings), (settings.get("kernel"), settings.get("bias"))
    if key is None or not isinstance(x, np.ndarray):
        return _bound(kind, x, rank, settings)
    if kept := repeated.find(key):
        return repeated.with_arrays(kept.network, x, *arrays)
    repeated.keep(key, network := _bound(kind, x, rank, settings), x, *arrays)
    return network


def result(kind: str, x: Any, rank: int | None, settings: dict[str, Any]) -> Array:
    """A tiny layer is two gathers and a product: the first time too, so that a call always gives the same bits."""
    threads = settings.pop("threads", None)
    key = repeated.key_of((kind, rank), x, settings)
    if key is not None and not repeated.find(key):
        with working(threads):
            one_layer(kind, x, rank, **settings)
    if (kept := repeated.find(key)) and kept.places and (threads is None or notation.count(threads, "threads")):
        with forks.held_off():
            out = repeated.tiny_result(kept, x, settings["kernel"], settings.get("bias"))
        if out is not None:
            return out
    with working(threads):
        return one_layer(kind, x, rank, **settings).result()


def _bound(kind: str, x: ArrayLike, rank: int | None, settings: dict[str, Any]) -> Network:
    settings = {name: without_torch(value) for name, value in settings.items()}
    array, of_input = real_array(x, "x"), {name: settings.pop(name) for name in inputs.SETTINGS if name in settings}
    description = Description(kind, **settings)
    layout = layout_name(of_input.get("layout") or "channels_first")
    usual_rank = rank or (min(3, array.ndim - 2) if array.ndim > 2 else max(1, array.ndim))
    if (own_rank := window_rank(layout)) is None:
        layout, own_rank = Layout(usual_rank, is_channels_last(layout), array.ndim).name, usual_rank
    if rank and own_rank != rank:
        raise ConvError(
            f"layout {layout} is not for a window of {notation.counted(rank, 'axis')}", "Use conv or max_pool."
        )
    if kind == "conv" and (operator := kernels.edge_operator(settings.get("kernel"))):
        description = description.replace(kind="edges", kernel=None, operator=operator)
    elif isinstance(settings.get("kernel"), str):
        description = description.replace(kernel=_named(settings["kernel"]))
    kind = description.kind
    is_plain = kind == "conv" and not (description.transposed or description.depthwise)
    if is_plain and description.kernel_layout is None and layout in ("nchw", "chw"):
        description = description.replace(kernel_layout="oihw")
    description.check()
    input = Input(array, **of_input)._replace(layout=layout)
    if kind == "conv" and description.kernel_layout is None and not is_channels_last(layout):
        with suppress(MisfitError):  # Channels first promises PyTorch's order, however odd a window that makes.
            torch = usual_orders(description, own_rank)[0]
            return bind(input, [description.replace(kernel_layout=torch)])
    return bind(input, [description])


def gradients(network: Network | None, dout: ArrayLike) -> tuple[Array, Gradients]:
    """dx in the user's layout, and the layer's own gradients."""
    if network is None:
        raise ConvError("backward needs a forward pass first", "Call forward(x), then backward(dout).")
    (found,) = network.backward(network.lazily(), network.upstream(dout)).layers
    return network.layout.from_engine(found.inputs[0]), found


def batch(x: ArrayLike, layout: str = "nchw") -> Array:
    array = real_array(x, "x")
    if array.ndim != 4:
        raise ConvError(f"x must have the four axes ({', '.join(layout.upper())}), but its shape is {array.shape}")
    return array


def _named(name: str) -> Array:
    if (kernel := kernels.named(name)) is None:
        raise kernels.unknown_kernel(name)
    return kernel
