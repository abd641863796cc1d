"""Turning a network into a `Program`, so that no Python runs between its layers.

A layer with a window becomes a stage of tiles. Its epilogue is done while its sums are in registers, and so is each
cell-by-cell layer that alone reads it: a batch norm, an activation or a residual add. A layer that has no kernel
becomes a stage in Python. Between layers, tensors lie with their channels last.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convcli.engine import policy, workers
from convcli.engine.arrays import Array, Readable, Scratch, empty_in_order, extent, in_memory
from convcli.engine.backend import Backend
from convcli.engine.policy import Unplannable
from convcli.engine.tiles import Tile, interleaved
from convcli.geometry import Shape
from convcli.layers.layer import Layer, forward
from convcli.native import operations as ops
from convcli.native import softmax, tiles
from convcli.native.elementwise import copy
from convcli.native.operations import Operation, Operations
from convcli.native.program import Planner, Program
from convcli.native.tables import is_readable
from convcli.network import fusing
from convcli.network.network import Network

_MAX_TENSOR_BYTES = 2**28  # Larger work streams through Python a tile at a time.
_CHUNK_BYTES = 2**21  # A batch goes through a network a few images at a time, so that its tensors stay in the cache.
_SECONDS_PER_BYTE = 5e-11


class PlannedNetwork(NamedTuple):
    """A network's program, for inputs of one shape, type and order in memory."""

    program: Program
    network: Network
    backends: dict[int, str]
    images_at_once: int | None
    """If the program takes only a part of the batch, the number of images in that part."""
    output_shape: Shape
    output_dtype: np.dtype

    def output(self, x: Array, weights: Sequence[Array], threads: int) -> Array | None:
        """Return a new array with the output, in the user's layout, or None as `run_into` does."""
        out = in_memory(self.output_shape, self.output_dtype)
        return None if self.run_into(out, x, weights, threads) is None else out

    def run_into(self, out: Array, x: Array, weights: Sequence[Array], threads: int) -> dict[int, str] | None:
        """Fill a contiguous `out`, and return the `backends`.

        None means that a value may have overflowed. Only the tiles in Python can avoid that, or say where it happened.
        """
        if self.images_at_once is None:
            is_right = self.program.run((x, out, *weights), threads) or _cannot_overflow(self.network.on(x, *weights))
        else:
            is_right = self._run_in_chunks(out, x, self.images_at_once, threads)
        return self.backends if is_right else None

    def _run_in_chunks(self, out: Array, x: Array, step: int, threads: int) -> bool:
        progress = workers.progress()
        with workers.using(threads):  # Progress counts images, and not the stages of each chunk.
            for first in range(0, len(x), step):
                if not self.program.run((x[first : first + step], out[first : first + step]), threads):
                    return False
                if progress:
                    progress(first + step, len(x))
        return True


def plan(network: Network, x: Array, kernel: Array | None = None, bias: Array | None = None) -> PlannedNetwork | None:
    """Plan a network for arrays that lie in memory as these do, or return None if it cannot be a program.

    A network of one layer may be given a `kernel` and a `bias` in each run. All other weights must never change.
    """
    largest = max(prod(info.shape) * info.dtype.itemsize for info in network.infos)
    images_at_once = _images_at_once(network, largest)
    part = images_at_once / network.x.shape[0] if images_at_once else 1
    if len(network.graph.inputs) > 1 or not network.layers or largest * part > _MAX_TENSOR_BYTES:
        return None
    planner = Planner()

    def variable(like: Array) -> Array:
        return planner.variable(like.shape, like.strides, like.dtype)

    try:
        with planner.recording(), policy.following(policy.current()._replace(plans=True)), np.errstate(all="ignore"):
            placeholder = variable(x[:images_at_once])
            out_shape = (images_at_once, *network.output_shape[1:]) if images_at_once else network.output_shape
            out = planner.variable(out_shape, None, network.output.dtype)
            weights = [None if array is None else variable(array) for array in (kernel, bias)]
            lowering = _Lowering(planner, network.on(placeholder, *weights), network.output_layout.to_engine(out))
            lowering.record_all(has_variable_weights=kernel is not None)
        program = planner.finish()
    except Unplannable:
        return None
    return PlannedNetwork(
        program, network, lowering.backends, images_at_once, network.output_shape, network.output.dtype
    )


def _cannot_overflow(network: Network) -> bool:
    """Tell whether a lone layer's sums can be NaN or infinite only where its input is, as with missing data."""
    layer, *others = network.layers
    if others or layer.input.dtype.kind != "f" or layer.types.result.kind != "f":
        return False
    kernels = layer.parameters.kernels
    largest_weight = 1 if kernels is None else float(np.abs(kernels).max())
    largest_input = max(map(abs, (*extent(network.input.array), layer.padding.value or 0)))
    return layer.reduction.length * largest_weight * largest_input < float(np.finfo(layer.types.work).max) / 2


