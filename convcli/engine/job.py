"""What the engine is asked to do, and the one loop that fills an output tile by tile."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, copy_into, memory_order
from convcli.engine.source import Source
from convcli.engine.tiles import PLANAR, Tile, Tiling, block
from convcli.geometry import Shape

# Turns a tile's values into what is stored. It may overwrite them.
Finish = Callable[[Array, Tile], Array]


class ConvJob(NamedTuple):
    source: Source
    weights: Array
    """(FN, C / groups, FH, FW), in the source's type."""
    groups: int = 1
    exact: bool = False
    """Input and weights are whole numbers, and the source's type holds every sum of them."""
    whole_channels: bool = False
    """What follows mixes channels, so no tile may split them."""

    @property
    def output_shape(self) -> Shape:
        return self.source.x.shape[0], len(self.weights), *self.source.plan.outputs

    def distinct_kernels(self) -> Array:
        """For one filter per channel: (C, FH, FW), or (1, FH, FW) if all are the same."""
        kernels = self.weights[:, 0]
        is_shared = kernels.strides[0] == 0 or (kernels == kernels[0]).all()
        return np.ascontiguousarray(kernels[:1] if is_shared else kernels)

    def line_order(self, kernels: Array) -> Shape:
        """With one kernel for all channels, interleaved pixels are simply a wider row."""
        return memory_order(self.source.x) if len(kernels) == 1 else PLANAR

    @property
    def least_tile(self) -> Shape:
        return 1, len(self.weights) if self.whole_channels else 1, 1, 1


class Path(Protocol):
    """One way to compute a tile of outputs."""

    name: str
    dtype: np.dtype
    worker_bytes: int

    def tiles(self, region: Tile) -> Tiling: ...

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        """The tile's values: `target` itself where that saves a copy, or else a scratch array."""


def fill(out: Array, region: Tile, path: Path, finish: Finish | None = None) -> None:
    """Compute `region` of the output into `out`."""

    def work(tile: Tile, scratch: Scratch) -> None:
        target = out[tile.within(region)]
        values = path.compute(tile, scratch, target if target.dtype == path.dtype else None)
        if finish:
            values = finish(values, tile)
        if values is not target:
            copy_into(target, values)

    workers.run(path.tiles(region), work, worker_bytes=path.worker_bytes)


class Copy:
    """The path of no layer at all: the input's own values."""

    name = "copy"
    worker_bytes = 2**22

    def __init__(self, x: Readable) -> None:
        self.x, self.dtype = x, x.dtype

    def tiles(self, region: Tile) -> Tiling:
        return Tiling(region, block(region.shape, 2**17, memory_order(self.x), (1, len(region.channels), 1, 1)))

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = scratch.array("out", tile.shape, self.dtype, memory_order(self.x)) if target is None else target
        copy_into(values, self.x[tile.slices])
        return values
