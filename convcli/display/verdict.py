"""The result of a check: whether it matches, how it differs, and why."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from convcli.check import patterns
from convcli.check.change import Cause, Change, merged_settings
from convcli.check.differences import Differences
from convcli.check.folder import TENSORS, Checked, Ignored
from convcli.check.verdict import Verdict
from convcli.display.document import Listing, Section, figure
from convcli.explain.stages import is_gradient
from convcli.files.vectors import jsonable
from convcli.network.network import Network
from convcli.notation import commas, counted

Settings = Mapping[int | None, Mapping[str, Any]]
"""Under the numbers of their layers, or under None."""


def settings_of(verdict: Verdict, changes: Sequence[Change]) -> Settings:
    return merged_settings(changes, len(verdict.comparison.network.layers))


def verdict_facts(name: str, verdict: Verdict, words: Callable[[Settings], list[str]]) -> dict[str, Any]:
    comparison = verdict.comparison
    causes = [
        {
            "explanation": "; ".join(_explained(part, comparison.network.numbered) for part in cause.changes),
            "flags": words(settings_of(verdict, cause.changes)) if cause.imitable else [],
            "tools": [part.tools for part in cause.changes if part.tools],
        }
        for cause in verdict.causes
    ]
    facts = {"match": verdict.match, "file": name, "stage": comparison.stage.name, "shape": comparison.file.shape}
    facts |= {"pattern": verdict.pattern or None, "causes": causes}
    if (found := verdict.differences) is None:
        return facts | {"largest_difference": None, "tolerance": None}
    facts |= {"largest_difference": jsonable(found.largest), "tolerance": found.tolerance}
    worst = [
        {
            "index": comparison.own(each.place),
            "ours": jsonable(each.ours),
            "theirs": None if each.theirs is None else jsonable(each.theirs),
            "tolerance": each.tolerance,
        }
        for each in found.worst
    ]
    where = patterns.where(found, comparison.engine_axes) if found.total else None
    return facts | {"differing": found.total, "where": where, "worst": worst}


def verdict_sections(
    name: str, verdict: Verdict, spelled: Callable[[Settings], str], hint: str = ""
) -> Iterator[Section]:
    """`spelled` says how to give settings, and `hint` what to do where there is no cause."""
    comparison, found = verdict.comparison, verdict.differences
    values, stage = counted(prod(comparison.file.shape), "value"), comparison.stage.name
    ours = "ours" if stage == "out" else f"our {stage}"
    if found and verdict.match:
        yield Section("match", f"{name} agrees with {ours} in all {values}", facts=_sizes(found))
        return
    pattern = [("pattern", verdict.pattern)]
    if found is None:
        own = f"{comparison.own_shape}, {counted(prod(comparison.shape), 'value')}"
        is_dump = comparison.file.tensor.format == "bin" and not verdict.causes
        reading = f"Its words were read as {comparison.file.tensor.array.dtype}. Another type may follow its name."
        note = f"{name} has shape {comparison.file.shape}, {values}; {ours} has {own}"
        yield Section("mismatch", note, facts=pattern, lines=[reading] * is_dump)
    else:
        note = f"{name} differs{'' if stage == 'out' else f' from {ours}'} in {found.total:,} of {values}"
        yield Section("mismatch", note, facts=pattern + _sizes(found), listing=_worst(verdict, found))
        if found.map.size > 1:
            picture = [" ".join("#" if share > 0.5 else "+" if share else "." for share in row) for row in found.map]
            yield Section("where", "in the plane: # most values differ, + some, . none", verbatim=picture)
    for index, cause in enumerate(verdict.causes):
        yield _cause(verdict, cause, "or else" if index else "cause", spelled)
    if len(verdict.causes) > 1:
        yield Section(lines=[f"These values cannot tell the {len(verdict.causes)} apart. The simplest is first."])
    if not verdict.searched:
        yield Section(
            "no cause", "None was searched for, as this format alters pixels. Check a .png or .npy file instead."
        )
    elif not verdict.causes:
        yield Section("no cause", f"None of the known slips gives these values. {hint}".strip())


def _sizes(found: Differences) -> list[tuple[str, str]]:
    allowed = f"up to {found.tolerance:.3g}" if found.tolerance else "0"
    return [("largest difference", f"{found.largest:.3g}"), ("tolerance", allowed)]


def _worst(verdict: Verdict, found: Differences) -> Listing:
    rows = []
    for each in found.worst:
        theirs = ["x", ""] if each.theirs is None else [figure(each.theirs), figure(each.theirs - each.ours)]
        rows.append(
            [str(list(verdict.comparison.own(each.place))), figure(each.ours), *theirs, f"{each.tolerance:.3g}"]
        )
    return Listing(["worst at", "ours", "theirs", "difference", "tolerance"], rows)


def _cause(verdict: Verdict, cause: Cause, title: str, spelled: Callable[[Settings], str]) -> Section:
    facts = []
    for index, part in enumerate(cause.changes):
        facts.append(("and" if index else title, _explained(part, verdict.comparison.network.numbered)))
        facts += [("", f"as in {part.tools}")] if part.tools else []
    if cause.imitable:
        return Section(
            facts=facts, verbatim=[f"To reproduce the file, add: {spelled(settings_of(verdict, cause.changes))}"]
        )
    partial = [change for change in cause.changes if change.recomputes and change.has_words]
    some = f"No setting imitates all of this; {spelled(settings_of(verdict, partial))} does a part." if partial else ""
    return Section(facts=facts, lines=[line] if (line := cause.remedy or some) else [])


def _explained(part: Change, numbered: bool) -> str:
    if not (numbered and part.layers):
        return part.explanation
    *others, last = map(str, part.layers)
    return f"in layer {', '.join(others)}{' and ' * bool(others)}{last}, {part.explanation}"


# The result of checking a folder: a line for each layer, then the diagnosis of the first bad one.


_OTHERS_NAMED = 4


def _first_bad(checked: Sequence[Checked]) -> Checked | None:
    return next((each for each in checked if not each.verdict.match), None)


def folder_facts(
    checked: Sequence[Checked],
    ignored: Sequence[Ignored],
    runtimes: list[str] | None,
    words: Callable[[Settings], list[str]],
) -> dict[str, Any]:
    bad = _first_bad(checked)
    told = bad or checked[-1]
    return verdict_facts(str(told.path), told.verdict, words) | {
        "stage": told.stage if told.stage in ("x", "dx", "dout") else f"{told.number}.{told.stage}",
        "first_mismatch": bad and bad.number,
        "mismatches": sorted({each.number for each in checked if not each.verdict.match}),
        "runtimes": runtimes,
        "ignored": [str(each.path) for each in ignored],
    }


def folder_sections(
    network: Network,
    checked: Sequence[Checked],
    ignored: Sequence[Ignored],
    runtimes: list[str] | None,
    spelled: Callable[[Settings], str],
) -> Iterator[Section]:
    yield Section(listing=Listing(["layer", "file", "result"], _rows(network, checked), left_aligned=3))
    facts = [("not compared", line) for line in _ignored_lines(ignored)]
    if runtimes is not None:
        outcome = f"{', '.join(runtimes)}: every file is reproduced" if runtimes else "none reproduces every file"
        facts.append(("runtimes", outcome))
    if facts:
        yield Section(facts=facts)
    bad = _first_bad(checked)
    if bad is None:
        yield Section("match", f"ours agree with {counted(len(checked), 'file')}")
        return
    if is_gradient(bad.stage):
        yield Section("first bad gradient", f"{bad.stage}, of layer {bad.number}")
    else:
        earlier = f", or one without a file before it: {commas(bad.unseen)}" if bad.unseen else ""
        yield Section("first bad layer", f"{bad.number}{earlier}" if bad.number else "0, the input")
    yield from verdict_sections(str(bad.path), bad.verdict, spelled)


def _rows(network: Network, checked: Sequence[Checked]) -> list[list[str]]:
    """Outputs and gradients always have a row, and other stages only if they differ."""
    names = ["0 input", *(f"{number} {each.kind}" for number, each in enumerate(network.descriptions, 1))]
    gradients = [each for each in checked if is_gradient(each.stage)]
    forward = [each for each in checked if not is_gradient(each.stage)]
    rows = []
    for number, name in enumerate(names):
        shown = [
            each for each in forward if each.number == number and (each.stage in TENSORS or not each.verdict.match)
        ]
        rows += [[name, each.path.name, _outcome(each)] for each in shown]
        if number and not shown:
            rows.append([name, "", "no file"])
    return rows + [[names[each.number], each.path.name, _outcome(each)] for each in gradients]


def _ignored_lines(ignored: Sequence[Ignored]) -> Iterator[str]:
    """Every file that looks like a stage is named. Of the others, a few are enough."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in ignored:
        by_reason.setdefault(reason, []).append(path.name)
    others = by_reason.pop("", [])
    for reason, names in by_reason.items():
        yield f"{'each is ' if len(names) > 1 else ''}{reason}: {', '.join(names)}"
    if others:
        shown = others if len(others) <= _OTHERS_NAMED else [*others[:_OTHERS_NAMED], "..."]
        yield f"{counted(len(others), 'file')} named after no stage: {', '.join(shown)}"


def _outcome(checked: Checked) -> str:
    if (found := checked.verdict.differences) is None:
        return "another shape"
    if found.total:
        return f"{found.total:,} of {prod(found.shape):,} differ, by up to {found.largest:.3g}"
    return f"match: off by up to {found.largest:.2g}, as allowed" if found.largest else "match"
