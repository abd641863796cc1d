"""Turning Python's arguments into a network of one layer, which is then run just as the commands run theirs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import forks, notation
from convcli.api import cache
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
_programs = cache.ProgramCache(max_entries=64)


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
    entry = _cached(kind, x, rank, settings)
    if entry is None or not isinstance(x, np.ndarray):
        return _bind(kind, x, rank, settings)
    return entry.network_on(x, *(settings[name] for name in entry.weight_names))


def one_layer_output(kind: str, x: Any, rank: int | None, settings: dict[str, Any]) -> Array:
    """Compute the output of `one_layer`. A call that has been planned runs its program, with no network around it."""
    threads = settings.pop("threads", None)
    entry = _programs.find(cache.key_of((kind, rank), x, settings))
    if entry and entry.planned:
        weights = [settings[name] for name in entry.weight_names]
        out = forks.holding_off(entry.planned.output, x, weights, thread_count(threads))
        if out is not None:
            return out
    with working(threads):
        network = one_layer(kind, x, rank, **settings)
        if entry:  # Its program has just given up, if it has one.
            network.program = None
        return Run(network).compute()


def thread_count(threads: int | None) -> int:
    """Check the user's number of threads, or choose one."""
    return workers.available_threads() if threads is None else notation.count(threads, "threads")


def _cached(kind: str, x: Any, rank: int | None, settings: dict[str, Any]) -> cache.Entry | None:
    """Return the cache's entry for a call, and make it if this is the first."""
    key = cache.key_of((kind, rank), x, settings)
    if key is None:
        return None
    if entry := _programs.find(key):
        return entry
    weights = {name: settings[name] for name in cache.variable_weights(x, settings)}
    # The caller may change an array later, so the entry has its own copy of those that it keeps.
    copies = {
        name: value.copy() for name, value in settings.items() if name not in weights and isinstance(value, np.ndarray)
    }
    return _programs.add(key, _bind(kind, x, rank, settings | copies), x, **weights)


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
