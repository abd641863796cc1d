"""Showing the result of a check, as text or as JSON: whether it matches, how it differs, and why.

A folder gets a line for each layer, followed by the diagnosis of the first bad file.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from convcli.check import patterns
from convcli.check.change import Cause, Change, settings_by_layer
from convcli.check.comparison import Comparison
from convcli.check.differences import Differences
from convcli.check.folder import TENSOR_STAGES, CheckedFile, IgnoredFile
from convcli.check.verdict import Verdict
from convcli.display.arithmetic import Writer
from convcli.display.document import Listing, Section, figure, listed
from convcli.display.shapes import size_section
from convcli.display.working import MAX_TERMS, Style, in_one_line, working
from convcli.explain.stages import is_gradient
from convcli.explain.worked_sum import WorkedSum, work_out_gradient, work_out_output
from convcli.files.vectors import jsonable
from convcli.geometry import Shape
from convcli.network.network import Network
from convcli.notation import commas, counted

_MAX_OTHER_FILES_NAMED = 4
# A mismatch is worked out only in an example that is quick to compute again.
_MAX_VALUES_WORKED_OUT = 2**12
_MAX_MACS_WORKED_OUT = 2**20

Settings = Mapping[int | None, Mapping[str, Any]]
"""Settings under the numbers of their layers. Those that are no layer's are under None."""


# One file.


def verdict_facts(name: str, verdict: Verdict, as_flags: Callable[[Settings], list[str]]) -> dict[str, Any]:
    """The JSON for the file with this name. `as_flags` turns settings into a command's arguments."""
    comparison, differences = verdict.comparison, verdict.differences
    causes = [
        {
            "explanation": "; ".join(_explanation(verdict, change) for change in cause.changes),
            "flags": as_flags(_settings_of(verdict, cause.changes)) if cause.imitable else [],
            "tools": [change.tools for change in cause.changes if change.tools],
        }
        for cause in verdict.causes
    ]
    facts = {
        "match": verdict.match,
        "file": name,
        "stage": str(comparison.stage.name),
        "shape": comparison.file.shape,
        "pattern": verdict.pattern or None,
        "causes": causes,
    }
    if differences is None:
        return facts | {"largest_difference": None, "tolerance": None}
    worst = [
        {
            "index": comparison.to_user_axes(difference.place),
            "ours": jsonable(difference.expected),
            "theirs": None if difference.actual is None else jsonable(difference.actual),
            "tolerance": difference.tolerance,
        }
        for difference in differences.worst
    ]
    return facts | {
        "largest_difference": jsonable(differences.largest_error),
        "tolerance": differences.max_tolerance,
        "differing": differences.total,
        "where": patterns.where(differences, comparison.engine_axes) if differences.total else None,
        "worst": worst,
    }


def verdict_sections(
    name: str, verdict: Verdict, as_text: Callable[[Settings], str], hint: str = ""
) -> Iterator[Section]:
    """The text for the file with this name. `as_text` spells settings, and `hint` is shown if there is no cause."""
    comparison, differences = verdict.comparison, verdict.differences
    stage = comparison.stage.name
    if differences and verdict.match:
        reference = "result" if stage.is_network_output else stage
        note = f"{name} is correct: it matches the expected {reference} in {_all_values(comparison.file.shape)}"
        yield Section("match", note, facts=_error_facts(differences))
        return

    checked = ("checked", name if stage.is_network_output else f"{name}, as {stage}")
    if differences is None:
        yield _wrong_shape(verdict, checked)
        yield from _expected_size(comparison)
    else:
        yield from _wrong_values(verdict, differences, checked)

    for index, cause in enumerate(verdict.causes):
        yield _cause_section(verdict, cause, "or else" if index else "cause", as_text)
    if len(verdict.causes) > 1:
        note = f"Each of these {len(verdict.causes)} causes gives your values. The simplest one is listed first."
        yield Section(lines=[note])
    if not verdict.searched:
        note = "convcli did not look for one, because this format changes pixels. Check a .png or .npy file instead."
        yield Section("no cause", note)
    elif not verdict.causes:
        note = "convcli tried the common mistakes, and none of them gives your values."
        if differences and differences.total == 1 < prod(differences.shape):
            note = "Only one value differs, so check the arithmetic of that value."
        yield Section("no cause", f"{note} {hint}".strip())


def _all_values(shape: Shape) -> str:
    return "its only value" if prod(shape) == 1 else f"all {prod(shape):,} values"


def _wrong_shape(verdict: Verdict, checked: tuple[str, str]) -> Section:
    comparison = verdict.comparison
    yours = f"{comparison.file.shape}, with {counted(prod(comparison.file.shape), 'value')}"
    expected = f"{comparison.user_shape}, with {counted(prod(comparison.shape), 'value')}"
    tensor = comparison.file.tensor
    lines = []
    if tensor.format == "bin" and not verdict.causes:
        lines.append(f"The file was read as {tensor.array.dtype}. To name another type, write FILE:TYPE.")
    note = f"The shape is wrong: you have {yours}, and it should be {expected}."
    return Section("mismatch", note, facts=[checked, ("pattern", verdict.pattern)], lines=lines)


