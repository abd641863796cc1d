"""The result of checking a folder: a line for each layer, then the diagnosis of the first bad one."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

from convcli.check.folder import Checked
from convcli.check.folder_files import TENSORS
from convcli.display.document import Listing, Section
from convcli.display.verdict import Settings, verdict_facts, verdict_sections
from convcli.network import Network
from convcli.notation import commas, counted

_OTHERS_NAMED = 4


def _first_bad(checked: Sequence[Checked]) -> Checked | None:
    return next((each for each in checked if not each.verdict.match), None)


def folder_facts(
    checked: Sequence[Checked], runtimes: list[str] | None, words: Callable[[Settings], list[str]]
) -> dict[str, Any]:
    told = (bad := _first_bad(checked)) or checked[-1]
    facts = verdict_facts(str(told.path), told.verdict, words) | {
        "stage": f"{told.number}.{told.stage}" if told.number else "x"
    }
    mismatches = sorted({each.number for each in checked if not each.verdict.match})
    return facts | {"first_mismatch": bad and bad.number, "mismatches": mismatches, "runtimes": runtimes}


def folder_sections(
    network: Network,
    checked: Sequence[Checked],
    others: Sequence[Path],
    runtimes: list[str] | None,
    spelled: Callable[[Settings], str],
) -> Iterator[Section]:
    rows, shown = [], [each for each in checked if each.stage in TENSORS or not each.verdict.match]
    for number, name in enumerate(["input", *(each.kind for each in network.descriptions)]):
        own = [[each.path.name, _outcome(each)] for each in shown if each.number == number]
        rows += [[f"{number} {name}", *line] for line in own or [["", "no file"]] * bool(number)]
    facts = []
    if others:
        names = ", ".join(path.name for path in others[:_OTHERS_NAMED]) + ", ..." * (len(others) > _OTHERS_NAMED)
        facts.append(("not read", f"{counted(len(others), 'file')} named after no stage: {names}"))
    if runtimes is not None:
        facts.append(
            (
                "runtimes",
                f"{', '.join(runtimes)}: every file is reproduced" if runtimes else "none reproduces every file",
            )
        )
    yield Section(listing=Listing(["layer", "file", "result"], rows, left_aligned=3))
    if facts:
        yield Section(facts=facts)
    if bad := _first_bad(checked):
        earlier = f", or one without a file before it: {commas(bad.unseen)}" * bool(bad.unseen)
        yield Section("first bad layer", f"{bad.number}{earlier}" if bad.number else "0, the input")
        yield from verdict_sections(str(bad.path), bad.verdict, spelled)
    else:
        yield Section("match", f"ours agree with {counted(len(checked), 'file')}")


def _outcome(checked: Checked) -> str:
    if (found := checked.verdict.differences) is None:
        return "another shape"
    if found.total:
        return f"{found.total:,} of {prod(found.shape):,} differ, by up to {found.largest:.3g}"
    return f"match: off by up to {found.largest:.2g}, as allowed" if found.largest else "match"
