"""`--grads` and `--dump`: planned before any work, and written after it. Writing returns a line of the summary."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from convcli import loading
from convcli.cli.jobs.targets import Guard
from convcli.engine.arrays import Array, Readable
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about
from convcli.explain.stages import Stage, every_stage, forward_stages, gradient_stages, tensor_stage
from convcli.files.binary import write_npy_header
from convcli.files.outbox import Outbox, is_stream, require_disk
from convcli.files.vectors import describe
from convcli.files.writing import TENSOR_FORMATS, Destination, TensorFile
from convcli.network.network import Backward, Network
from convcli.network.run import Run

_STREAMED_VALUES = 2**20
_STAGES = "x|out|W|b|col|col_W|dout|dx|dW|db|acc|clamp|(input|kernel|output)_zero|(input_|right_)?(multiplier|shift)"
_STAGE_FILE = rf"(\d+\.)?({_STAGES})\.({'|'.join(TENSOR_FORMATS)})"


def plan_gradients(path: Path, guard: Guard) -> None:
    if path.suffix.lower() != ".npz" and not is_stream(path):
        raise ConvError(f"--grads holds several arrays, so {path} must end in .npz", "--dump DIR writes other formats.")
    guard.claim(path, "--grads")


def store_gradients(
    network: Network, backward: Backward, rate: float | None, path: Path, outbox: Outbox
) -> tuple[str, str]:
    arrays = {stage.name: stage.values() for stage in gradient_stages(network, lambda: backward, rate)}
    with outbox.open(path) as file:
        archive = io.BytesIO() if is_stream(path) else file  # A zip is written by going back, which `>>` forbids.
        np.savez(archive, **arrays)  # type: ignore[arg-type]
        if isinstance(archive, io.BytesIO):
            file.write(archive.getbuffer())
    return "grads", f"{', '.join(arrays)} -> {path}"


def plan_dump(network: Network, dout: Readable | None, folder: Destination, outbox: Outbox, guard: Guard) -> None:
    assert folder.path is not None
    outbox.make_folder(folder.path)
    stages = list(every_stage(Run(network, dout)))
    is_a_dump = f".{folder.format}" in _dumped_endings(_stage_files(folder.path))
    for stage in stages:
        path = folder.path / f"{stage.name}.{folder.format}"
        guard.claim(path, "--dump")
        if path.exists() and not (is_a_dump or guard.force):
            raise ConvError(
                f"{path} is no part of a dump, and would be overwritten", "Choose another folder, or add --force."
            )
        with about(str(path)):
            folder._replace(path=path).require_room((stage.size,), np.dtype(np.uint8))
    require_disk(folder.path, sum(stage.size for stage in stages))
    if folder.format == "bin":
        guard.claim(folder.path / "shapes.txt", "--dump")
    names = {stage.name for stage in stages}
    _refuse_leftovers([path for path in _earlier_files(folder, guard) if path.stem not in names])


def dump(
    network: Network,
    tensors: list[Readable],
    backward: Backward | None,
    folder: Destination,
    outbox: Outbox,
    guard: Guard,
) -> tuple[str, str]:
    assert folder.path is not None
    described, in_other_formats = {}, _earlier_files(folder, guard)
    for stage in _stages(network, tensors, backward):
        path = folder.path / f"{stage.name}.{folder.format}"
        earlier = [each for each in in_other_formats if each.stem == stage.name]
        _refuse_leftovers([each for each in earlier if not _holds(each, stage.values())])
        if stage.by_rows is not None and folder.format in ("npy", "bin"):
            _stream(stage.by_rows, folder._replace(path=path), outbox)
            values = np.broadcast_to(np.zeros((), stage.by_rows.dtype), stage.by_rows.shape)
        else:
            values = stage.values()
            TensorFile(outbox, folder._replace(path=path)).save(values, stage.axes, stage.word)
        described[stage.name] = f"{path.name}: {describe(values, stage.axes, stage.word)}\n"
    if folder.format == "bin":  # Raw files have no room for a comment.
        with outbox.open(folder.path / "shapes.txt") as file:
            file.write("".join(["All files are little-endian.\n", *described.values()]).encode())
    return "dump", f"{', '.join(described)} -> {folder.path} as {folder.format}"


def _stream(matrix: Readable, destination: Destination, outbox: Outbox) -> None:
    """Write a .npy or .bin file a few rows at a time."""
    destination.require_room(matrix.shape, matrix.dtype)
    (rows, columns), dtype = matrix.shape, matrix.dtype.newbyteorder("<")
    step = max(1, _STREAMED_VALUES // columns)
    with outbox.open(destination.path) as file:
        if destination.format == "npy":
            write_npy_header(file, matrix.shape, dtype)
        for start in range(0, rows, step):
            file.write(np.ascontiguousarray(matrix[start : start + step, :], dtype).data)


def _stages(network: Network, tensors: list[Readable], backward: Backward | None) -> Iterator[Stage]:
    yield from forward_stages(network, tensors)
    if backward:
        yield tensor_stage("dout", backward.tensors[-1], network.output_layout)
        yield from gradient_stages(network, lambda: backward)


def _earlier_files(folder: Destination, guard: Guard) -> list[Path]:
    """What an earlier dump left there and this one does not replace."""
    assert folder.path is not None
    named = _stage_files(folder.path)
    dumped = _dumped_endings(named)
    return [path for path in named if path.suffix in dumped and not (guard.is_input(path) or guard.is_output(path))]


def _stage_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(_STAGE_FILE, path.name))


def _dumped_endings(files: list[Path]) -> set[str]:
    """Every dump has a `col` or a numbered `out`, and users' own files have neither."""
    return {path.suffix for path in files if path.stem in ("col", "1.out")}


def _holds(path: Path, values: Array) -> bool:
    with suppress(ConvError):
        found = loading.read(str(path), dump_type=WordType.of(values.dtype)).array
        return np.array_equal(found.ravel(), values.ravel(), equal_nan=True)
    return False


def _refuse_leftovers(paths: list[Path]) -> None:
    if paths:
        names = ", ".join(path.name for path in paths[:6]) + (", ..." if len(paths) > 6 else "")
        raise ConvError(
            f"{paths[0].parent} holds files of another dump, which would be mixed with this one's: {names}",
            "Remove that dump first, or choose another folder.",
        )
