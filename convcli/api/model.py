"""`Model`, which makes a .tflite or .onnx file callable like a function."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convcli import forks
from convcli.api.cache import Entry, ProgramCache, form_of
from convcli.api.checking import ActualValues, require_match
from convcli.api.running import thread_count, working
from convcli.engine.arrays import Array
from convcli.layers.dtypes import real_array
from convcli.models import ModelFile
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.network.run import Run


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
        self._takes_input_as_it_is = not settings
        self._programs = ProgramCache(max_entries=4)

    def __call__(self, x: ArrayLike, check: ActualValues | None = None, **tolerance: float) -> Array:
        is_plain_call = self._takes_input_as_it_is and check is None and not tolerance
        entry = self._programs.find(self._key_of(x)) if is_plain_call else None
        if entry and entry.planned:
            out = forks.holding_off(entry.planned.output, x, (), thread_count(self.threads))
            if out is not None:
                return out
        with working(self.threads):
            network = self._network_on(self._file.fitted(self._input._replace(array=real_array(x, "x"))))
            if entry:  # Its program has just given up, if it has one.
                network.program = None
            run = Run(network)
            out = run.compute()
            require_match(run, check, **tolerance)
        return out

    def _key_of(self, x: ArrayLike) -> tuple[Any, ...]:
        return form_of(x), self.runtime, self.until

    def _network_on(self, input: Input) -> Network:
        """Bind and plan the model only once for inputs that are alike. Its weights then stay packed."""
        x = np.require(input.array, requirements=["ALIGNED", "ENSUREARRAY"])
        if x.dtype.kind != "f" and x.itemsize > 2:  # The values of wide integers set the layers' types.
            return self._bind(input)
        key = self._key_of(x)
        entry: Entry = self._programs.find(key) or self._programs.add(key, self._bind(input), x)
        return entry.network_on(x)

    def _bind(self, input: Input) -> Network:
        contents = self._file.read(input.array.shape, self.runtime, self.until)
        descriptions = contents.descriptions()
        contents.require_one_output()
        return self._file.network(input, descriptions)
