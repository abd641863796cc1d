"""A layer's figure as an exercise, in which the reader fills in every result.

Nothing in an exercise may depend on a result. So it is not made by removing numbers from the solution's sentences:
their words, and the cells that they highlight, would still tell which cell is a maximum.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from convcli.display import document
from convcli.explain.excerpt import Excerpt
from convcli.figures.description import AnimationStep, BoxKey, BoxTable, Figure, Panel, Sentence, short
from convcli.figures.sentences import joined, plain
from convcli.layers.activations import LINEAR
from convcli.layers.layer import sums_changes
from convcli.layers.settings import QUANTIZING, Family, settings_in
from convcli.notation import indexed

_TASK = "Fill in the empty cells."
_ALREADY_SUBTRACTED = {"input_zero", "kernel_zero"}  # The panels show the values without these.


def as_exercise(figure: Figure, excerpt: Excerpt, is_backward: bool) -> Figure:
    """Empty the results, and also the matrices of im2col, which the reader can make from the other panels."""
    *as_tensors, as_matrices = figure.equations
    equations = [
        [_emptied(part) if isinstance(part, Panel) and part.role == "result" else part for part in parts]
        for parts in as_tensors
    ]
    equations.append([_emptied(part) if isinstance(part, Panel) else part for part in as_matrices])
    exercise = figure._replace(equations=equations, is_exercise=True)

    further_steps = [] if is_backward else list(_further_steps(excerpt))
    if regularizer := is_backward and excerpt.layer.description.given.get("kernel_regularizer"):
        further_steps.append([plain(f"To dW, add the gradient of the regularizer {regularizer}.")])
    task = [[plain(_TASK)], *further_steps]
    steps = [AnimationStep(step.terms, task, caption=step.caption) for step in figure.steps]

    # The steps follow the window, so their terms are the same whatever the values are.
    terms_by_key: dict[BoxKey, list[Sequence[BoxKey]]] = defaultdict(list)
    for step in steps:
        for term in step.terms:
            for key in term:
                terms_by_key[key].append(term)

    def question(key: BoxKey, name: str) -> AnimationStep:
        return AnimationStep([[key], *terms_by_key[key]], [[plain(f"What is {name}?")], *further_steps])

    given = {box.key for box in exercise.every_box() if box.text}
    answers = {
        box.key: question(box.key, box.name)
        for box in exercise.every_box()
        if box.key not in given and not box.is_padding
    }
    still = AnimationStep([], task)
    if figure.explained is not None:
        tensor, *index = figure.explained
        still = answers.get(figure.explained) or question(figure.explained, indexed(tensor, index))  # db has no panel.
    return exercise._replace(steps=steps, answers=answers, still=still._replace(caption="exercise"))


def _emptied(panel: Panel) -> Panel:
    def emptied(table: BoxTable) -> BoxTable:
        return table._replace(boxes=[[box and box._replace(text="") for box in row] for row in table.boxes])

    return panel._replace(pages=list(map(emptied, panel.pages)))


def _further_steps(excerpt: Excerpt) -> Iterator[Sentence]:
    """State what happens between a sum and its output. A solution shows that only in its arithmetic."""
    layer = excerpt.layer
    description, epilogue = layer.description, layer.epilogue
    channels = excerpt.channels if description.transposed else excerpt.filters
    for change in sums_changes(layer):
        yield [plain(f"After each sum: {change}.")]
    if epilogue.bias is not None and epilogue.has_bias:
        biases = joined(([(short(epilogue.bias[channel].item()), "weights")] for channel in channels), ", ")
        whose = "the bias" if len(channels) == 1 else "each filter's bias"
        yield [plain(f"Add {whose} to the sums: "), *biases, plain(".")]
    if epilogue.activation.name != LINEAR.name:
        yield [plain(f"Apply the activation {epilogue.activation.name}.")]

    settings = []
    for name in settings_in(Family.QUANTIZING, Family.QUANTIZED_KERNEL, Family.TYPES):
        if name in description.given and name not in _ALREADY_SUBTRACTED:
            value = description.given[name]
            if name in QUANTIZING:
                numbers = np.ravel(getattr(description, name))
                shown = numbers[channels] if numbers.size > 1 else numbers
                value = document.listed([document.figure(number) for number in shown.tolist()])
            settings.append(f"{name.replace('_', ' ')} {value}")
    if settings:
        yield [plain(f"Store the output with these settings: {', '.join(settings)}.")]
