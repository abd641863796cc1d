"""Random windows and arrays for the property tests."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from convcli import notation

MODES = ["zeros", "edge", "reflect", "symmetric", "wrap"]
TILE_SIZES = {
    "convcli.engine.tiles._TILE_BYTES": (300, 300),
    "convcli.engine.paths.separable._TILE_BYTES": 20000,
    "convcli.engine.paths.spectral._LENGTH": 96,
    "convcli.engine.paths.spectral._MOST_TAPS": 20,
    "convcli.engine.unfold._TILE_CELLS": 30,
    "convcli.engine.pooling._PATCH_BYTES": 100,
    "convcli.engine.pooling._MOST_TAPS": 2,
}

randoms = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from(["nchw", "nhwc"])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def windows(draw, most_pad=5):
    """An input's (H, W), a window's size that fits it, and the window's arguments for the reference."""
    size, dilation = draw(pairs(1, 3)), draw(st.just((1, 1)) | pairs(1, 5))
    pad = draw(st.just(((0, 0), (0, 0))) | st.tuples(pairs(0, most_pad), pairs(0, most_pad)))
    least = [max(1, (size[a] - 1) * dilation[a] + 1 - sum(pad[a])) for a in (0, 1)]
    lengths = tuple(low + draw(st.integers(0, 6)) for low in least)
    stride = draw(st.just((1, 1)) | pairs(1, 3) | pairs(1, 7))
    return lengths, size, {"stride": stride, "dilation": dilation, "pad": pad, "mode": draw(st.sampled_from(MODES))}


def our_window(window, value=None):
    return notation.window(
        window["stride"], window["pad"], window["dilation"], window["mode"], value, window.get("ceil")
    )


def to_layout(x, layout):
    return x if layout == "nchw" else np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def from_layout(x, layout):
    return x if layout == "nchw" else x.transpose(0, 3, 1, 2)


@contextmanager
def tiny_tiles(wanted=True):
    """Put tile boundaries inside arrays that are small enough for the reference."""
    with ExitStack() as patches:
        for name, size in TILE_SIZES.items() if wanted else ():
            patches.enter_context(mock.patch(name, size))
        yield
