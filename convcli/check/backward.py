"""A gradient in float64, and how far rounding can move it in a correct implementation.

Rounding in the forward pass may put a sum on the other side of a relu's corner, or make another maximum win, and the
gradient then jumps. So its tolerance is found by trial: the pass is repeated with every value shaken within its own.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from convcli.check.reference import tensors_of
from convcli.check.slips import patched
from convcli.check.span import finite_size
from convcli.check.tolerance import MOST_DRIFT, Arithmetic, Bounded, sums_of
from convcli.engine.arrays import Array, Readable
from convcli.engine.path import stored
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR, SOFTPLUS_TURNS_LINEAR, Function
from convcli.layers.layer import Layer
from convcli.layers.numbers import FLOAT64
from convcli.layers.records import Gradients
from convcli.network import Network

Shake = Callable[[Array, Array], Array]
"""From values and their radius to values within it."""

_PAIRS_OF_TRIALS_IN_DEPTH = 5
_MOST_UNCERTAINTY = 2**-5  # What the trials may add to a usual value of a network, as a share of the mean value.


def gradient_span(
    network: Network, arithmetic: Arithmetic, dout: Readable, name: str, number: int
) -> tuple[Array, Array]:
    """The values of dx, or of a layer's dW or db, and the radius of each."""
    tensors = [_whole(each) for each in tensors_of(network, arithmetic, len(network.layers) - 1)]
    passes = _Passes(network, arithmetic, tensors, stored(dout, dtype=FLOAT64), name, 1 if name == "dx" else number)
    values, own = passes.run(lambda values, radius: values)
    if len(network.layers) == 1 and network.layers[0].activation is LINEAR and tensors[0][1] is None:
        return values, own
    spread, is_deep = np.zeros(values.shape), len(network.layers) > 1
    for seed in range(_PAIRS_OF_TRIALS_IN_DEPTH if is_deep else 2):
        for sign in (1, -1):
            spread = np.maximum(spread, finite_size(passes.run(_shaking(seed, sign))[0] - values))
    most, usual = _MOST_UNCERTAINTY * finite_size(values).mean(), np.median(spread)
    return values, own + 2 * spread * (most / usual if is_deep and usual > most else 1)


def _shaking(seed: int, sign: int) -> Shake:
    random = np.random.default_rng(seed)
    return lambda values, radius: (
        values + sign * radius * random.uniform(0.5, 1.5, values.shape) * random.choice([-1, 1], values.shape)
    )


def _whole(tensor: Bounded) -> tuple[Array, Array | None]:
    return stored(tensor.values, dtype=FLOAT64), None if tensor.radius is None else stored(tensor.radius)


class _Passes:
    def __init__(
        self,
        network: Network,
        arithmetic: Arithmetic,
        tensors: list[tuple[Array, Array | None]],
        dout: Array,
        name: str,
        number: int,
    ) -> None:
        self.network, self.arithmetic, self.tensors, self.dout = network, arithmetic, tensors, dout
        self.name, self.number, self.epsilon = name, number, float(np.finfo(arithmetic.dtype).eps)
        self._sums: dict[int, tuple[Array, Array]] = {}
        self._own: dict[int, Gradients] = {}

    def run(self, shake: Shake) -> tuple[Array, Array]:
        """The gradient, and the error that its last sums add. The first run measures such errors for the others."""
        flowing = {len(self.network.layers): self.dout}
        errors: dict[int, Array] = {}
        for number in range(len(self.network.layers), self.number - 1, -1):
            layer, sources = self.network.layers[number - 1], self.network.sources[number - 1]
            xs = [x if radius is None else shake(x, radius) for x, radius in (self.tensors[each] for each in sources)]
            dsums = self._through_activation(number, flowing.pop(number, np.zeros(layer.output.shape)), shake)
            found = _linear(layer, np.asarray).backward(list(xs), dsums)
            if number not in self._own:
                self._own[number] = self._errors(layer, xs, dsums, found)
            for source, dx, error in zip(sources, found.inputs, self._own[number].inputs, strict=True):
                flowing[source] = flowing.get(source, 0) + shake(dx, error if source else np.zeros(()))
                errors[source] = errors.get(source, 0) + error
        if self.name == "dx":
            return flowing[0], np.asarray(errors[0])
        return getattr(found, self.name), getattr(self._own[self.number], self.name)

    def _through_activation(self, number: int, gradient: Array, shake: Shake) -> Array:
        layer = self.network.layers[number - 1]
        activation, activity = layer.activation, layer.training.activity
        if activation is LINEAR and not activity:
            return gradient
        if number not in self._sums:
            inputs = [Bounded(*self.tensors[each]) for each in self.network.sources[number - 1]]
            span = sums_of(layer, inputs, Tile.whole(layer.output.shape), self.arithmetic)[0]
            self._sums[number] = span.values, np.zeros(()) if layer.types.exact else span.tolerance
        z = shake(*self._sums[number])
        if activity:
            gradient = gradient + activity.gradient(activation.forward(z)) / len(z)
        dsums = activation.backward(z, gradient)
        # Libraries take a slope from the rounded output, as in 1 - y * y, which loses a last bit of 1.
        lost = 0.0 if activation.keeps_whole else 4 * self._stored_epsilon(layer)
        if activation.name == "softplus":
            lost = max(lost, np.exp(-SOFTPLUS_TURNS_LINEAR))
        mixed = finite_size(gradient).max(1, keepdims=True) if activation.mixes_channels else finite_size(gradient)
        return shake(dsums, lost * (finite_size(dsums) + mixed))

    def _errors(self, layer: Layer, xs: list[Array], dsums: Array, found: Gradients) -> Gradients:
        sizes = xs if layer.weights is None else [finite_size(x) for x in xs]  # A pooling only picks by its input.
        terms = _linear(layer, np.abs).backward(list(sizes), finite_size(dsums))
        positions, filters = prod(dsums.shape) // dsums.shape[1], dsums.shape[1]

        def error(values: Array | None, terms: Array | None, count: int) -> Array | None:
            if values is None or terms is None:
                return None
            drift = min(self.epsilon * count / 4, MOST_DRIFT) + 2 * self._stored_epsilon(layer)
            return 2 * self.epsilon * finite_size(terms) + drift * finite_size(values) + np.finfo(np.float32).tiny

        inputs = [error(*pair, filters * layer.plan.taps) for pair in zip(found.inputs, terms.inputs, strict=True)]
        return Gradients(inputs, error(found.dW, terms.dW, positions), error(found.db, terms.db, positions))  # type: ignore[arg-type]

    def _stored_epsilon(self, layer: Layer) -> float:
        return float(np.finfo(np.float16).eps) if layer.output.dtype == np.float16 else self.epsilon


def _linear(layer: Layer, change: Function) -> Layer:
    """A twin in float64 that ends at the sums."""
    twin = layer.in_float64(change, change)
    training = layer.training._replace(activity=None)
    return patched(twin, activation=LINEAR, training=training, input=layer.input._replace(dtype=FLOAT64))
