"""The gradients in float64, and how far rounding can move them in a correct implementation.

Rounding in the forward pass may put a sum on the other side of a relu's corner, or make another maximum win, and the
gradient then jumps. So its tolerance is found by trial: the backward pass is repeated with noise on every value, as
large as that value's tolerance. Values that come from identical windows get the same noise, since a program gives them
the same rounding: they are exact ties, and the first one wins.
"""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from convcli.check.change import with_epilogue
from convcli.check.interval import epsilon_of, finite_abs
from convcli.check.tolerance import MAX_DRIFT, Arithmetic, Bounded, reference_tensors, sums_interval
from convcli.engine.arrays import Array
from convcli.engine.backend import stored
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR, SOFTPLUS_TURNS_LINEAR, Function
from convcli.layers.dtypes import FLOAT64, is_integer_valued
from convcli.layers.layer import Layer, backward, in_float64
from convcli.layers.records import Gradients
from convcli.network.network import Network
from convcli.network.run import Run

type GradientBounds = dict[tuple[str, int], tuple[Array, Array]]
"""The values and the radius of each gradient. A key is dW or db with the number of its layer, or dx with 1."""

_SEEDS_FOR_A_LAYER = 2
_SEEDS_FOR_A_NETWORK = 5
_MAX_UNCERTAINTY = 2**-5  # What the trials may add to a usual value of a network, as a share of the mean value.
_UNDERFLOW = 1e-30  # A zero with no larger radius is exact: only numbers that are not 0 can underflow.
_CACHE = WeakKeyDictionary[Run, dict[Arithmetic, GradientBounds]]()


class _ForwardTensor(NamedTuple):
    values: Array
    radius: Array | None
    ties: Array | None = None
    """For each value, the flat index of one that is certain to equal it."""


def gradient_bounds(run: Run, arithmetic: Arithmetic) -> GradientBounds:
    """The values and the radius of every gradient. They are worked out once for a run."""
    cached = _CACHE.setdefault(run, {})
    if arithmetic not in cached:
        assert run.dout is not None
        cached[arithmetic] = _measure(run.network, arithmetic, stored(run.dout, dtype=FLOAT64))
    return cached[arithmetic]


def _measure(network: Network, arithmetic: Arithmetic, dout: Array) -> GradientBounds:
    tensors = [
        _ForwardTensor(stored(values, dtype=FLOAT64), None if radius is None else stored(radius))
        for values, radius in reference_tensors(network, arithmetic, len(network.layers) - 1)
    ]
    backward_pass = _BackwardPass(network, arithmetic, _with_ties(network, tensors, arithmetic), dout)
    bounds = backward_pass.run(_Noise())
    is_deep = len(network.layers) > 1
    if not is_deep and network.layers[0].epilogue.activation is LINEAR and tensors[0].radius is None:
        return bounds

    spreads = {key: np.zeros(values.shape) for key, (values, _) in bounds.items()}
    seeds = range(_SEEDS_FOR_A_NETWORK if is_deep else _SEEDS_FOR_A_LAYER)
    for seed, sign in product(seeds, (1, -1)):
        for key, (noisy, _) in backward_pass.run(_Noise(seed, sign)).items():
            spreads[key] = np.maximum(spreads[key], finite_abs(noisy - bounds[key][0]))
    for key, (values, radius) in bounds.items():
        limit = _MAX_UNCERTAINTY * finite_abs(values).mean()
        usual_spread = np.median(spreads[key])
        shrink = limit / usual_spread if is_deep and usual_spread > limit else 1
        bounds[key] = values, radius + 2 * spreads[key] * shrink
    return bounds