def _images_at_once(network: Network, largest_bytes: int) -> int | None:
    """Return how many images to compute together, or None for all of them. It divides the size of the batch."""
    images = network.x.shape[0]
    has_batch_axis = network.layout.axes[0] == network.output_layout.axes[0] == "n"
    if len(network.layers) < 2 or not has_batch_axis or not all(map(fusing.keeps_images_apart, network.layers)):
        return None
    most = max(1, _CHUNK_BYTES * images // largest_bytes)
    return None if most >= images else max(count for count in range(1, most + 1) if images % count == 0)


class _Lowering:
    """It records a network's layers, one after another."""

    def __init__(self, planner: Planner, network: Network, out: Array) -> None:
        if not isinstance(network.x, np.ndarray) or not is_readable(network.x) or network.input.bgr:
            raise Unplannable
        self.planner = planner
        self.network = network
        self.out = out
        self.tensors: dict[int, Array] = {0: network.x}
        self.backends: dict[int, str] = {}
        self._readers = Counter(source for sources in network.sources for source in sources)

    def record_all(self, has_variable_weights: bool) -> None:
        for number, layer in enumerate(self.network.layers, 1):
            if number in self.backends:  # It was fused into an earlier layer.
                continue
            xs = [self.tensors[source] for source in self.network.sources[number - 1]]
            try:
                self._in_kernels(number, layer, xs)
            except Unplannable:
                # Python can neither read weights that are placeholders, nor gain from a plan for a lone layer.
                if has_variable_weights or len(self.network.layers) == 1:
                    raise
                out = self.tensors[number] = self._output_of(number)
                self.planner.in_python(partial(_in_python, self.network.graph.about, number, layer), [out, *xs])
                self.backends[number] = "NumPy"

    def _in_kernels(self, number: int, layer: Layer, xs: list[Array]) -> None:
        if not all(step.is_plannable for step in layer.steps) or not all(map(is_readable, xs)):
            raise Unplannable
        if layer.reduction.has_window:
            self._with_window(number, layer, xs)
        elif parts := fusing.of_softmax(layer):
            out = self._output_of(number)
            self.planner.stage([parts], lambda parts, scratch: softmax.of_rows(out, xs[0], *parts), 0)
            self._finish(number, [], out, "cell by cell")
        elif own := fusing.as_operations(layer, 0, xs[1:]):
            fused, more = self._fusable_after(number)
            out = self._output_of([number, *fused][-1])
            self._copy(out, xs[0], [*own, *more])
            self._finish(number, fused, out, "cell by cell")
        else:
            out = self._output_of(number)
            moves = layer.moves(xs, out) if fusing.only_moves(layer) else None
            if moves is None:
                raise Unplannable
            for target, values in moves:
                self._copy(target, values, [])
            self._finish(number, [], out, "cell by cell")

    def _with_window(self, number: int, layer: Layer, xs: list[Array]) -> None:
        inputs: list[Readable] = list(xs)
        backend = layer.backend(inputs, Tile.whole(self._shape_of(number)))
        operations = fusing.of_epilogue(layer, backend.dtype, self.planner.retry)
        if operations is None or backend.kernels is None:
            raise Unplannable
        # Fused layers work in the type of the sums, so that must be the type of any floats that they read.
        changes_type = layer.output.dtype.kind == "f" and layer.output.dtype != backend.dtype
        fused, more = ([], []) if changes_type else self._fusable_after(number)
        out = self._output_of([number, *fused][-1])
        self._record_backend(backend, out, [*operations, *more])
        self._finish(number, fused, out, backend.name)

    def _record_backend(self, backend: Backend, out: Array, operations: Operations) -> None:
        kernels = backend.kernels
        assert kernels
        flag = self.planner.retry if kernels.flag is None else kernels.flag

        def work(tile: Tile, scratch: Scratch) -> None:
            kernels.run(tile, scratch, out[tile.slices], ops.under(operations, tile), flag)

        self.planner.stage(kernels.items(), work, kernels.seconds)
        if kernels.fallback:
            with self.planner.only_if(flag):
                self._record_backend(kernels.fallback(), out, operations)

    def _copy(self, target: Array, values: Array, operations: Operations) -> None:
        seconds = target.nbytes * _SECONDS_PER_BYTE * (1 + len(operations))
        dtype = np.result_type(values.dtype, np.float32) if values.dtype.kind == "f" else None

        def work(tile: Tile, scratch: Scratch) -> None:
            copy(target[tile.slices], ops.part_under(values, tile), ops.under(operations, tile), dtype)

        self.planner.stage(tiles.by_positions(Tile.whole(target.shape), tiles.item_count(seconds, 0)), work, seconds)

    def _fusable_after(self, number: int) -> tuple[list[int], list[Operation]]:
        """Return the layers that can be applied to this one's output before it is stored, and their operations."""
        network = self.network
        fused: list[int] = []
        operations: list[Operation] = []
        while self._readers[number] == 1 and number not in network.graph.outputs and number != network.graph.last:
            reader = next(reader for reader, sources in enumerate(network.sources, 1) if number in sources)
            sources = network.sources[reader - 1]
            others = [self.tensors[source] for source in sources if source in self.tensors]
            if len(others) < len(sources) - 1 or network.infos[reader].shape != network.infos[number].shape:
                break
            more = fusing.as_operations(network.layers[reader - 1], sources.index(number), others)
            if not more:
                break
            fused.append(reader)
            operations += more
            number = reader
        return fused, operations

    def _finish(self, number: int, fused: list[int], out: Array, backend_name: str) -> None:
        self.tensors[[number, *fused][-1]] = out
        self.backends |= {number: backend_name} | dict.fromkeys(fused, "cell by cell")

    def _shape_of(self, number: int) -> Shape:
        images, *others = self.network.infos[number].shape
        is_chunk = self.network.x.shape[0] < self.network.infos[0].shape[0]
        return self.network.x.shape[0] if is_chunk else images, *others

    def _output_of(self, number: int) -> Array:
        if number == self.network.graph.last:
            return self.out
        shape = self._shape_of(number)
        if len(shape) < 2:
            raise Unplannable
        return empty_in_order(shape, self.network.infos[number].dtype, interleaved(len(shape)), self.planner.empty)


def _in_python(about: Callable[[int], Any], number: int, layer: Layer, out: Array, *xs: Array) -> None:
    with about(number):
        forward(layer, list(xs), out, Tile.whole(out.shape))
