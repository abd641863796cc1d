"""The result of checking a folder: a line for each layer, then the diagnosis of the first bad one."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from convcli.check.folder import Checked
from convcli.check.folder_files import TENSORS, Ignored
from convcli.display.document import Listing, Section
from convcli.display.verdict import Settings, verdict_facts, verdict_sections
from convcli.network import Network
from convcli.notation import commas, counted
from convcli.trace.stages import is_gradient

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
