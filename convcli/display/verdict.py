"""The result of `--check`: whether it matches, where it differs, and why."""

import shlex
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from convcli.analysis.candidates import command_words
from convcli.analysis.diagnosis import Cause, Verdict
from convcli.analysis.differences import Differences
from convcli.analysis.effects.effect import Effect
from convcli.analysis.faults.fault import Fault
from convcli.analysis.problem import Problem
from convcli.display.document import Listing, Section, counted, figure
from convcli.formats.vectors import jsonable


def verdict_facts(name: str, verdict: Verdict, problem: Problem) -> dict[str, Any]:
    numbered = problem.chain.numbered
    causes = [
        {
            "explanation": "; ".join(_explained(part, numbered) for part in cause.parts),
            "flags": cause.flags,
            "tools": [part.tools for part in cause.parts if part.tools],
        }
        for cause in verdict.causes
    ]
    facts = {"match": verdict.match, "file": name, "stage": "out", "causes": causes, "shape": verdict.their_shape}
    if (found := verdict.differences) is None:
        return facts | {"largest_difference": None, "tolerance": None}
    facts |= {"largest_difference": jsonable(found.largest), "tolerance": found.tolerance}
    worst = [
        {
            "index": problem.output_frame.arrange(each.place),
            "ours": jsonable(each.ours),
            "theirs": jsonable(each.theirs),
            "tolerance": each.tolerance,
        }
        for each in found.worst
    ]
    return facts | {"differing": found.total, "where": _where(found) if found.total else None, "worst": worst}


def verdict_sections(name: str, verdict: Verdict, problem: Problem) -> Iterator[Section]:
    found, total = verdict.differences, prod(verdict.their_shape)
    if found and verdict.match:
        yield Section("match", f"{name} agrees with ours in all {counted(total, 'value')}", facts=_sizes(found))
        return
    if found is None:
        yield _other_shape(name, verdict, problem)
    else:
        rows = [
            [
                str(list(problem.output_frame.arrange(each.place))),
                figure(each.ours),
                figure(each.theirs),
                figure(each.theirs - each.ours),
                f"{each.tolerance:.3g}",
            ]
            for each in found.worst
        ]
        note = f"{name} differs in {found.total:,} of {counted(total, 'value')}: {_where(found)}"
        table = Listing(["worst at", "ours", "theirs", "difference", "tolerance"], rows)
        yield Section("mismatch", note, facts=_sizes(found), figure=table)
        if found.map.size > 1:
            picture = [" ".join("#" if share > 0.5 else "+" if share else "." for share in row) for row in found.map]
            yield Section("where", "in the output's plane: # most values differ, + some, . none", verbatim=picture)
    for index, cause in enumerate(verdict.causes):
        yield _cause(cause, "or else" if index else "cause", problem.chain.numbered)
    if not verdict.searched:
        yield Section(
            "no cause", "was searched for, as this file's format alters pixels. Check a .png or .npy file instead."
        )
    elif not verdict.causes:
        worst = ",".join(map(str, problem.output_frame.arrange(found.worst[0].place))) if found else "INDEX"
        yield Section(
            "no cause", f"that is known reproduces the file. --explain {worst} works out one of our values by hand."
        )


def _sizes(found: Differences) -> list[tuple[str, str]]:
    allowed = f"up to {found.tolerance:.3g}" if found.tolerance else "0"
    return [("largest difference", f"{found.largest:.3g}"), ("tolerance", allowed)]


def _other_shape(name: str, verdict: Verdict, problem: Problem) -> Section:
    theirs, ours = (
        f"{shape}, {counted(prod(shape), 'value')}" for shape in (verdict.their_shape, problem.output_shape)
    )
    is_dump = name.lower().endswith(".bin") and not verdict.causes
    hint = f"Its words were read as {problem.chain.output.dtype}, unless --check-type names another type."
    return Section("mismatch", f"{name} has shape {theirs}; ours has {ours}", lines=[hint] if is_dump else [])


def _cause(cause: Cause, title: str, numbered: bool) -> Section:
    facts = []
    for index, part in enumerate(cause.parts):
        facts.append(("and" if index else title, _explained(part, numbered)))
        facts += [("", f"as in {part.tools}")] if part.tools else []
    if cause.flags:
        return Section(facts=facts, verbatim=[f"To reproduce the file, add: {shlex.join(cause.flags)}"])
    if cause.remedy:
        return Section(facts=facts, lines=[cause.remedy])
    partial = command_words(tuple(part for part in cause.parts if isinstance(part, Fault)), numbered)
    return Section(
        facts=facts,
        lines=["No flag imitates this" + (f" whole; {shlex.join(partial)} does a part." if partial else ".")],
    )


def _explained(part: Fault | Effect, numbered: bool) -> str:
    if numbered and isinstance(part, Fault) and part.layers:
        return f"in layer {' and '.join(str(layer + 1) for layer in part.layers)}, {part.explanation}"
    return part.explanation


def _where(found: Differences) -> str:
    places = [] if found.interior else ["only at the border"]
    for noun, counts in (("channel", found.per_channel), ("image", found.per_image)):
        wrong = np.flatnonzero(counts)
        if len(wrong) < len(counts) and len(wrong) <= 4:
            places.append(f"only in {noun}{'s' * (len(wrong) > 1)} {', '.join(map(str, wrong))}")
    return ", ".join(places) or ("everywhere" if (found.map > 0).mean() > 0.75 else "in some places")
