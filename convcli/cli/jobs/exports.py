"""Writing `--grads` and `--dump`. Each returns its line of the summary."""

from itertools import chain
from pathlib import Path

import numpy as np

from convcli.analysis.problem import Problem
from convcli.analysis.stages import forward_stages, gradient_stages, tensor_stage
from convcli.cli.jobs.targets import Guard
from convcli.engine.arrays import Readable
from convcli.errors import ConvError
from convcli.formats.outbox import Outbox, is_stream
from convcli.formats.shape_line import describe
from convcli.formats.writing import Destination, TensorFile
from convcli.layers.chain import Backward


def store_gradients(problem: Problem, backward: Backward, path: Path, outbox: Outbox, guard: Guard) -> tuple[str, str]:
    if path.suffix.lower() != ".npz" and not is_stream(path):
        raise ConvError(f"--grads holds several arrays, so {path} must end in .npz", "--dump DIR writes other formats.")
    guard.claim(path, "--grads")
    arrays = {stage.name: stage.values for stage in gradient_stages(problem, backward)}
    with outbox.open(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    return "grads", f"{', '.join(arrays)} -> {path}"


def dump(
    problem: Problem,
    tensors: list[Readable],
    backward: Backward | None,
    folder: Destination,
    outbox: Outbox,
    guard: Guard,
) -> tuple[str, str]:
    assert folder.path is not None
    stages = forward_stages(problem, tensors)
    if backward:
        dout = tensor_stage("dout", backward.dout, problem.output_frame)
        stages = chain(stages, [dout], gradient_stages(problem, backward._replace(rate=None)))
    described = {}
    for name, values, axes in stages:
        path = folder.path / f"{name}.{folder.format}"
        guard.claim(path, "--dump")
        TensorFile(outbox, folder._replace(path=path)).save(values, axes)
        described[name] = f"{path.name}: {describe(values, axes)}\n"
    if folder.format == "bin":  # Raw files have no room for a comment.
        guard.claim(folder.path / "shapes.txt", "--dump")
        with outbox.open(folder.path / "shapes.txt") as file:
            file.write("".join(["All files are little-endian.\n", *described.values()]).encode())
    return "dump", f"{', '.join(described)} -> {folder.path} as {folder.format}"
