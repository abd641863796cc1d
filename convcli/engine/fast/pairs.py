"""Integers of up to 16 bits, with two channels in each 32-bit cell. The product kernel then does two terms at once."""

import numpy as np

from convcli.engine.arrays import Array, Computed, Readable, memory_order
from convcli.engine.source import Source
from convcli.engine.tiles import Index

PAIR = np.dtype(np.int32)


def of_array(values: Array, axis: int) -> Array:
    """Neighbours along `axis` become one cell. An odd one out is paired with 0."""
    last = np.moveaxis(values, axis, -1)
    if last.shape[-1] % 2 == 0 and last.strides[-1] == last.itemsize:
        return np.moveaxis(np.ascontiguousarray(last, np.int16).view(PAIR), -1, axis)
    first = np.moveaxis(values, axis, 0)
    pairs = first[::2].astype(np.uint16).astype(PAIR)
    pairs[: len(first) // 2] |= np.left_shift(first[1::2], 16, dtype=PAIR, casting="unsafe")
    return np.moveaxis(pairs, 0, axis)


def of_maps(x: Readable) -> Readable:
    images, channels, *sides = x.shape

    def read(index: Index) -> Array:
        return of_array(x[index[0], slice(2 * index[1].start, min(2 * index[1].stop, channels)), *index[2:]], 1)

    return Computed((images, -(-channels // 2), *sides), PAIR, memory_order(x), read)


def of_source(source: Source) -> Source:
    return source._replace(x=of_maps(source.x), dtype=PAIR, fill=of_array(np.full(2, int(source.fill)), 0).item())
