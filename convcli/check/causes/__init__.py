"""The known ways in which another program's result may differ from ours. To add one, write a family and list it here.

A family is a function that yields changes which exclude each other, such as each other way to pad. There are two sorts:

- A family of a layer, or of the input, gives `candidates` that have to be computed. They are in `settings`, `indexing`,
  `arithmetic` and `gradients`.
- A family in `afterwards` alters a finished result. It is `suggested_by` a sample, and costs almost nothing to try.
"""

from collections.abc import Callable, Iterator

from convcli.check.causes import afterwards, arithmetic, gradients, indexing, settings
from convcli.check.change import Change, Changes
from convcli.check.comparison import Comparison
from convcli.check.sample import Sample
from convcli.layers.layer import Layer
from convcli.network.network import Network

type LayerFamilies = list[tuple[str, Callable[[Layer], Iterator[Change]]]]
"""Each family is tried on every layer whose kind accepts the setting that is named beside it."""

# Changes act in the order in which their families are listed.

_OF_THE_INPUT_OR_PICTURE = [settings.colour_order, settings.input_scale, settings.pixel_range]

_RESHAPING: LayerFamilies = [
    ("pad", settings.padding_size),
    ("stride", settings.stride_and_dilation),
    ("ceil", settings.ceil_mode),
    ("filters", settings.channel_summing),
    ("kernel", indexing.missing_last_filter),
    ("flip", settings.gaussian_size),
    ("flip", settings.kernel_orientation),
]
"""Only these can change the output's shape."""

_OF_ANY_STAGE: LayerFamilies = [
    ("reflatten", settings.weight_order),
    ("pad_mode", settings.padding_mode),
    ("count_pad", settings.padding_in_pooling),
    ("mode", settings.pooling_mode),
    ("use_bias", settings.missing_bias),
    ("normalize_kernel", settings.kernel_normalization),
    ("epsilon", settings.batchnorm_epsilon),
    ("activation", settings.other_activation),
    ("count_pad", indexing.counted_overhang),
]

_OF_OUTPUTS: LayerFamilies = [
    ("rounding", arithmetic.rounding_rule),
    ("overflow", arithmetic.overflow_rule),
    ("input_zero", arithmetic.input_zero_point),
    ("pad_value", arithmetic.zero_point_in_padding),
    ("input_zero", arithmetic.swapped_scales),
    ("kernel_zero", arithmetic.kernel_zero_point),
    ("output_zero", arithmetic.output_zero_point),
    ("multiplier", arithmetic.scale_factor),
    ("kernel", arithmetic.kernel_signedness),
    ("kernel", indexing.skipped_channels),
    ("stride", indexing.forgotten_stride),
]

_OF_SUMS: LayerFamilies = [
    ("flip", indexing.wrapping_rows),
    ("input_zero", arithmetic.input_signedness),
    ("kernel", arithmetic.narrow_floats),
    ("stride", indexing.input_layout),
    ("mode", indexing.maximum_from_zero),
    ("stride", indexing.missing_reset),
    ("bias", indexing.bias_index),
    ("kernel", arithmetic.narrow_accumulator),
]
"""These bugs of an output are slow, as they may read all of a layer's input. Each wraps those before it."""

_OF_GRADIENTS: LayerFamilies = [
    ("stride", gradients.overwriting_col2im),
    ("mode", gradients.tied_maxima),
    ("flip", gradients.flipped_kernel),
    ("stride", gradients.forgotten_stride),
]

_AFTERWARDS: list[Callable[[Sample], Iterator[Change]]] = [
    afterwards.added_activation,
    afterwards.factor_and_offset,
    afterwards.rounding_to_integers,
    afterwards.overflow,
    afterwards.uint8_for_int8,
    afterwards.skipped_border,
    afterwards.lost_digits,
    afterwards.wrong_channels,
    afterwards.axis_order,
    afterwards.lagging_stream,
]

_MAX_LAYERS_TRIED_ALONE = 40  # In a deeper network, only what is wrong in every layer is looked for.
_MAX_MACS_FOR_SLOW_BUGS = 2**24  # In a larger network, they are tried only in the first layer.


def _name(family: Callable[..., Iterator[Change]]) -> str:
    return f"{family.__module__}.{family.__name__}"


_OF_LAYERS = [family for _, family in _RESHAPING + _OF_ANY_STAGE + _OF_OUTPUTS + _OF_SUMS + _OF_GRADIENTS]
_RANKS = {name: rank for rank, name in enumerate([*map(_name, _OF_LAYERS), *map(_name, _AFTERWARDS)])}
_RESHAPING_NAMES = {_name(family) for _, family in _RESHAPING}


def candidates(comparison: Comparison) -> list[Change]:
    """All changes that have to be computed, with the cheapest first."""
    network, stage = comparison.network, comparison.stage
    changes = [
        change._replace(family=_name(family)) for family in _OF_THE_INPUT_OR_PICTURE for change in family(comparison)
    ]
    changes += _of_layers(network, _RESHAPING + _OF_ANY_STAGE)
    if stage.is_gradient:
        # Whoever checks a gradient has mostly got the forward pass right, but may forget the activation's slope.
        changes = [
            change if change.settings.get("activation") == "linear" else change._replace(cost=change.cost + 0.3)
            for change in changes
        ]
        changes += _of_layers(network, _OF_GRADIENTS)
    elif stage.is_output:
        changes += _of_layers(network, _OF_OUTPUTS)
        is_small = sum(layer.costs.macs or 0 for layer in network.layers) <= _MAX_MACS_FOR_SLOW_BUGS
        changes += [change for change in _of_layers(network, _OF_SUMS) if is_small or change.layers == (1,)]
    return sorted(changes, key=lambda change: change.cost)


def suggested_by(sample: Sample) -> Iterator[Change]:
    """The changes to a finished result that look promising in this sample."""
    used = {change.family for change in sample.changes}
    for family in _AFTERWARDS:
        needs_actual_values = family not in (afterwards.axis_order, afterwards.lagging_stream)
        if _name(family) in used or (needs_actual_values and not sample.fits_file):
            continue
        for change in family(sample):
            yield change._replace(family=_name(family), made_for=sample.comparison.shape_and_interior)


def in_acting_order(changes: Changes) -> Changes:
    """Sort changes into the order in which they act. Those of the input come first."""
    return tuple(sorted(changes, key=lambda change: (_RANKS.get(change.family, -1), change.layers)))


def can_reshape(change: Change) -> bool:
    return change.family in _RESHAPING_NAMES


def _of_layers(network: Network, families: LayerFamilies) -> Iterator[Change]:
    for setting, family in families:
        changes = [
            change._replace(layers=(number,), family=_name(family))
            for number, layer in enumerate(network.layers, 1)
            if setting in layer.settings
            for change in family(layer)
        ]
        if len(network.layers) <= _MAX_LAYERS_TRIED_ALONE or len({change.layers for change in changes}) == 1:
            yield from changes
        yield from _in_every_layer(changes)


def _in_every_layer(changes: list[Change]) -> Iterator[Change]:
    """Combine the same change of several layers into one, since a bug in a program shows in every layer that it can."""
    same_changes: dict[str, dict[int, Change]] = {}
    for change in changes:
        if change.has_flags or change.bug:
            by_layer = same_changes.setdefault(repr(change.settings or change.explanation), {})
            by_layer.setdefault(change.layers[0], change)
    for by_layer in same_changes.values():
        if len(by_layer) > 1:
            parts = tuple(by_layer.values())
            yield parts[0]._replace(layers=tuple(by_layer), parts=parts, cost=parts[0].cost + 0.05)
