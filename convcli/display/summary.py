"""The few lines that say what was read, what was done and what came of it."""

from collections.abc import Iterator, Sequence

from convcli.analysis.problem import Problem
from convcli.display.document import counted
from convcli.display.shapes import describe_window, unread_note
from convcli.formats.reading import is_standard_input
from convcli.geometry import Window
from convcli.layers.activations import LINEAR
from convcli.layers.convolution import ConvStep
from convcli.layers.frames import Frame
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step
from convcli.layers.weights import spelled
from convcli.notation import times

Facts = Iterator[tuple[str, str]]

_ALPHA = {
    "weighted": "colour is weighted by alpha, and alpha is filtered too",
    "kept": "alpha is kept as it is at each window's centre",
    "dropped": "the layer reads the colour channels and leaves alpha out",
}


def axes_of(frame: Frame) -> str:
    return f"({', '.join(frame.axes.upper())})"


def input_facts(name: str, problem: Problem, has_layout: bool = True) -> Facts:
    name = "standard input" if is_standard_input(name) else name if len(name) < 200 else f"{name[:60]}..."
    described = f"{name}: {problem.input_shape} {problem.tensor.array.dtype.name}" + (
        " with alpha" if problem.chain.input.opaque else ""
    )
    if has_layout:
        described += f" as {axes_of(problem.frame)}"
        if problem.frame.rank > 2:
            described += f", layout {problem.frame.layout}" + (
                f": {problem.layout_reason}" if problem.layout_reason else ""
            )
    yield "input", described
    yield from (("note", note) for note in problem.tensor.notes)
    if problem.reading.scaling:
        yield "scaled", f"to (x * scale - mean) / std, in {problem.x.dtype}"


def layer_facts(steps: Sequence[Step], paths: Sequence[str], numbered: bool) -> Facts:
    for index, step in enumerate(steps):
        assert isinstance(step, ConvStep | PoolStep)
        label = (f"{index + 1} " if numbered else "") + step.costs.name
        window = describe_window(step.plan) + (describe_border(step.layer.window) if any(step.plan.pad) else "")
        if isinstance(step, ConvStep):
            path = f"; path: {paths[index]}" if paths else ""
            yield label, ", ".join([_describe_weights(step), window, *_describe_extras(step)]) + path
        else:
            yield (
                label,
                f"{'average' if step.layer.average else 'maximum'} of each {times(step.plan.size)} window, {window}",
            )
        if step.alpha in _ALPHA:
            yield "alpha", f"{_ALPHA[step.alpha]} (--alpha channel makes it plain data)"
        if note := unread_note(step.plan):
            yield "note", note


def output_facts(problem: Problem, destination: str = "") -> Facts:
    described = f"{problem.output_shape} {problem.chain.output.dtype.name}"
    if problem.output_frame != problem.frame:
        described += f" as {axes_of(problem.output_frame)}"
    yield "output", f"{described} -> {destination}" if destination else described


def describe_border(window: Window) -> str:
    mode, value = window.border
    return f" ({mode})" if mode != "zeros" else "" if value is None else f" (value {value:g})"


def _describe_weights(step: ConvStep) -> str:
    size = times(step.plan.size)
    if step.per_channel:
        return f"{size} kernel" + (" on each channel" if step.filters > 1 else "")
    groups = f" in {step.groups} groups" if step.groups > 1 else ""
    reads = f"{counted(step.filters, 'filter')} of {size} over {counted(step.kernels.shape[1], 'channel')}{groups}"
    return f"{reads}, weights as {spelled(step.given.axes)}"


def _describe_extras(step: ConvStep) -> list[str]:
    layer, turn = step.layer, step.layer.turn
    extras = {
        "reflattened": turn.reflatten,
        "transposed": turn.transpose,
        "flipped": turn.flip_rows or turn.flip_columns,
        "normalized": layer.normalize,
        "bias": step.biased,
        layer.activation.name: layer.activation is not LINEAR,
    }
    return [words for words, applies in extras.items() if applies]
