"""The result of a check: whether it matches, where it differs, and why."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from convcli.check.causes.change import Cause, Change
from convcli.check.differences import Differences
from convcli.check.verdict import Verdict
from convcli.display.document import Listing, Section, figure
from convcli.errors import setting
from convcli.formats.vectors import jsonable
from convcli.network import Network
from convcli.notation import commas, counted

Words = Callable[[Sequence[Change]], list[str]]
"""What the user has to add to make these changes."""


def verdict_facts(name: str, verdict: Verdict, network: Network, words: Words) -> dict[str, Any]:
    numbered = network.numbered
    causes = [
        {
            "explanation": "; ".join(_explained(part, numbered) for part in cause.changes),
            "flags": words(cause.changes) if cause.imitable else [],
            "tools": [part.tools for part in cause.changes if part.tools],
        }
        for cause in verdict.causes
    ]
    facts = {"match": verdict.match, "file": name, "stage": "out", "causes": causes, "shape": verdict.their_shape}
    if (found := verdict.differences) is None:
        return facts | {"largest_difference": None, "tolerance": None}
    facts |= {"largest_difference": jsonable(found.largest), "tolerance": found.tolerance}
    worst = [
        {
            "index": network.output_layout.own(each.place),
            "ours": jsonable(each.ours),
            "theirs": jsonable(each.theirs),
            "tolerance": each.tolerance,
        }
        for each in found.worst
    ]
    return facts | {"differing": found.total, "where": _where(found) if found.total else None, "worst": worst}


def verdict_sections(name: str, verdict: Verdict, network: Network, words: Words) -> Iterator[Section]:
    found, total = verdict.differences, prod(verdict.their_shape)
    if found and verdict.match:
        yield Section("match", f"{name} agrees with ours in all {counted(total, 'value')}", facts=_sizes(found))
        return
    if found is None:
        yield _other_shape(name, verdict, network)
    else:
        rows = [
            [
                str(list(network.output_layout.own(each.place))),
                figure(each.ours),
                figure(each.theirs),
                figure(each.theirs - each.ours),
                f"{each.tolerance:.3g}",
            ]
            for each in found.worst
        ]
        note = f"{name} differs in {found.total:,} of {counted(total, 'value')}: {_where(found)}"
        table = Listing(["worst at", "ours", "theirs", "difference", "tolerance"], rows)
        yield Section("mismatch", note, facts=_sizes(found), listing=table)
        if found.map.size > 1:
            picture = [" ".join("#" if share > 0.5 else "+" if share else "." for share in row) for row in found.map]
            yield Section("where", "in the output's plane: # most values differ, + some, . none", verbatim=picture)
    for index, cause in enumerate(verdict.causes):
        yield _cause(cause, "or else" if index else "cause", network.numbered, words)
    if not verdict.searched:
        yield Section(
            "no cause", "was searched for, as this file's format alters pixels. Check a .png or .npy file instead."
        )
    elif not verdict.causes:
        worst = commas(network.output_layout.own(found.worst[0].place)) if found else "INDEX"
        yield Section(
            "no cause",
            f"that is known reproduces the file. {setting('explain', worst)} works out one of our values by hand.",
        )


def _sizes(found: Differences) -> list[tuple[str, str]]:
    allowed = f"up to {found.tolerance:.3g}" if found.tolerance else "0"
    return [("largest difference", f"{found.largest:.3g}"), ("tolerance", allowed)]


def _other_shape(name: str, verdict: Verdict, network: Network) -> Section:
    theirs, ours = (
        f"{shape}, {counted(prod(shape), 'value')}" for shape in (verdict.their_shape, network.output_shape)
    )
    is_dump = name.lower().endswith(".bin") and not verdict.causes
    hint = f"Its words were read as {network.output.dtype}, unless another type follows its name."
    return Section("mismatch", f"{name} has shape {theirs}; ours has {ours}", lines=[hint] if is_dump else [])


def _cause(cause: Cause, title: str, numbered: bool, words: Words) -> Section:
    facts = []
    for index, part in enumerate(cause.changes):
        facts.append(("and" if index else title, _explained(part, numbered)))
        facts += [("", f"as in {part.tools}")] if part.tools else []
    if cause.imitable:
        return Section(facts=facts, verbatim=[f"To reproduce the file, add: {shlex.join(words(cause.changes))}"])
    if cause.remedy:
        return Section(facts=facts, lines=[cause.remedy])
    partial = words([change for change in cause.changes if not change.effect])
    return Section(
        facts=facts,
        lines=["No flag imitates this" + (f" whole; {shlex.join(partial)} does a part." if partial else ".")],
    )


def _explained(part: Change, numbered: bool) -> str:
    if numbered and part.layers:
        return f"in layer {' and '.join(map(str, part.layers))}, {part.explanation}"
    return part.explanation


def _where(found: Differences) -> str:
    places = [] if found.interior else ["only at the border"]
    for noun, counts in (("channel", found.per_channel), ("image", found.per_image)):
        wrong = np.flatnonzero(counts)
        if len(wrong) < len(counts) and len(wrong) <= 4:
            places.append(f"only in {noun}{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))}")
    return ", ".join(places) or ("everywhere" if (found.map > 0).mean() > 0.75 else "in some places")
