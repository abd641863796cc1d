"""The FFT down the columns of a tile, the product with a kernel's spectrum, and the way back.

NumPy would gather each column on its own. Here a strip of columns, one vector wide, does all three in the first cache.
The spectrum stays in the bit-reversed order that the butterflies leave it in, and the way back undoes that.
"""

from functools import lru_cache

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel, lanes_of
from convcli.engine.compiled.tables import Table, grid, inside, run_of, steps

_FLOAT64 = np.dtype(np.float64)


def prepared(spectra: Array) -> Array:
    """(kernels, height, columns) complex numbers, in the butterflies' order and with the inverse's scale."""
    order = np.zeros(1, int)
    while len(order) < spectra.shape[1]:
        order = np.concatenate([2 * order, 2 * order + 1])
    return np.ascontiguousarray(spectra[:, order] / len(order))


def filter_columns(planes: Array, spectra: Array, scratch: Scratch) -> None:
    """`planes` is (N, C, height, columns), and its height a power of two. There is one spectrum, or one per channel."""
    lanes, cells = lanes_of(_FLOAT64), planes.view(_FLOAT64)
    factors = np.broadcast_to(spectra, planes.shape).view(_FLOAT64)
    height, width = cells.shape[2:]
    places = grid(cells.shape[:2], steps(cells)[:2], steps(factors)[:2])
    _filter_columns(
        _FLOAT64,
        inside(cells, places.reaches[0], run_of(height * width)),
        inside(factors, places.reaches[1], run_of(height * width)),
        scratch.array("strip", (height, lanes), _FLOAT64),
        *_turns(height, lanes),
        places,
        height,
        width,
    )


@lru_cache(16)
def _turns(height: int, lanes: int) -> tuple[Array, Array, Table]:
    """The roots of unity as pairs of vectors, the signs of a product with i, and each stage's span and step."""
    angles, signs = -2 * np.pi * np.arange(height // 2 + 1) / height, np.tile([-1.0, 1.0], lanes // 2)
    roots = np.stack([np.outer(np.cos(angles), np.ones(lanes)), np.outer(np.sin(angles), signs)], 1)
    spans = height >> np.arange(1, height.bit_length())
    return roots, signs, Table(spans * lanes, height // spans)


@kernel
def _filter_columns(
    code: Code,
    cells: Memory,
    factors: Memory,
    strip: Memory,
    roots: Memory,
    signs: Memory,
    stages: Rows,
    planes: Rows,
    height: Value,
    width: Value,
) -> None:
    lanes = code.lanes
    for cells_at, factors_at in planes:
        for left in code.loop(0, width, lanes):
            column, own = cells + (cells_at + left), factors + (factors_at + left)
            for (mask,) in code.masks(width - left):
                for row in code.loop(0, height):
                    strip.store(row * lanes, column.vector(row * width, mask))
                for number in code.loop(0, stages.count):
                    _stage(code, strip, height, roots, stages.row(number), is_forward=True)
                for row in code.loop(0, height):
                    value, factor = strip.vector(row * lanes), own.vector(row * width, mask)
                    real, imaginary = (factor.pick([lane & ~1 | part for lane in range(lanes)]) for part in (0, 1))
                    strip.store(
                        row * lanes, (value * real).plus_product(_swapped(code, value), imaginary * signs.vector())
                    )
                for number in code.loop(0, stages.count):
                    _stage(code, strip, height, roots, stages.row(stages.count - number - 1), is_forward=False)
                for row in code.loop(0, height):
                    column.store(row * width, strip.vector(row * lanes), mask)


def _stage(code: Code, strip: Memory, height: Value, roots: Memory, stage: list[Value], is_forward: bool) -> None:
    span, step = stage
    for first in code.loop(0, span, code.lanes):
        cosine, sine = roots.vector(first * step), roots.vector(first * step + code.lanes)
        for at in code.loop(first, height * code.lanes, span * 2):
            a, b = strip.vector(at), strip.vector(at + span)
            if is_forward:
                a, b = a + b, ((a - b) * cosine).plus_product(_swapped(code, a - b), sine)
            else:
                turned = b * cosine - _swapped(code, b) * sine
                a, b = a + turned, a - turned
            strip.store(at, a)
            strip.store(at + span, b)


def _swapped(code: Code, numbers: Value) -> Value:
    """Each real part changes places with its imaginary part."""
    return numbers.pick([lane ^ 1 for lane in range(code.lanes)])
