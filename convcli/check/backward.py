"""A gradient in float64, and how far rounding can move it in a correct implementation.

Rounding in the forward pass may put a sum on the other side of a relu's corner, or make another maximum win, and the
gradient then jumps. So its tolerance is found by trial: the pass is repeated with every value shaken within its own.
Values that come from identical windows are shaken alike, since a program gives them the same rounding: they are exact
ties, and the first one wins.
"""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from convcli.check.interval import finite_size
from convcli.check.reference import tensors_of
from convcli.check.slips import with_epilogue
from convcli.check.tolerance import MOST_DRIFT, Arithmetic, Bounded, sums_of
from convcli.engine.arrays import Array
from convcli.engine.backend import stored
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR, SOFTPLUS_TURNS_LINEAR, Function
from convcli.layers.conv import weights_of
from convcli.layers.dtypes import FLOAT64, is_integer_valued
from convcli.layers.layer import Layer, backward, in_float64
from convcli.layers.pool import Pool
from convcli.layers.records import Gradients
from convcli.layers.training import Training
from convcli.network.network import Network
from convcli.network.run import Run

GradientKey = tuple[str, int]
"""dW or db with the number of its layer, or dx with 1."""

_PAIRS_OF_TRIALS_IN_DEPTH = 5
_MOST_UNCERTAINTY = 2**-5  # What the trials may add to a usual value of a network, as a share of the mean value.
_UNDERFLOW = 1e-30  # A zero with no larger radius is exact: only numbers that are not 0 can underflow.
_BOUNDS = WeakKeyDictionary[Run, dict[Arithmetic, dict[GradientKey, tuple[Array, Array]]]]()


class _Tensor(NamedTuple):
    values: Array
    radius: Array | None
    ties: Array | None = None
    """For each value, the flat index of one that is certain to equal it."""


class _Shaker:
    """It moves values within their radius. With a sign of 0 it leaves them alone."""

    def __init__(self, seed: int = 0, sign: int = 0) -> None:
        self.random, self.sign = np.random.default_rng(seed), sign

    def __call__(self, values: Array, radius: Array | None, ties: Array | None = None) -> Array:
        if radius is not None and self.sign:
            noise = self.random.uniform(0.5, 1.5, values.shape) * self.random.choice([-1, 1], values.shape)
            values = values + self.sign * noise * np.where((values == 0) & (radius < _UNDERFLOW), 0, radius)
        return values if ties is None else values.ravel()[ties]


def gradient_bounds(run: Run, arithmetic: Arithmetic) -> dict[GradientKey, tuple[Array, Array]]:
    """The values of every gradient, and the radius of each. They are worked out once for a run."""
    known = _BOUNDS.setdefault(run, {})
    if arithmetic not in known:
        assert run.dout is not None
        known[arithmetic] = _bounds(run.network, arithmetic, stored(run.dout, dtype=FLOAT64))
    return known[arithmetic]


def _bounds(network: Network, arithmetic: Arithmetic, dout: Array) -> dict[GradientKey, tuple[Array, Array]]:
    tensors = [
        _Tensor(stored(values, dtype=FLOAT64), None if radius is None else stored(radius))
        for values, radius in tensors_of(network, arithmetic, len(network.layers) - 1)
    ]
    passes = _Passes(network, arithmetic, _with_ties(network, tensors, arithmetic), dout)
    bounds, is_deep = passes.run(_Shaker()), len(network.layers) > 1
    if not is_deep and network.layers[0].epilogue.activation is LINEAR and tensors[0].radius is None:
        return bounds
    spreads = {key: np.zeros(values.shape) for key, (values, _) in bounds.items()}
    for seed, sign in product(range(_PAIRS_OF_TRIALS_IN_DEPTH if is_deep else 2), (1, -1)):
        for key, (shaken, _) in passes.run(_Shaker(seed, sign)).items():
            spreads[key] = np.maximum(spreads[key], finite_size(shaken - bounds[key][0]))
    for key, (values, radius) in bounds.items():
        most, usual = _MOST_UNCERTAINTY * finite_size(values).mean(), np.median(spreads[key])
        bounds[key] = values, radius + 2 * spreads[key] * (most / usual if is_deep and usual > most else 1)
    return bounds


def _with_ties(network: Network, tensors: list[_Tensor], arithmetic: Arithmetic) -> list[_Tensor]:
    """Mark the exact ties in each tensor that a max pooling reads.

    Equal values are not enough: different sums that happen to be equal may still round differently. So the network runs
    once more with slightly changed weights, after which only values from identical windows are still equal.
    """
    pooled = {
        sources[0]
        for layer, sources in zip(network.layers, network.sources, strict=True)
        if isinstance(layer, Pool) and not layer.reduction.is_average and tensors[sources[0]].radius is not None
    }
    random, fingerprints = np.random.default_rng(0), [tensors[0].values]
    for layer, sources in zip(network.layers[: max(pooled, default=0)], network.sources, strict=False):
        xs, whole = [fingerprints[source] for source in sources], Tile.whole(layer.output.shape)
        is_exact = all(map(is_integer_valued, xs)) and (
            layer.parameters.weights is None or is_integer_valued(weights_of(layer).values)
        )
        twin = in_float64(layer, partial(_changed, random, 0 if is_exact else 1e-3), np.asarray)
        fingerprints.append(
            layer.epilogue.activation.forward(twin.epilogue.add_bias(twin.sums(list(xs), whole), whole))
        )
    closeness = 4 * float(np.finfo(FLOAT64).eps / np.finfo(arithmetic.dtype).eps)
    return [
        tensor._replace(ties=_ties(tensor, fingerprints[number], closeness)) if number in pooled else tensor
        for number, tensor in enumerate(tensors)
    ]


