"""`Model`, which makes a .tflite or .onnx file callable like a function."""

from math import prod
from os import PathLike
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli.api.checking import ActualValues, require_match
from convcli.api.running import working
from convcli.engine.arrays import Array, Scratch, empty_in_order
from convcli.engine.backend import Program
from convcli.engine.blas import with_single_threaded_blas
from convcli.engine.tiles import interleaved
from convcli.geometry import Shape
from convcli.layers.dtypes import real_array
from convcli.models import ModelFile
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.network.run import Run

_MAX_CACHED_SHAPES = 4
_MAX_REPLAY_BYTES = 2**25


class Model:
    """`Model("net.tflite")(x)` gives the last layer's output, or that of layer `until`.

    `runtime` picks the rounding of integer layers. The further keywords are the input's, such as `layout` and `scale`.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        runtime: str | None = None,
        until: int | None = None,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        with working(threads):
            self._file = ModelFile(path)
        self.runtime = runtime
        self.until = until
        self.threads = threads
        self._input = Input(np.zeros(0), **settings)
        self._networks: dict[Shape, tuple[Network, Replay | None]] = {}

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied model holds the file's contents, and binds its layers again when it is called."""
        return vars(self) | {"_networks": {}}

    def __call__(self, x: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        with working(self.threads):
            return with_single_threaded_blas(lambda: self._run(x, check, tolerance))

    def _run(self, x: ArrayLike, check: ActualValues | None, tolerance: dict[str, float]) -> Array:
        input = self._file.fitted(self._input._replace(array=real_array(x, "x")))
        cached, replay = self._cached_network(input)
        if replay and check is None and not tolerance and replay.lock.acquire(blocking=False):
            try:
                return replay(input.array)
            finally:
                replay.lock.release()
        input = _with_channels_together(input, self._file)
        run = Run(Network(input, cached.layout, cached.descriptions, numbered=True, like=cached))
        out = run.compute()
        require_match(run, check, **tolerance)
        return out

    def _cached_network(self, input: Input) -> tuple[Network, Replay | None]:
        """The layers stay bound, with their weights packed, for the next input of this shape."""
        shape = input.array.shape
        entry = self._networks.get(shape)
        if entry is None:
            entry = self._bind(input)
            if len(self._networks) >= _MAX_CACHED_SHAPES:
                self._networks.clear()
            self._networks[shape] = entry
        return entry

    def _bind(self, input: Input) -> tuple[Network, Replay | None]:
        """Bind the model to zeros of the input's shape and type, so that the caller's array is not kept alive."""
        shape = input.array.shape
        contents = self._file.read(shape, self.runtime, self.until)
        descriptions = contents.descriptions()
        contents.require_one_output()
        blank = input._replace(array=np.broadcast_to(input.array.dtype.type(0), shape))
        network = self._file.network(blank, descriptions)
        for layer in network.layers:
            layer.cache = {}
        if not Replay.suits(network):
            return network, None
        return network, Replay(network.on(_with_channels_together(blank, self._file).array))


def _with_channels_together(input: Input, file: ModelFile) -> Input:
    """Copy the input so that its channels lie last in memory. Every layer keeps that order, which is the fastest."""
    x = file.layout.to_engine(input.array)
    moved = empty_in_order(x.shape, x.dtype, interleaved(x.ndim))
    moved[...] = x
    return input._replace(array=file.layout.from_engine(moved))


class Replay:
    """A small model's work, planned once on arrays that are kept. Planning it anew would take longer than doing it."""

    def __init__(self, network: Network) -> None:
        """The replay takes over the network's input array, and overwrites it in each call."""
        self.lock = Lock()
        self._network = network
        self._scratch = Scratch()
        self._out = np.empty(network.output_shape, network.output.dtype)
        self._programs: list[tuple[int, Program]] = []
        out = network.output_layout.to_engine(self._out)
        self._seen = network.forward(out, execute=lambda number, program: self._programs.append((number, program))).seen

    @staticmethod
    def suits(network: Network) -> bool:
        """Tell whether one plan serves every input, and whether the tensors are small enough to keep."""
        array = network.input.array
        if array.dtype.kind != "f" and array.itemsize > 2:  # The values of wide integers set the layers' types.
            return False
        return sum(prod(info.shape) * info.dtype.itemsize for info in network.infos) <= _MAX_REPLAY_BYTES

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Array:
        """Compute the model's output for `x`. The caller must hold the `lock`."""
        self._network.input.array[...] = x
        for number, program in self._programs:
            self._seen[number].clear()
            with self._network.graph.about(number):
                if len(program.tiles) == 1:
                    program.work(program.tiles[0], self._scratch)
                else:
                    program.run()
        return self._out.copy()
