"""The ways in which another program's result may differ from ours.

A family yields changes that exclude each other. Those of layers are tried on every layer that has the setting beside
them, and have to be computed. Those of `AFTERWARDS` are suggested by a sample of the result, and cost almost nothing.
"""

from collections.abc import Callable, Iterator

from convcli.check.causes import afterwards, gradients, indexing, integers, layer, storage, window
from convcli.check.change import Change
from convcli.check.comparison import Comparison
from convcli.check.sample import Sample
from convcli.network.network import Network

Families = list[tuple[str, Callable[..., Iterator[Change]]]]

SHAPING: Families = [
    ("pad", window.padding),
    ("stride", window.sliding),
    ("ceil", window.rounding),
    ("filters", layer.summing),
    ("kernel", indexing.last_filter),
    ("flip", indexing.gaussian_size),
    ("flip", layer.orientation),
]
"""Only these can change the output's shape."""

SETTINGS: Families = [
    ("reflatten", layer.flattening),
    ("pad_mode", window.border),
    ("count_pad", window.counting),
    ("mode", layer.pooling_mode),
    ("use_bias", layer.bias),
    ("normalize_kernel", layer.normalizing),
    ("epsilon", layer.epsilon),
    ("activation", layer.activation),
    ("count_pad", indexing.overhang),
]
FORWARD: Families = [
    ("rounding", integers.rounding),
    ("overflow", integers.overflow),
    ("input_zero", integers.input_zero),
    ("pad_value", integers.padding_zero),
    ("input_zero", integers.swapped_inputs),
    ("kernel_zero", integers.kernel_zero),
    ("output_zero", integers.output_zero),
    ("multiplier", integers.factor),
    ("kernel", integers.kernel_sign),
    ("kernel", indexing.summed_channels),
    ("stride", indexing.stepping),
]
SUMS: Families = [
    ("flip", indexing.wrapping_rows),
    ("input_zero", integers.input_sign),
    ("kernel", storage.operands),
    ("stride", indexing.input_order),
    ("mode", indexing.starting),
    ("stride", indexing.carrying),
    ("bias", indexing.bias_index),
    ("kernel", integers.accumulator),
]
"""These slips may read all of a layer's input. Each wraps those before it."""

BACKWARD: Families = [
    ("stride", gradients.overwriting),
    ("mode", gradients.ties),
    ("flip", gradients.flipping),
    ("stride", gradients.stepping),
]
AFTERWARDS: list[Callable[[Sample], Iterator[Change]]] = [
    afterwards.activation,
    afterwards.scaling,
    storage.rounding,
    storage.overflow,
    storage.other_sign,
    afterwards.border,
    storage.digits,
    afterwards.channels,
    afterwards.axes,
    afterwards.lag,
]
"""In the order in which they act."""

_LAYERS_TRIED_ALONE = 40  # In a deeper network, only what is wrong in every layer is looked for.
_SMALL_MACS = 2**24


def _name(family: Callable[..., Iterator[Change]]) -> str:
    return f"{family.__module__}.{family.__name__}"


_RANKS = {
    _name(family): rank
    for rank, family in enumerate([*(each for _, each in SHAPING + SETTINGS + FORWARD + SUMS + BACKWARD), *AFTERWARDS])
}


def in_order(changes: tuple[Change, ...]) -> tuple[Change, ...]:
    """As they act. Those of the input come first."""
    return tuple(sorted(changes, key=lambda change: (_RANKS.get(change.family, -1), change.layers)))


def can_reshape(change: Change) -> bool:
    return _RANKS.get(change.family, len(SHAPING)) < len(SHAPING)


def recomputing(comparison: Comparison) -> list[Change]:
    """Cheapest first."""
    network, stage = comparison.network, comparison.stage
    found = [change._replace(family=_name(family)) for family in window.FAMILIES for change in family(comparison)]
    found += _of_layers(network, SHAPING + SETTINGS + (FORWARD if stage.is_output else []))
    if stage.is_gradient:  # Whoever checks a gradient has mostly got the forward pass right.
        found = [
            each if each.settings.get("activation") == "linear" else each._replace(cost=each.cost + 0.3)
            for each in found
        ]
        found += _of_layers(network, BACKWARD)
    elif stage.is_output:
        is_small = sum(layer.costs.macs or 0 for layer in network.layers) <= _SMALL_MACS
        found += [each for each in _of_layers(network, SUMS) if is_small or each.layers == (1,)]
    return sorted(found, key=lambda change: change.cost)


def suggested(sample: Sample) -> Iterator[Change]:
    taken = {change.family for change in sample.changes}
    for family in AFTERWARDS:
        is_possible = sample.has_theirs or family in (afterwards.axes, afterwards.lag)
        if is_possible and _name(family) not in taken:
            yield from (
                change._replace(family=_name(family), made_for=sample.comparison.shape_and_interior)
                for change in family(sample)
            )


def _of_layers(network: Network, families: Families) -> Iterator[Change]:
    for setting, family in families:
        changes = [
            change._replace(layers=(number,), family=_name(family))
            for number, each in enumerate(network.layers, 1)
            if setting in each.settings
            for change in family(each)
        ]
        if len(network.layers) <= _LAYERS_TRIED_ALONE or len({change.layers for change in changes}) == 1:
            yield from changes
        yield from _in_every_layer(changes)


def _in_every_layer(changes: list[Change]) -> Iterator[Change]:
    """One mistake in a program shows in all the layers that it can."""
    alike: dict[str, dict[int, Change]] = {}
    for change in changes:
        if change.has_words or change.slip:
            alike.setdefault(repr(change.settings or change.explanation), {}).setdefault(change.layers[0], change)
    for same in alike.values():
        if len(same) > 1:
            first = next(iter(same.values()))
            yield first._replace(layers=tuple(same), parts=tuple(same.values()), cost=first.cost + 0.05)
