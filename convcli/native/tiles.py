"""What the compiled backends share: reading a tile's input, writing its output, and cutting the work into items.

All of it is done by kernels, so it can be run at once or be recorded in a program.
"""

from collections.abc import Callable, Sequence
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch, Shifted, memory_order
from convcli.engine.backend import Backend, Kernels
from convcli.engine.patches import PaddedInput, PatchCells, block_copies, padding_blocks
from convcli.engine.policy import Unplannable
from convcli.engine.tiles import Tile, Tiling, interleaved, tile_shape
from convcli.engine.workers import CORES
from convcli.geometry import Shape, as_slice, ceil_div
from convcli.native import operations as ops
from convcli.native.elementwise import copy
from convcli.native.llvm import Memory, Value
from convcli.native.operations import Chain, Operations
from convcli.native.program import planner
from convcli.native.tables import cell_strides, check_bounds, is_readable, reach_of

ITEM_BYTES = 2**18
"""What an item of a program reads and writes should stay in its core's own cache."""
_HANDOVER_SECONDS = 7e-7  # Each thread that takes a part of a stage delays its end by about this.
_SPARE_ITEM_SECONDS = 5e-5  # If items are this long, there are two for each core, so that a late core matters less.
_MAX_ITEM_SECONDS = 0.005  # Ctrl-C has to wait for a few items.
_MAX_ITEMS = 256  # Each takes time to plan.
_SPARE_CELLS = 4  # A kernel may read a whole lane of packed integers that starts at the patch's last cell.

# How a kernel finds the cells of an operand: there is only one, one for each channel, or one for each output.
SCALAR, BY_CHANNEL, BY_CELL = range(3)