def _expected_size(comparison: Comparison) -> Iterator[Section]:
    """Work out the output size of a single layer, if the user's rows and columns do not fit it."""
    layers = comparison.network.costs
    if len(layers) != 1 or not comparison.stage.name.is_network_output:
        return
    (costs,) = layers
    sides = set(costs.output[2:])
    is_flat = sum(size > 1 for size in comparison.file.shape) < min(len(costs.geometry), 2)
    if costs.geometry and not is_flat and not sides <= set(comparison.file.shape):
        size = size_section(costs)
        key = "H and W are the input's height and width, FH and FW the window's, and OH and OW the output's."
        yield size._replace(lines=[f"{key} P is the padding, and S is the stride.", *size.lines])


def _wrong_values(verdict: Verdict, differences: Differences, checked: tuple[str, str]) -> Iterator[Section]:
    """Say how many values are wrong and, in a small example, work out the first of them. The details follow."""
    total, size = differences.total, prod(differences.shape)
    count = f"{total:,} of {counted(size, 'value')} {'is' if total == 1 else 'are'} wrong"
    # Without a search, the file was compared with a picture as it would be written, and not with the sums.
    first = patterns.first_wrong(verdict.comparison) if size <= _MAX_VALUES_WORKED_OUT and verdict.searched else None
    if first is None:
        yield Section("mismatch", f"{count}.")
    else:
        yield _first_wrong_value(verdict.comparison, f"{count}:" if total == 1 else f"{count}. The first one:", *first)

    if first is not None and total == 1:  # One value has no pattern.
        yield Section(facts=[checked, *_error_facts(differences)])
        return
    facts = [checked, ("pattern", verdict.pattern), *_error_facts(differences)]
    yield Section(facts=facts)
    yield Section("wrong values", "those with the largest differences", listing=_worst_values(verdict, differences))
    if differences.map.size > 1:
        rows = [" ".join(map(_map_symbol, row)) for row in differences.map]
        key = "'#' is mostly wrong, '+' is partly wrong, and '.' is right."
        if differences.map.size == size:
            key = "'#' is a wrong value, and '.' is a right one."
        yield Section("where", "a map of your rows and columns", verbatim=rows, lines=[key])


def _first_wrong_value(comparison: Comparison, opening: str, place: Shape, expected: float, actual: float) -> Section:
    """Show the right sum in the same sentence if it is short, and else below."""
    where = patterns.place_in_words(comparison, place)
    write: Writer = repr if figure(actual) == figure(expected) else figure  # They may differ only in later digits.
    note = f"{opening} at {where} you have {write(actual)}, and it should be {write(expected)}"
    worked = _worked_out(comparison, comparison.to_user_axes(place))
    if worked is None:
        return Section("mismatch", f"{note}.")
    # The expected value may be more exact than the layer's own result.
    worked = worked._replace(value=expected)
    if short_sum := in_one_line(worked, write):
        return Section("mismatch", f"{note} {short_sum}.")
    return Section("mismatch", f"{note}:", working=working(worked, Style(write)))


def _worked_out(comparison: Comparison, index: Shape) -> WorkedSum | None:
    """Work out one expected value, if it is a short sum of an output or a gradient."""
    stage, layers = comparison.stage, comparison.network.layers
    if comparison.is_picture or not layers or sum(layer.costs.macs for layer in layers) > _MAX_MACS_WORKED_OUT:
        return None
    if stage.run is None:
        worked = work_out_output(comparison.network, index)
    elif stage.is_gradient:
        worked = work_out_gradient(stage.run, str(stage.name), commas(index))
    else:
        return None
    return worked if sum(group.term_count for group in worked.groups) <= MAX_TERMS else None


def _error_facts(differences: Differences) -> list[tuple[str, str]]:
    tolerance = f"up to {differences.max_tolerance:.3g}" if differences.max_tolerance else "0"
    return [("largest difference", f"{differences.largest_error:.3g}"), ("allowed difference", tolerance)]


def _worst_values(verdict: Verdict, differences: Differences) -> Listing:
    rows = []
    for _, place, expected, actual, tolerance in differences.worst:
        index = str(list(verdict.comparison.to_user_axes(place)))
        actual_and_error = ["x", ""] if actual is None else [figure(actual), figure(actual - expected)]
        rows.append([index, figure(expected), *actual_and_error, f"{tolerance:.3g}"])
    return Listing(["position", "expected", "yours", "difference", "allowed"], rows)


def _map_symbol(share_wrong: float) -> str:
    if share_wrong > 0.5:
        return "#"
    return "+" if share_wrong else "."


def _cause_section(verdict: Verdict, cause: Cause, title: str, as_text: Callable[[Settings], str]) -> Section:
    facts = []
    for index, change in enumerate(cause.changes):
        facts.append(("and" if index else title, _explanation(verdict, change)))
        if change.tools:
            facts.append(("", f"as in {change.tools}"))
    if cause.imitable:
        settings = as_text(_settings_of(verdict, cause.changes))
        return Section(facts=facts, verbatim=[f"To get your values, add: {settings}"])
    lines = []
    imitable_changes = [change for change in cause.changes if change.recomputes and change.has_flags]
    if cause.remedy:
        lines.append(cause.remedy)
    elif imitable_changes:
        settings = as_text(_settings_of(verdict, imitable_changes))
        lines.append(f"No setting reproduces all of this. This reproduces a part: {settings}")
    return Section(facts=facts, lines=lines)


