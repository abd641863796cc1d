"""Turning Python's arguments into a network of one layer, which is then run just as the commands run theirs."""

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
from convcli.network.run import Run

# Keras's and PyTorch's names for our settings.
_ALIASES = {
    "kernel_size": "size",
    "pool_size": "size",
    "strides": "stride",
    "padding": "pad",
    "dilation_rate": "dilation",
    "data_format": "layout",
}


@contextmanager
def working(threads: int | None = None) -> Iterator[None]:
    """Surround a call of the API. It limits the threads, and makes a fork wait until the call is over."""
    with forks.held_off(), workers.using(None if threads is None else notation.count(threads, "threads")):
        yield


def with_arguments(settings: dict[str, Any], **arguments: Any) -> dict[str, Any]:
    """Add to the user's keywords what a function's name and its other arguments say, and resolve the aliases.

    A keyword may fill in an argument that is None, but must not contradict any other.
    """
    aliased = [(_ALIASES[alias], settings.pop(alias)) for alias in _ALIASES.keys() & settings.keys()]
    for name, value in (*arguments.items(), *aliased):
        keyword = settings.get(name)
        if keyword is None:
            settings[name] = value
        elif value is not None and not np.array_equal(keyword, value):
            raise ConvError(
                f"this call already sets {name}, but the keyword {name} gives another value",
                f"Remove the keyword {name}.",
            )
    return settings


def one_layer(kind: str, x: ArrayLike, rank: int | None, /, **settings: Any) -> Network:
    """Make a network of one layer on `x`, from the cache if the same call was made before.

    Without a layout, `x` is channels first. The window then has `rank` axes, or else all those that follow (N, C).
    """
    key = repeated.key_of((kind, rank), x, settings)
    if key is None or not isinstance(x, np.ndarray):
        return _bind(kind, x, rank, settings)
    kernel = settings.get("kernel")
    bias = settings.get("bias")
    if entry := repeated.find(key):
        return repeated.with_arrays(entry.network, x, kernel, bias)
    network = _bind(kind, x, rank, settings)
    repeated.keep(key, network, x, kernel, bias)
    return network


def one_layer_output(kind: str, x: Any, rank: int | None, settings: dict[str, Any]) -> Array:
    """Compute the output of `one_layer`.

    A tiny layer takes a shortcut from the cache. It does so in the first call too, so that every call gives the same
    bits.
    """
    threads = settings.pop("threads", None)
    key = repeated.key_of((kind, rank), x, settings)
    if key is not None and not repeated.find(key):
        with working(threads):
            one_layer(kind, x, rank, **settings)  # This fills the cache.
    entry = repeated.find(key)
    if entry and entry.indices:
        if threads is not None:
            notation.count(threads, "threads")  # The shortcut needs no threads, but a bad number is still an error.
        with forks.held_off():
            out = repeated.tiny_result(entry, x, settings["kernel"], settings.get("bias"))
        if out is not None:
            return out
    with working(threads):
        return Run(one_layer(kind, x, rank, **settings)).compute()


def gradients(network: Network | None, dout: ArrayLike) -> tuple[Array, Gradients]:
    """Run a network of one layer backward. Return dx in the user's layout, and the layer's gradients."""
    run = backward_run(network, dout)
    return run.dx, run.backward.layers[0]


def backward_run(network: Network | None, dout: ArrayLike) -> Run:
    """Make a run with the user's `dout`. `network` is that of a layer's last forward pass, if there was one."""
    if network is None:
        raise ConvError("backward needs a forward pass first", "Call forward(x), then backward(dout).")
    return Run(network, network.upstream(dout))


def batch_of_images(x: ArrayLike, layout: str = "nchw") -> Array:
    """Return `x` as an array, which must have four axes."""
    array = real_array(x, "x")
    if array.ndim != 4:
        raise ConvError(f"x must have the four axes ({', '.join(layout.upper())}), but its shape is {array.shape}")
    return array


def _bind(kind: str, x: ArrayLike, rank: int | None, settings: dict[str, Any]) -> Network:
    settings = {name: without_torch(value) for name, value in settings.items()}
    array = real_array(x, "x")
    input_settings = {name: settings.pop(name) for name in inputs.SETTINGS if name in settings}
    description = Description(kind, **settings)
    if isinstance(settings.get("kernel"), str):
        description = kernels.with_kernel_name(description, settings["kernel"])
    if rank is None and array.ndim == 3 and kernels.states_three_axes(description):
        input_settings["layout"] = input_settings.get("layout") or "dhw"
    layout, rank = _layout_and_rank(input_settings.get("layout"), array.ndim, rank)

    has_open_order = description.kind == "conv" and description.kernel_layout is None
    if has_open_order and not (description.transposed or description.depthwise) and layout in ("nchw", "chw"):
        description = description.replace(kernel_layout="oihw")
        has_open_order = False
    description.check()
    input = Input(array, **input_settings)._replace(layout=layout)
    if has_open_order and not is_channels_last(layout):
        with suppress(MisfitError):  # Channels first promises PyTorch's order, however odd a window that makes.
            torch_order = usual_orders(description, rank)[0]
            return bind(input, [description.replace(kernel_layout=torch_order)])
    return bind(input, [description])


def _layout_and_rank(user_layout: str | None, ndim: int, required_rank: int | None) -> tuple[str, int]:
    """Return the full name of the layout of an input with `ndim` axes, and the number of the window's axes."""
    layout = layout_name(user_layout or "channels_first")
    rank = window_rank(layout)
    if rank is None:
        usual_rank = min(3, ndim - 2) if ndim > 2 else max(1, ndim)
        rank = required_rank or usual_rank
        layout = Layout(rank, is_channels_last(layout), ndim).name
    if required_rank and rank != required_rank:
        axes = notation.counted(required_rank, "axis")
        raise ConvError(
            f"the layout {layout} does not fit a window with {axes}",
            "Use the function conv or max_pool, which accepts any layout.",
        )
    return layout, rank
