"""What is highlighted and said when the reader points at a box.

A result has its own step in `Figure.answers`. For any other box, the terms of all steps show what it is used for.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from convcli.figures.description import AnimationStep, Box, BoxKey, Figure, Role, Sentence
from convcli.figures.sentences import plain
from convcli.notation import counted

_MAX_NAMES = 4  # More cells of one tensor are counted, and not named.


def explanations(figure: Figure) -> dict[BoxKey, AnimationStep]:
    """Return the step that explains each box of a figure."""
    boxes = {box.key: box for box in figure.every_box()}
    roles = {box.key: panel.role for panel in figure.panels() for box in panel.every_box()}
    results = [box for key, box in boxes.items() if roles[key] == "result" and not box.is_padding]
    originals = {key: box.original.key for key, box in boxes.items() if box.original}
    copied_by_padding = {key: original for key, original in originals.items() if key[0] == original[0]}
    terms_by_key = _terms_by_key(figure, originals)

    steps = {}
    for key, box in boxes.items():
        if key in figure.answers:
            steps[key] = figure.answers[key]
            continue
        terms = terms_by_key[key]
        target_keys = {term[-1] for term in terms}
        targets = [result for result in results if result.key in target_keys]
        if box.is_padding and roles[key] == "result":
            working = [_about_padding_of_a_result(box)]
        else:
            working = _about_uses(box, roles[key], targets, figure.is_partial)
        if any(key == copied_by_padding.get(other) for term in terms for other in term):
            working.append([plain("The padding has copies of this cell. They are highlighted too.")])
        itself = [box.original.key, key] if box.original else [key]
        steps[key] = AnimationStep([itself, *terms], working)
    return steps


def _terms_by_key(figure: Figure, originals: dict[BoxKey, BoxKey]) -> dict[BoxKey, list[Sequence[BoxKey]]]:
    """For each box, list the terms that use it or a copy of it. `originals` gives each copy's source."""
    steps = chain(figure.steps, figure.answers.values())
    terms = dict.fromkeys(tuple(term) for step in steps for term in step.terms)
    terms_by_key: dict[BoxKey, list[Sequence[BoxKey]]] = defaultdict(list)
    for term in terms:
        for key in {*term, *(originals[key] for key in term if key in originals)}:
            terms_by_key[key].append(term)
    return terms_by_key


def _about_padding_of_a_result(box: Box) -> Sentence:
    outcome = f"goes to {box.original.name}" if box.original else "is dropped"
    return [plain(f"This cell is padding. Anything that is added here {outcome}.")]


def _about_uses(box: Box, role: Role, targets: list[Box], is_partial: bool) -> list[Sentence]:
    """Say what a box is a copy of, and which results it goes into."""
    lines: list[Sentence] = []
    subject = (box.name.replace("this", "This"), role)
    if box.original:
        original = "a padding cell" if box.original.is_padding else box.original.name
        lines.append([subject, plain(" is a copy of "), (original, role), plain(".")])
        subject = plain("It")
    if not targets:
        results = "any of the results that are shown" if is_partial else "any result"
        return [*lines, [subject, plain(f" is not used for {results}.")]]
    lines.append([subject, plain(f" is used to compute {_listed(targets)}.")])
    if is_partial and not box.original:
        lines.append([plain("The figure shows only a part of the layer, so it may be used for other results too.")])
    return lines


def _listed(boxes: list[Box]) -> str:
    """Name some boxes, as in "dx[0, 0], dx[0, 1] and 9 cells of dW"."""
    names_by_tensor: dict[str, list[str]] = defaultdict(list)
    for box in boxes:
        names_by_tensor[box.key[0]].append(box.name)
    parts = []
    for tensor, names in names_by_tensor.items():
        parts += names if len(names) <= _MAX_NAMES else [f"{counted(len(names), 'cell')} of {tensor}"]
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last