class _Noise:
    """Random noise of about each value's radius. The two signs give opposite noise, and a sign of 0 gives none."""

    def __init__(self, seed: int = 0, sign: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self.sign = sign

    def add(self, values: Array, radius: Array | None, ties: Array | None = None) -> Array:
        if radius is not None and self.sign:
            noise = self.random.uniform(0.5, 1.5, values.shape) * self.random.choice([-1, 1], values.shape)
            is_exact_zero = (values == 0) & (radius < _UNDERFLOW)
            values = values + self.sign * noise * np.where(is_exact_zero, 0, radius)
        return values if ties is None else values.ravel()[ties]


class _BackwardPass:
    """A backward pass in float64 that can be repeated. Its first run measures the errors that later runs add."""

    def __init__(self, network: Network, arithmetic: Arithmetic, tensors: list[_ForwardTensor], dout: Array) -> None:
        self.network = network
        self.arithmetic = arithmetic
        self.tensors = tensors
        self.dout = dout
        self._sums_and_radii: dict[int, tuple[Array, Array]] = {}
        self._layer_errors: dict[int, Gradients] = {}

    def run(self, noise: _Noise) -> GradientBounds:
        """Each gradient, with the rounding error that its last sums add."""
        network = self.network
        tensor_gradients = {len(network.layers): self.dout}
        tensor_errors: dict[int, Array] = {}
        bounds: GradientBounds = {}
        for number in range(len(network.layers), 0, -1):
            layer, sources = network.layers[number - 1], network.sources[number - 1]
            xs = [noise.add(*self.tensors[source]) for source in sources]
            dout = tensor_gradients.pop(number, np.zeros(layer.output.shape))
            dsums = self._through_activation(number, dout, noise)
            gradients = backward(_without_activation(layer, np.asarray), list(xs), dsums)
            if number not in self._layer_errors:
                self._layer_errors[number] = self._rounding_errors(layer, xs, dsums, gradients)
            errors = self._layer_errors[number]
            for source, dx, error in zip(sources, gradients.inputs, errors.inputs, strict=True):
                tensor_gradients[source] = tensor_gradients.get(source, 0) + noise.add(dx, error if source else None)
                tensor_errors[source] = tensor_errors.get(source, 0) + error
            if gradients.dW is not None and errors.dW is not None:
                bounds["dW", number] = gradients.dW, errors.dW
            if gradients.db is not None and errors.db is not None:
                bounds["db", number] = gradients.db, errors.db
        bounds["dx", 1] = tensor_gradients[0], np.asarray(tensor_errors[0])
        return bounds

    def _through_activation(self, number: int, dout: Array, noise: _Noise) -> Array:
        """Turn the gradient of a layer's output into that of its sums."""
        layer = self.network.layers[number - 1]
        activation = layer.epilogue.activation
        regularizer = layer.description.activity_regularizer
        if activation is LINEAR and not regularizer:
            return dout
        z = noise.add(*self._sums_and_radius(number))
        if regularizer:
            dout = dout + regularizer.gradient(activation.forward(z)) / len(z)
        dsums = activation.backward(z, dout)

        # Libraries take a slope from the rounded output, as in 1 - y * y, which loses a last bit of 1.
        slope_error = 0.0 if activation.keeps_integers else 4 * self._stored_epsilon(layer)
        if activation.name == "softplus":
            slope_error = max(slope_error, np.exp(-SOFTPLUS_TURNS_LINEAR))
        abs_dout = finite_abs(dout)
        if activation.mixes_channels:
            abs_dout = abs_dout.max(1, keepdims=True)
        return noise.add(dsums, slope_error * (finite_abs(dsums) + abs_dout))

    def _sums_and_radius(self, number: int) -> tuple[Array, Array]:
        if number not in self._sums_and_radii:
            layer = self.network.layers[number - 1]
            tensors = [self.tensors[source] for source in self.network.sources[number - 1]]
            inputs = [Bounded(tensor.values, tensor.radius) for tensor in tensors]
            interval, _ = sums_interval(layer, inputs, Tile.whole(layer.output.shape), self.arithmetic)
            radius = np.zeros(()) if layer.types.exact else interval.tolerance
            self._sums_and_radii[number] = interval.values, radius
        return self._sums_and_radii[number]

    def _rounding_errors(self, layer: Layer, xs: list[Array], dsums: Array, gradients: Gradients) -> Gradients:
        """How far rounding in this layer alone can move each of its gradients."""
        epsilon = self.arithmetic.epsilon
        if layer.parameters.weights is not None:  # A pooling only picks by its input, so there the signs must stay.
            xs = [finite_abs(x) for x in xs]
        abs_sums = backward(_without_activation(layer, np.abs), list(xs), finite_abs(dsums))

        def error(values: Array, abs_sum: Array, terms: int) -> Array:
            drift = min(epsilon * terms / 4, MAX_DRIFT) + 2 * self._stored_epsilon(layer)
            return 2 * epsilon * finite_abs(abs_sum) + drift * finite_abs(values) + np.finfo(np.float32).tiny

        filters = dsums.shape[1]
        positions = prod(dsums.shape) // filters
        dx_errors = [
            error(dx, abs_sum, filters * layer.geometry.taps)
            for dx, abs_sum in zip(gradients.inputs, abs_sums.inputs, strict=True)
        ]
        dW_error, db_error = (
            None if values is None or abs_sum is None else error(values, abs_sum, positions)
            for values, abs_sum in ((gradients.dW, abs_sums.dW), (gradients.db, abs_sums.db))
        )
        return Gradients(dx_errors, dW_error, db_error)

    def _stored_epsilon(self, layer: Layer) -> float:
        return max(self.arithmetic.output_epsilon(layer), self.arithmetic.epsilon)


def _without_activation(layer: Layer, change_numbers: Function) -> Layer:
    """A copy in float64 that ends at the sums."""
    linear = with_epilogue(in_float64(layer, change_numbers, change_numbers), activation=LINEAR)
    description = layer.description.replace(activity_regularizer=None)
    return linear.replace(description=description, input=layer.input._replace(dtype=FLOAT64))


# Exact ties.


def _with_ties(network: Network, tensors: list[_ForwardTensor], arithmetic: Arithmetic) -> list[_ForwardTensor]:
    """Mark the exact ties in each tensor that a max or median pooling reads.

    Equal values are not enough: different sums that happen to be equal may still round differently. So the network runs
    once more with slightly changed weights, after which only values from identical windows are still equal. The values
    of that run are the fingerprints.
    """
    picked_from = {
        sources[0]
        for layer, sources in zip(network.layers, network.sources, strict=True)
        if layer.reduction.picks and tensors[sources[0]].radius is not None
    }
    random = np.random.default_rng(0)
    fingerprints = [tensors[0].values]
    for layer, sources in zip(network.layers[: max(picked_from, default=0)], network.sources, strict=False):
        xs = [fingerprints[source] for source in sources]
        weights = layer.parameters.weights
        is_exact = all(map(is_integer_valued, xs)) and (weights is None or is_integer_valued(weights.values))
        jittered = in_float64(layer, partial(_jittered, random, 0 if is_exact else 1e-3), np.asarray)
        whole = Tile.whole(layer.output.shape)
        sums = jittered.epilogue.add_bias(jittered.sums(list(xs), whole), whole)
        fingerprints.append(layer.epilogue.activation.forward(sums))
    closeness = 4 * epsilon_of(FLOAT64) / arithmetic.epsilon
    return [
        tensor._replace(ties=_find_ties(tensor, fingerprints[number], closeness)) if number in picked_from else tensor
        for number, tensor in enumerate(tensors)
    ]


def _jittered(random: np.random.Generator, share: float, weights: Array) -> Array:
    return weights * random.uniform(1, 1 + share, weights.shape)


def _find_ties(tensor: _ForwardTensor, fingerprints: Array, closeness: float) -> Array:
    """For each value, find the flat index of the first in its group of equal fingerprints.

    They count as equal within `closeness` times the radius, since even float64 may round identical windows apart.
    """
    assert tensor.radius is not None
    order = np.argsort(fingerprints, axis=None)
    allowed = closeness * tensor.radius.ravel()[order[1:]]
    equals_previous = np.abs(np.diff(fingerprints.ravel()[order])) <= allowed
    equals_previous &= np.abs(np.diff(tensor.values.ravel()[order])) <= allowed
    group_starts = np.maximum.accumulate(np.where(np.r_[False, equals_previous], 0, np.arange(len(order))))
    ties = np.empty_like(order)
    ties[order] = order[group_starts]
    return ties.reshape(fingerprints.shape)
