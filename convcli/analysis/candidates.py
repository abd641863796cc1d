"""Combinations of faults, cheapest first."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice

from convcli.analysis.effects.effect import Effect
from convcli.analysis.faults import INPUT_FAMILIES, LAYER_FAMILIES, data
from convcli.analysis.faults.fault import Fault
from convcli.analysis.problem import Problem

Combination = tuple[Fault, ...]
Family = list[Fault]

MOST_COST = 4.5
_MOST_CANDIDATES = 2500
_PARAMETERS_PER_CANDIDATE = 100_000  # Rearranging this many weights takes as long as the rest of a probe.


def cost_of(parts: Sequence[Fault | Effect]) -> float:
    return sum(part.cost for part in parts)


def candidates(
    problem: Problem, is_picture: bool, has_right_size: Callable[[Combination], bool]
) -> Iterator[Combination]:
    """As many as can be probed in a few seconds."""
    effort = sum(1 + step.costs.parameters / _PARAMETERS_PER_CANDIDATE for step in problem.chain.steps) ** 0.75
    budget = max(150, int(_MOST_CANDIDATES / effort))
    shaping, others = _families(problem, is_picture)
    starts = filter(has_right_size, islice(_cheapest_first([()], shaping), budget // 4))
    return islice(_cheapest_first(list(starts), others), budget)


def command_words(combination: Combination, numbered: bool) -> list[str]:
    words = []
    for fault in combination:
        if numbered and fault.layers:
            words += [word for layer in fault.layers for word in ("--amend", f"{layer + 1}: {fault.flags}")]
        else:
            words += fault.flags.split()
    return words


def _families(problem: Problem, is_picture: bool) -> tuple[list[Family], list[Family]]:
    """Those that can change the shape, and the others."""
    shaping = [] if is_picture else [list(data.output_order(problem))]
    others = [list(family(problem)) for family in INPUT_FAMILIES] + ([data.PIXEL_RANGES] if is_picture else [])
    for family in LAYER_FAMILIES:
        per_layer = [
            [fault._replace(layers=(index,)) for fault in family.faults(step)]
            for index, step in enumerate(problem.chain.steps)
            if isinstance(step, family.concerns)
        ]
        (shaping if family.reshapes else others).extend([*per_layer, _in_every_layer(per_layer)])
    return shaping, others


def _in_every_layer(per_layer: list[Family]) -> Family:
    """One mistake in a program shows in all the layers that it can."""
    alike: dict[str, Family] = {}
    for fault in (fault for family in per_layer for fault in family):
        alike.setdefault(fault.flags, []).append(fault)
    return [
        same[0]._replace(layers=tuple(each.layers[0] for each in same), cost=same[0].cost + 0.05)
        for same in alike.values()
        if len(same) > 1
    ]


def _cheapest_first(starts: list[Combination], families: list[Family]) -> Iterator[Combination]:
    """Each start with at most one fault from each family."""
    arrival = count()
    queue = sorted((cost_of(start), next(arrival), 0, start) for start in starts)
    while queue:
        cost, _, first_free, combination = heapq.heappop(queue)
        yield combination
        for next_free, family in enumerate(families[first_free:], first_free + 1):
            for fault in family:
                if cost + fault.cost <= MOST_COST:
                    heapq.heappush(queue, (cost + fault.cost, next(arrival), next_free, (*combination, fault)))