def as_backend(
    name: str, dtype: np.dtype, kernels: Kernels, max_tile: Shape, worker_bytes: int, channel_unit: int, order: Shape
) -> Backend:
    """Make a backend that runs the kernels on one tile at a time. Its sums have this `dtype` and memory `order`."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, dtype, order) if target is None else target
        flag = np.zeros(1, np.int64)
        kernels.run(tile, scratch, out, (), flag)
        scratch.known_finite = not flag[0]
        if flag[0] and kernels.fallback:
            return kernels.fallback().compute(tile, scratch, out)
        return out

    return Backend(name, dtype, compute, max_tile, worker_bytes, channel_unit, kernels)


def item_count(seconds: float, size: int) -> int:
    """Choose into how many items to cut work that takes one core this long, and touches `size` bytes."""
    for_the_cores = min(CORES, int(sqrt(seconds / _HANDOVER_SECONDS)))
    if seconds > 2 * CORES * _SPARE_ITEM_SECONDS:
        for_the_cores *= 2
    for_the_cache = min(_MAX_ITEMS, ceil_div(size, ITEM_BYTES))
    count = max(1, for_the_cores, for_the_cache, int(seconds / _MAX_ITEM_SECONDS))
    return count if count < CORES else count // CORES * CORES


def by_positions(region: Tile, count: int, min_rows: int = 1) -> Sequence[Tile]:
    """Cut a region into about `count` tiles that each have all its channels."""
    images, channels, *sides = region.shape
    cells = ceil_div(images * prod(sides), count)
    shape = list(tile_shape((images, 1, *sides), cells, least=(1, 1, min_rows if len(sides) > 1 else 1)))
    # Round up along the axis that is cut, so that there are no more tiles than were asked for.
    cut_axis = next((axis for axis in reversed(range(len(shape))) if axis != 1 and shape[axis] < region.shape[axis]), 0)
    shape[cut_axis] = max(shape[cut_axis], ceil_div(cells * shape[cut_axis], prod(shape)))
    return Tiling(region, (shape[0], channels, *shape[2:]))


def read(
    source: PaddedInput,
    tile: Tile,
    cells: PatchCells,
    scratch: Scratch,
    order: Shape | None = None,
    shift: int = 0,
    channel_multiple: int = 0,
) -> Array:
    """Return these padded cells of a tile's images and channels, plus `shift`, in the source's `dtype`.

    The result is a view of the input if that is possible, and if it has the memory `order` that may be asked for. With
    a `channel_multiple`, it is a copy whose pixels have room for such a number of channels, and spare cells at its end.
    """
    x, zero = (source.x.stored, source.x.zero) if isinstance(source.x, Shifted) else (source.x, 0)
    if planner() and not (isinstance(x, np.ndarray) and is_readable(x)):
        raise Unplannable
    planes = tile.slices[:2]
    lengths = x.shape[2:]
    is_inside = all(
        ranges[0][0] >= 0 and ranges[-1][-1] < length for ranges, length in zip(cells, lengths, strict=True)
    )
    is_one_slice = is_inside and all(len(ranges) == 1 for ranges in cells)
    if is_one_slice and x.dtype == source.dtype and shift == zero and not channel_multiple:
        view = x[*planes, *(as_slice(ranges[0]) for ranges in cells)]
        if is_readable(view) and (order is None or has_order(view, order)):
            return view

    images, channels = tile.shape[:2]
    room = ceil_div(channels, channel_multiple) * channel_multiple if channel_multiple else channels
    shape = (images, room, *(sum(map(len, ranges)) for ranges in cells))
    order = order or memory_order(x)
    memory = scratch.array("patch", (prod(shape) + _SPARE_CELLS,), source.dtype)[: prod(shape)]
    patch = memory.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
    if not is_inside and source.mode == "zeros":
        for border in padding_blocks(cells, lengths):
            copy(patch[border], np.array(source.fill + shift, source.dtype))
    adding = [ops.add(np.array(shift - zero, np.int32))] if shift != zero else []
    for target, block in block_copies(cells, lengths, source.mode):
        copy(patch[:, :channels, *target], x[*planes, *block], adding)
    return patch


def is_usable(x: Readable, dtype: np.dtype, order: Shape) -> bool:
    """Tell whether a kernel that wants this type and memory order can read `x` without a copy."""
    return isinstance(x, np.ndarray) and x.dtype == dtype and is_readable(x) and has_order(x, order)


def has_order(array: Array, order: Shape) -> bool:
    """Tell whether the fastest axis of this memory order is contiguous in the array."""
    return array.shape[order[-1]] == 1 or array.strides[order[-1]] == array.itemsize


def write(
    out: Array, operations: Operations, scratch: Scratch, dtype: np.dtype, kernel: Callable[[Array, Epilogue], None]
) -> None:
    """Fill `out` through `kernel(array, epilogue)`, which can write only channels last and sums in `dtype`.

    What the kernel cannot do itself is done while its result is copied from a buffer.
    """
    channels_last = interleaved(out.ndim)
    if has_order(out, channels_last) and is_readable(out) and (epilogue := Epilogue.of(operations, out)):
        kernel(out, epilogue)
        return
    has_cells = any(operand.size > out.shape[1] for operation in operations for operand in operation.operands)
    buffer = scratch.array("channels last", out.shape, dtype if has_cells else out.dtype.type, channels_last)
    if epilogue := None if has_cells else Epilogue.of(operations, buffer):
        kernel(buffer, epilogue)
        copy(out, buffer)
        return
    buffer = scratch.array("channels last", out.shape, dtype, channels_last)
    kernel(buffer, NO_EPILOGUE)
    copy(out, buffer, operations, dtype)


class Epilogue(NamedTuple):
    """Operations in the form that a kernel with channels last takes: a constant, and two lists of arrays."""

    form: EpilogueForm
    operands: list[Array]
    tables: list[Array]

    @classmethod
    def of(cls, operations: Operations, out: Array) -> Epilogue | None:
        """Return None if an operand lies in memory in a way that the kernels cannot follow."""
        chain, operands, tables = Chain.split(operations)
        kinds = []
        for operand in operands:
            steps = [(size, step) for size, step in zip(operand.shape, cell_strides(operand), strict=True) if size > 1]
            if all(step == 0 for _, step in steps):
                kinds.append(SCALAR)
            elif steps == [(out.shape[1], 1)] and operand.shape[1] > 1:
                kinds.append(BY_CHANNEL)
                check_bounds(operand, reach_of(out.shape[1]))
            elif operand.shape == out.shape and cell_strides(operand) == cell_strides(out):
                kinds.append(BY_CELL)  # The kernel reads it wherever it writes `out`, which is checked.
            else:
                return None
        return cls(EpilogueForm(chain, tuple(kinds)), operands, tables)


class EpilogueForm(NamedTuple):
    chain: Chain
    kinds: tuple[int, ...]

    def store(
        self,
        out: Memory,
        arrays: tuple[list[Memory], list[Memory]],
        sums: Sequence[Value],
        channel: Value,
        places: Sequence[Value],
        mask: Value | None,
    ) -> None:
        """Emit the code that finishes and stores sums which all start at one channel. `places` are offsets in `out`."""
        operands, tables = arrays
        shared = {
            number: operand.splat() if kind == SCALAR else operand.load(channel, mask)
            for number, (operand, kind) in enumerate(zip(operands, self.kinds, strict=True))
            if kind != BY_CELL
        }
        for value, place in zip(sums, places, strict=True):
            loaded = [shared.get(number) or operand.load(place, mask) for number, operand in enumerate(operands)]
            out.store(place, self.chain.apply(value, loaded, tables), mask)


NO_EPILOGUE = Epilogue(EpilogueForm(Chain(()), ()), [], [])
