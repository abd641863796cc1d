"""A small model's work, planned once on arrays that are kept. Planning it anew would take longer than doing it."""

from math import prod
from threading import Lock

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.path import Filling
from convcli.network import Network

_MOST_KEPT_BYTES = 2**25


class Replay:
    def __init__(self, network: Network) -> None:
        """It takes over the network's input array."""
        self._network, self._scratch, self.lock = network, Scratch(), Lock()
        self._out = np.empty(network.output_shape, network.output.dtype)
        self._fillings: list[tuple[int, Filling]] = []
        out = network.output_layout.to_engine(self._out)
        self._seen = network.forward(out, do=lambda number, filling: self._fillings.append((number, filling))).seen

    @staticmethod
    def suits(network: Network) -> bool:
        array = network.input.array
        if array.dtype.kind != "f" and array.itemsize > 2:  # The values of wide integers set the layers' types.
            return False
        return sum(prod(info.shape) * info.dtype.itemsize for info in network.infos) <= _MOST_KEPT_BYTES

    @np.errstate(all="ignore")
    def __call__(self, x: Array) -> Array:
        """For whoever holds the `lock`."""
        self._network.input.array[...] = x
        for number, filling in self._fillings:
            self._seen[number].clear()
            with self._network.about(number):
                if len(filling.tiles) == 1:
                    filling.work(filling.tiles[0], self._scratch)
                else:
                    filling.run()
        return self._out.copy()
