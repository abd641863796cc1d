"""Random windows and arrays for the property tests."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from convcli.api.cache import ProgramCache
from convcli.api.running import gradients, one_layer
from convcli.engine.tiles import Tile
from convcli.layers.activations import ACTIVATIONS
from convcli.network.run import Run

ACTIVATION_NAMES = [name.replace("threshold", "threshold(0.3, -2)") for name in ACTIVATIONS]
MODES = ["zeros", "edge", "reflect", "symmetric", "wrap"]
TILE_SIZES = {
    "convcli.engine.tiles._TILE_BYTES": (300, 300),
    "convcli.engine.convolution._TRANSPOSED_TILE_BYTES": 100,
    "convcli.native.gemm._TILE_BYTES": 3000,
    "convcli.native.depthwise._TILE_BYTES": 2000,
    "convcli.native.median._TILE_BYTES": 100,
    "convcli.native.stencil._TILE_BYTES": 20000,
    "convcli.native.stencil._RING_BYTES": 4000,
    "convcli.native.fft._LENGTH": 96,
    "convcli.native.fft._MOST_TAPS": 20,
    "convcli.engine.patches._TILE_CELLS": 30,
    "convcli.engine.pooling._PATCH_BYTES": 100,
    "convcli.engine.pooling._BACKWARD_CELLS": 100,
    "convcli.engine.pooling._MOST_TAPS": 4,
    "convcli.layers.epilogue._REQUANTIZED_AT_ONCE": 7,
    "convcli.layers.layer._HELD_GRADIENT_BYTES": 0,
}

randoms = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from(["channels_first", "channels_last"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def each(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def windows(draw, most_pad=5):
    """An input's sides, a window's size that fits them, and the window's arguments for the reference."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    most_pad, most_dilation, room = (most_pad, 5, 6) if rank < 3 else (2, 2, 2)
    size, dilation = draw(each(rank, 1, 3)), draw(each(rank, 1, 1) | each(rank, 1, most_dilation))
    pad = draw(st.just(((0, 0),) * rank) | st.tuples(*[pairs(0, most_pad)] * rank))
    least = [max(1, (size[a] - 1) * dilation[a] + 1 - sum(pad[a])) for a in range(rank)]
    lengths = tuple(low + draw(st.integers(0, room)) for low in least)
    stride = draw(each(rank, 1, 1) | each(rank, 1, 3) | each(rank, 1, 7))
    return lengths, size, {"stride": stride, "dilation": dilation, "pad": pad, "mode": draw(st.sampled_from(MODES))}


def our_settings(window, value=None):
    """The reference's arguments as our keywords."""
    return {"pad_mode" if name == "mode" else name: each for name, each in window.items()} | {"pad_value": value}


def torch_order(rank, letters="oi"):
    return letters + "dhw"[3 - rank :]


def to_layout(x, layout):
    return x if layout == "channels_first" else np.ascontiguousarray(np.moveaxis(x, 1, -1))


def from_layout(x, layout):
    return x if layout == "channels_first" else np.moveaxis(x, -1, 1)


def network_of(kind, x, layout="channels_first", **settings):
    return one_layer(kind, to_layout(x, layout), None, layout=layout, **settings)


def backend_name_of(x, layout="channels_first", kind="conv", **settings):
    network = network_of(kind, x, layout, **settings)
    return network.layers[0].backend([network.x], Tile.whole(network.output.shape)).name


def forward(network):
    """As (N, C, ...)."""
    return network.output_layout.to_engine(Run(network).compute())


def backward(network, dout):
    """dx, dW and db. `dout` and dx are (N, C, ...)."""
    dx, found = gradients(network, network.output_layout.from_engine(dout))
    return network.layout.to_engine(dx), found.dW, found.db


@contextmanager
def always_compiled():
    with mock.patch.multiple("convcli.engine.policy", _FUNCTIONS_FROM=0, _COMMANDS_FROM=0):
        yield


@contextmanager
def fresh_programs():
    """Inside this block, every call is planned anew."""
    with mock.patch("convcli.api.running._programs", ProgramCache(max_entries=64)):
        yield


@contextmanager
def without_programs():
    """Run tiles from Python, as a command does when planning would not pay."""
    with fresh_programs(), mock.patch("convcli.network.planning.plan", return_value=None):
        yield


@contextmanager
def tiny_tiles(wanted=True):
    """Run tiles from Python, and put their boundaries inside arrays that are small enough for the reference."""
    with ExitStack() as patches:
        if wanted:
            patches.enter_context(without_programs())
            for name, size in TILE_SIZES.items():
                patches.enter_context(mock.patch(name, size))
        yield