def _changed(random: np.random.Generator, share: float, weights: Array) -> Array:
    return weights * random.uniform(1, 1 + share, weights.shape)


def _ties(tensor: _Tensor, fingerprints: Array, closeness: float) -> Array:
    """Fingerprints count as equal within this share of the radius, as even float64 may round like windows apart."""
    assert tensor.radius is not None
    order = np.argsort(fingerprints, axis=None)
    allowed = closeness * tensor.radius.ravel()[order[1:]]
    is_tied = np.abs(np.diff(fingerprints.ravel()[order])) <= allowed
    is_tied &= np.abs(np.diff(tensor.values.ravel()[order])) <= allowed
    group_starts = np.maximum.accumulate(np.where(np.r_[False, is_tied], 0, np.arange(len(order))))
    ties = np.empty_like(order)
    ties[order] = order[group_starts]
    return ties.reshape(fingerprints.shape)


class _Passes:
    def __init__(self, network: Network, arithmetic: Arithmetic, tensors: list[_Tensor], dout: Array) -> None:
        self.network, self.arithmetic, self.tensors, self.dout = network, arithmetic, tensors, dout
        self.epsilon = float(np.finfo(arithmetic.dtype).eps)
        self._sums: dict[int, tuple[Array, Array]] = {}
        self._own: dict[int, Gradients] = {}

    def run(self, shake: _Shaker) -> dict[GradientKey, tuple[Array, Array]]:
        """Each gradient, and the error that its last sums add. The first run measures such errors for the others."""
        flowing = {len(self.network.layers): self.dout}
        errors: dict[int, Array] = {}
        gradients: dict[GradientKey, tuple[Array, Array]] = {}
        for number in range(len(self.network.layers), 0, -1):
            layer, sources = self.network.layers[number - 1], self.network.sources[number - 1]
            xs = [shake(*self.tensors[source]) for source in sources]
            dsums = self._through_activation(number, flowing.pop(number, np.zeros(layer.output.shape)), shake)
            found = backward(_linear(layer, np.asarray), list(xs), dsums)
            if number not in self._own:
                self._own[number] = self._errors(layer, xs, dsums, found)
            for source, dx, error in zip(sources, found.inputs, self._own[number].inputs, strict=True):
                flowing[source] = flowing.get(source, 0) + shake(dx, error if source else None)
                errors[source] = errors.get(source, 0) + error
            for name in ("dW", "db"):
                if getattr(found, name) is not None:
                    gradients[name, number] = getattr(found, name), getattr(self._own[number], name)
        return gradients | {("dx", 1): (flowing[0], np.asarray(errors[0]))}

    def _through_activation(self, number: int, gradient: Array, shake: _Shaker) -> Array:
        layer = self.network.layers[number - 1]
        activation, activity = layer.epilogue.activation, Training.of(layer.description).activity
        if activation is LINEAR and not activity:
            return gradient
        if number not in self._sums:
            inputs = [Bounded(*self.tensors[each][:2]) for each in self.network.sources[number - 1]]
            interval = sums_of(layer, inputs, Tile.whole(layer.output.shape), self.arithmetic)[0]
            self._sums[number] = interval.values, np.zeros(()) if layer.types.exact else interval.tolerance
        z = shake(*self._sums[number])
        if activity:
            gradient = gradient + activity.gradient(activation.forward(z)) / len(z)
        dsums = activation.backward(z, gradient)
        # Libraries take a slope from the rounded output, as in 1 - y * y, which loses a last bit of 1.
        lost = 0.0 if activation.keeps_integers else 4 * self._stored_epsilon(layer)
        if activation.name == "softplus":
            lost = max(lost, np.exp(-SOFTPLUS_TURNS_LINEAR))
        mixed = finite_size(gradient).max(1, keepdims=True) if activation.mixes_channels else finite_size(gradient)
        return shake(dsums, lost * (finite_size(dsums) + mixed))

    def _errors(self, layer: Layer, xs: list[Array], dsums: Array, found: Gradients) -> Gradients:
        sizes = (
            xs if layer.parameters.weights is None else [finite_size(x) for x in xs]
        )  # A pooling only picks by its input.
        terms = backward(_linear(layer, np.abs), list(sizes), finite_size(dsums))
        positions, filters = prod(dsums.shape) // dsums.shape[1], dsums.shape[1]

        def error(values: Array | None, terms: Array | None, count: int) -> Array | None:
            if values is None or terms is None:
                return None
            drift = min(self.epsilon * count / 4, MOST_DRIFT) + 2 * self._stored_epsilon(layer)
            return 2 * self.epsilon * finite_size(terms) + drift * finite_size(values) + np.finfo(np.float32).tiny

        inputs = [error(*pair, filters * layer.geometry.taps) for pair in zip(found.inputs, terms.inputs, strict=True)]
        return Gradients(inputs, error(found.dW, terms.dW, positions), error(found.db, terms.db, positions))  # type: ignore[arg-type]

    def _stored_epsilon(self, layer: Layer) -> float:
        return max(self.arithmetic.epsilon_of(layer), self.epsilon)


def _linear(layer: Layer, change: Function) -> Layer:
    """A twin in float64 that ends at the sums."""
    twin = in_float64(layer, change, change)
    description = layer.description.replace(activity_regularizer=None)
    return with_epilogue(twin, activation=LINEAR).replace(
        description=description, input=layer.input._replace(dtype=FLOAT64)
    )
