"""Combinations of changes, cheapest first."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice

from convcli.check.causes import FAMILIES, INPUT_FAMILIES, SHAPING_FAMILIES, data
from convcli.check.causes.change import Change, Changes
from convcli.network import Network

Family = list[Change]

MOST_COST = 4.5
_MOST_CANDIDATES = 2500
_PARAMETERS_PER_CANDIDATE = 100_000  # Rearranging this many weights takes as long as the rest of a probe.
_LAYERS_TRIED_ALONE = 40  # In a deeper network, only what is wrong in every layer is looked for.


def cost_of(changes: Sequence[Change]) -> float:
    return sum(change.cost for change in changes)


def candidates(network: Network, is_picture: bool, has_right_size: Callable[[Changes], bool]) -> Iterator[Changes]:
    """As many as can be probed in a few seconds."""
    effort = sum(1 + layer.costs.parameters / _PARAMETERS_PER_CANDIDATE for layer in network.layers) ** 0.75
    budget = max(150 if len(network.layers) <= _LAYERS_TRIED_ALONE else 20, int(_MOST_CANDIDATES / effort))
    shaping = [] if is_picture else [list(data.output_order(network))]
    others = [list(family(network)) for family in INPUT_FAMILIES] + ([data.PIXEL_RANGES] if is_picture else [])
    shaping += _of_layers(network, SHAPING_FAMILIES)
    others += _of_layers(network, FAMILIES)
    starts = filter(has_right_size, islice(_cheapest_first([()], shaping), budget // 4))
    return islice(_cheapest_first(list(starts), others), budget)


def _of_layers(network: Network, families: list[tuple[str, Callable[..., Iterator[Change]]]]) -> Iterator[Family]:
    for setting, changes_to in families:
        per_layer = [
            [change._replace(layers=(number,)) for change in changes_to(layer)]
            for number, layer in enumerate(network.layers, 1)
            if setting in layer.settings
        ]
        if len(network.layers) <= _LAYERS_TRIED_ALONE or len(per_layer) == 1:
            yield from per_layer
        yield _in_every_layer(per_layer)


def _in_every_layer(per_layer: list[Family]) -> Family:
    """One mistake in a program shows in all the layers that it can."""
    alike: dict[str, Family] = {}
    for change in (change for family in per_layer for change in family):
        alike.setdefault(repr(change.settings), []).append(change)
    return [
        same[0]._replace(layers=tuple(each.layers[0] for each in same), cost=same[0].cost + 0.05)
        for same in alike.values()
        if len(same) > 1
    ]


def _cheapest_first(starts: list[Changes], families: list[Family]) -> Iterator[Changes]:
    """Each start with at most one change from each family."""
    arrival = count()
    queue = sorted((cost_of(start), next(arrival), 0, start) for start in starts)
    while queue:
        cost, _, first_free, changes = heapq.heappop(queue)
        yield changes
        for next_free, family in enumerate(families[first_free:], first_free + 1):
            for change in family:
                if cost + change.cost <= MOST_COST:
                    heapq.heappush(queue, (cost + change.cost, next(arrival), next_free, (*changes, change)))
