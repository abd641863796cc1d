"""Computing a problem's result, and sending it where it is to go."""

from math import prod
from typing import Any, NamedTuple

from convcli import limits
from convcli.analysis.problem import Problem
from convcli.engine.arrays import Allocate, Readable, ordered
from convcli.engine.job import Copy, fill
from convcli.engine.tiles import INTERLEAVED, Tile
from convcli.formats.outbox import Outbox, anywhere
from convcli.formats.writing import PICTURE_FORMATS, Destination, PictureStyle, TensorFile
from convcli.layers.chain import Pass

_SMALL_VALUES = 2**26


class Result(NamedTuple):
    stages: list[Readable]
    paths: list[str]
    notes: list[tuple[str, str]]


def produce(
    problem: Problem, outbox: Outbox, destination: Destination | None, style: PictureStyle, keep: bool
) -> Result:
    """If `keep`, every stage is held. Otherwise one may be computed again where it is read."""
    if destination is None:
        return Result(*_compute(problem, anywhere, keep), [])
    if destination.format in PICTURE_FORMATS:
        return _write_picture(problem, outbox, destination, style, keep)
    file = TensorFile(outbox, destination)
    done = _compute(problem, file.allocate, keep)
    out: Any = done.stages[-1]
    file.save(problem.output_frame.from_engine(out), problem.output_frame.axes)
    return Result(*done, [])


def is_small(problem: Problem) -> bool:
    """A larger result that nobody keeps is only computed where it is shown."""
    return sum(prod(step.output.shape) for step in problem.chain.steps) <= _SMALL_VALUES


def require_printable(shape: tuple[int, ...]) -> None:
    limits.enforce(prod(shape), limits.TEXT_RESULT_VALUES, "values as JSON", "Add -o FILE.npy.")


def as_json(problem: Problem, out: Any) -> Any:
    from convcli.formats.vectors import jsonable

    return jsonable(problem.output_frame.from_engine(out[Tile.whole(out.shape).slices]))


def _compute(problem: Problem, allocate: Allocate, keep: bool) -> Pass:
    signal, frame = problem.chain.output, problem.output_frame
    out = frame.to_engine(allocate(problem.output_shape, signal.dtype))
    done = problem.chain.forward(problem.x, out, anywhere, keep)
    return done._replace(stages=[*done.stages[:-1], out])


def _write_picture(
    problem: Problem, outbox: Outbox, destination: Destination, style: PictureStyle, keep: bool
) -> Result:
    from convcli.formats.pictures.metadata.choosing import default_level
    from convcli.formats.pictures.writing import PictureFile

    style = style._replace(metadata=style.metadata or default_level(problem.tensor.picture, destination.path))
    picture = PictureFile(problem.chain, problem.tensor, destination.format, style)
    tone, shape = picture.tone, problem.chain.output.shape
    pixels = ordered(shape, tone.dtype, INTERLEAVED, anywhere)
    if keep or tone.rule == "stretch":
        done = _compute(problem, anywhere, keep)
        tone = tone.fitted(done.stages[-1])
        fill(pixels, Tile.whole(shape), Copy(done.stages[-1]), tone.pixels)
    else:  # Each tile becomes pixels at once, so the wider values are never held.
        done = problem.chain.forward(problem.x, pixels, anywhere, then=tone.pixels)
    arranged, notes = picture.arrange(pixels.transpose(INTERLEAVED))
    with outbox.open(destination.path) as file:
        picture.encode(file, arranged)
    lines = [("pixels", str(tone)), *(("format", note) for note in notes)]
    if picture.dropped:
        lines.append(("dropped", f"{', '.join(picture.dropped)} (--metadata {style.metadata})"))
    return Result(*done, lines)
