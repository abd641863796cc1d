"""One run of a network. The commands and the Python API both compute and inspect a network through it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from convcli.engine import policy, workers
from convcli.engine.arrays import Allocate, Array, Readable, in_memory
from convcli.engine.backend import TileTransform, stored
from convcli.layers.layer import penalty
from convcli.network.network import Backward, Forward, Network


class Run:
    """A network on its input, with the gradient of its output if there is one.

    Nothing is computed until it is asked for, and no pass is made twice. Until `compute` is called, each of the
    `tensors` computes just the cells that are read from it.
    """

    def __init__(self, network: Network, dout: Readable | None = None, allocate: Allocate = in_memory) -> None:
        """`dout` is (N, C, ...). `allocate` makes the arrays for whole tensors and gradients."""
        self.network = network
        self.dout = dout
        self.allocate = allocate
        self._forward: Forward | None = None
        self.has_every_tensor = False
        """Whether the forward pass has been made, and has kept every tensor."""

    @property
    def forward(self) -> Forward:
        """What the forward pass has left so far."""
        if self._forward is None:
            self._forward = Forward(self.network.lazily(), {}, {})
        return self._forward

    @property
    def tensors(self) -> list[Readable]:
        return self.forward.tensors

    @property
    def output(self) -> Readable:
        """The last layer's output, as (N, C, ...)."""
        return self.tensors[self.network.graph.last]

    @property
    def has_ties(self) -> bool:
        """Whether the gradients depend on which of several equal sums wins a max or median pooling."""
        return self.dout is not None and any(layer.reduction.picks for layer in self.network.layers[1:])

    def compute(self, allocate: Allocate | None = None, keep: bool = False) -> Array:
        """Run the forward pass, and give the output in the user's layout.

        `allocate` makes that array. Every tensor is held if `keep` is set, or if `needs_every_tensor`.
        """
        network = self.network
        out = (allocate or self.allocate)(network.output_shape, network.output.dtype)
        engine_out = network.output_layout.to_engine(out)
        keep = keep or self.needs_every_tensor
        backends = None if keep else self._run_program(out)
        if backends is None:
            with self.keeping_ties():
                self._forward = network.forward(engine_out, self.allocate, keep)
        else:
            self._forward = Forward(network.lazily(), backends, {})
        self.has_every_tensor = keep
        self._forward.tensors[network.graph.last] = engine_out  # A network without layers has copied its input.
        return out

    def _run_program(self, out: Array) -> dict[int, str] | None:
        """Fill `out` through a `Program`, and name each layer's backend. Return None if it must be done in Python."""
        network = self.network
        if network.program:  # It was planned with the usual freedom, which a reference for a check does not have.
            return network.program(out) if policy.current().winograd else None
        if not _is_worth_planning(network):
            return None
        from convcli.network.planning import plan

        x = network.input.array
        planned = plan(network, x)
        if planned is None or planned.program.scratch.stop > workers.WORKING_BYTES:  # Larger tensors may go to files.
            return None
        return planned.run_into(out, x, (), workers.available_threads())

    def compute_into(self, out: Array, transform: TileTransform) -> None:
        """Run the forward pass, and fill `out` with what `transform` makes of each tile. The output is never held."""
        self._forward = self.network.forward(out, self.allocate, then=transform)

    @property
    def needs_every_tensor(self) -> bool:
        """Whether a backward pass or a penalty will read the layers' outputs."""
        penalizes_an_output = any(description.activity_regularizer for description in self.network.descriptions)
        return self.dout is not None or penalizes_an_output

    @cached_property
    def backward(self) -> Backward:
        """The gradients of every tensor and parameter. The run must have a `dout`."""
        assert self.dout is not None
        if len(self.network.layers) > 1 and not self.has_every_tensor:
            self.compute(keep=True)
        with self.keeping_ties():
            return self.network.backward(self.tensors, self.dout, self.allocate)

    @property
    def dx(self) -> Array:
        """The gradient of the first input, in the user's layout."""
        return self.network.layout.from_engine(stored(self.backward.tensors[0], self.allocate))

    @property
    def penalty(self) -> float | None:
        """What all regularizers add to the loss, or None if there are none."""
        outputs = [tensor if isinstance(tensor, np.ndarray) else None for tensor in self.tensors[1:]]
        terms = [penalty(layer, out) for layer, out in zip(self.network.layers, outputs, strict=False)]
        return None if all(term is None for term in terms) else sum(term or 0 for term in terms)

    def keeping_ties(self) -> AbstractContextManager[None]:
        """Inside this block, equal windows give equal sums if the gradients depend on that."""
        return policy.following(policy.current()._replace(keeps_ties=True)) if self.has_ties else nullcontext()


def _is_worth_planning(network: Network) -> bool:
    """Tell whether a command should plan a program for one run. An integer layer reports what no program measures."""
    if not policy.current().files or any(layer.types.exact for layer in network.layers):
        return False
    macs = sum(layer.costs.macs or 0 for layer in network.layers)
    return network.input.array.flags.aligned and policy.current().compiles(0, macs)
