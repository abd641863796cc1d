"""The tables that lead the kernel of stencil.py down a plane and along its lines."""

from functools import lru_cache

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.compiled.tables import Reach, Table
from convcli.geometry import Axis, runs


@lru_cache(16)
def vectors_of(
    width: int, pixel: int, stride: int, lanes: int, at_once: int, taps: int
) -> tuple[Table, tuple[int, ...], Array]:
    """The table of a line's vectors, the cells that their lanes take, and the channels that they start with.

    Weights of `taps` vectors follow each other for each such channel.
    """
    picks: tuple[int, ...] = ()
    if stride == 1 and not (taps and pixel >= lanes):
        targets = np.arange(0, width * pixel, lanes)
        sources, counts = targets, width * pixel - targets
    elif 2 * pixel > lanes:  # A vector lies within one pixel.
        places, channels = np.divmod(np.arange(width * -(-pixel // lanes)), -(-pixel // lanes))
        channels *= lanes
        sources, targets, counts = places * stride * pixel + channels, places * pixel + channels, pixel - channels
    else:
        pixels = max(1, min(lanes // pixel, 4 * lanes // (pixel * stride)))
        picks = tuple(lane // pixel % pixels * stride * pixel + lane % pixel for lane in range(lanes))
        targets = np.arange(0, width * pixel, pixels * pixel)
        sources, counts = targets * stride, np.minimum(pixels * pixel, width * pixel - targets)
    starts, numbers = np.unique(targets % pixel, return_inverse=True)
    # The channels repeat with some period. A block takes vectors that lie a period apart, so that they share weights.
    period = len(starts) if taps else 1
    columns = (sources, targets, counts, numbers * taps * lanes)
    padded = (np.pad(each, (0, -len(targets) % (at_once * period))) for each in columns)
    return Table(*(each.reshape(-1, at_once, period).swapaxes(1, 2).ravel() for each in padded)), picks, starts


@lru_cache(32)
def lines_of(axis: Axis, outputs: range, mode: str, step: int, slots: int, pitch: int) -> Table:
    """For each line under the windows: its place in the ring and in the input, and whether it is constant padding."""
    cells = axis.cells(outputs)
    sources = np.full(len(cells), -1)
    for target, source in runs((cells,), axis.length, mode):
        shown = range(axis.length)[source]
        sources[target] = np.arange(shown.start, shown.stop, shown.step)
    return Table(np.arange(len(cells)) % slots * pitch, np.maximum(sources, 0) * step, sources < 0)


@lru_cache(32)
def runs_of(axis: Axis, outputs: range, mode: str, pixel: int) -> tuple[Table, Reach, Reach]:
    """A line's unbroken stretches, as (target, source, length); what they read; and the ends of what they fill."""
    found = []
    for target, source in runs((axis.cells(outputs),), axis.length, mode):
        places, shown = range(target.start, target.stop), range(axis.length)[source]
        if shown.step == 1 and len(shown) == len(places):
            found.append((places[0], shown[0], len(places)))
        else:
            found += [(place, shown[number % len(shown)], 1) for number, place in enumerate(places)]
    targets, sources, lengths = np.array(found, np.int64).reshape(-1, 3).T * pixel
    filled = (int(targets.min()), int((targets + lengths).max())) if found else (0, 0)
    return Table(targets, sources, lengths), (0, int((sources + lengths).max(initial=1)) - 1), filled