def _explanation(verdict: Verdict, change: Change) -> str:
    """A change's explanation, with its layers if the network numbers them."""
    if not (verdict.comparison.network.numbered and change.layers):
        return change.explanation
    return f"in layer {listed(change.layers)}, {change.explanation}"


def _settings_of(verdict: Verdict, changes: Sequence[Change]) -> Settings:
    return settings_by_layer(changes, len(verdict.comparison.network.layers))


# A folder.


def folder_facts(
    checked: Sequence[CheckedFile],
    ignored: Sequence[IgnoredFile],
    runtimes: list[str] | None,
    as_flags: Callable[[Settings], list[str]],
) -> dict[str, Any]:
    """The JSON for a folder. It describes the first mismatch, or else the last match."""
    bad = _first_mismatch(checked)
    described = bad or checked[-1]
    is_unnumbered = described.stage in ("x", "dx", "dout")
    return verdict_facts(str(described.path), described.verdict, as_flags) | {
        "stage": described.stage if is_unnumbered else f"{described.number}.{described.stage}",
        "first_mismatch": None if bad is None else bad.number,
        "mismatches": sorted({file.number for file in checked if not file.verdict.match}),
        "runtimes": runtimes,
        "ignored": [str(file.path) for file in ignored],
    }


def folder_sections(
    network: Network,
    checked: Sequence[CheckedFile],
    ignored: Sequence[IgnoredFile],
    runtimes: list[str] | None,
    as_text: Callable[[Settings], str],
) -> Iterator[Section]:
    """The text for a folder. `runtimes` are those that reproduce every file, or None if none was tried."""
    yield Section(listing=Listing(["layer", "file", "result"], _folder_rows(network, checked), left_aligned=3))
    facts = [("not compared", line) for line in _ignored_lines(ignored)]
    if runtimes is not None:
        outcome = f"{', '.join(runtimes)}: every file is reproduced" if runtimes else "none reproduces every file"
        facts.append(("runtimes", outcome))
    if facts:
        yield Section(facts=facts)
    bad = _first_mismatch(checked)
    if bad is None:
        yield Section("match", f"No differences were found in {counted(len(checked), 'file')}.")
        return
    if is_gradient(bad.stage):
        yield Section("first bad gradient", f"{bad.stage}, of layer {bad.number}")
    else:
        note = str(bad.number) if bad.number else "0, the input"
        if bad.layers_without_file:
            note += f", or an earlier layer that has no file: {commas(bad.layers_without_file)}"
        yield Section("first bad layer", note)
    yield from verdict_sections(str(bad.path), bad.verdict, as_text)


def _first_mismatch(checked: Sequence[CheckedFile]) -> CheckedFile | None:
    return next((file for file in checked if not file.verdict.match), None)


def _folder_rows(network: Network, checked: Sequence[CheckedFile]) -> list[list[str]]:
    """The rows of the table. Outputs and gradients always have one, and other stages only if they differ."""
    labels = ["0 input", *(f"{number} {layer.kind}" for number, layer in enumerate(network.descriptions, 1))]
    gradients = [file for file in checked if is_gradient(file.stage)]
    forward = [file for file in checked if not is_gradient(file.stage)]
    shown = [file for file in forward if file.stage in TENSOR_STAGES or not file.verdict.match]
    rows = []
    for number, label in enumerate(labels):
        files = [file for file in shown if file.number == number]
        rows += [[label, file.path.name, _outcome(file.verdict)] for file in files]
        if number and not files:
            rows.append([label, "", "no file"])
    return rows + [[labels[file.number], file.path.name, _outcome(file.verdict)] for file in gradients]


def _ignored_lines(ignored: Sequence[IgnoredFile]) -> Iterator[str]:
    """Name every ignored file that looks like a stage, and a few of the others."""
    names_by_reason: dict[str, list[str]] = {}
    for path, reason in ignored:
        names_by_reason.setdefault(reason, []).append(path.name)
    others = names_by_reason.pop("", [])
    for reason, names in names_by_reason.items():
        yield f"{'each is ' if len(names) > 1 else ''}{reason}: {', '.join(names)}"
    if others:
        shown = others if len(others) <= _MAX_OTHER_FILES_NAMED else [*others[:_MAX_OTHER_FILES_NAMED], "..."]
        yield f"{counted(len(others), 'file')} whose name is not a stage's: {', '.join(shown)}"


def _outcome(verdict: Verdict) -> str:
    differences = verdict.differences
    if differences is None:
        return "wrong shape"
    error = differences.largest_error
    if differences.total:
        return f"{differences.total:,} of {prod(differences.shape):,} are wrong, by up to {error:.3g}"
    return f"match: differs by up to {error:.2g}, which is allowed" if error else "match"
