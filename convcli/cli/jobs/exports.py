"""The files of `--grads` and `--dump`. They are planned before any work is done, and written after it."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from convcli import loading
from convcli.cli.jobs.outputs import Guard
from convcli.engine.arrays import Array, Readable
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about
from convcli.explain.stages import every_stage, gradient_stages
from convcli.files.binary import write_npy_header
from convcli.files.outbox import Outbox, is_stream, require_disk
from convcli.files.vectors import describe
from convcli.files.writing import TENSOR_FORMATS, Destination, TensorFile
from convcli.network.run import Run

_STREAMED_VALUES = 2**20
_MAX_LISTED_FILES = 6
_STAGES = "x|out|W|b|col|col_W|dout|dx|dW|db|acc|clamp|(input|kernel|output)_zero|(input_|right_)?(multiplier|shift)"
_STAGE_FILE = rf"(\d+\.)?({_STAGES})\.({'|'.join(TENSOR_FORMATS)})"


def plan_gradients(path: Path, guard: Guard) -> None:
    if path.suffix.lower() != ".npz" and not is_stream(path):
        raise ConvError(
            f"--grads saves several arrays, so {path} must end in .npz", "For other formats, use --dump DIR."
        )
    guard.claim(path, "--grads")


def write_gradients(run: Run, learning_rate: float | None, path: Path, outbox: Outbox) -> tuple[str, str]:
    """Write the .npz file of --grads, and return a line for the summary."""
    stages = gradient_stages(run.network, lambda: run.backward, learning_rate)
    arrays = {stage.name: stage.values() for stage in stages}
    with outbox.open(path) as file:
        # Writing a zip file seeks backward, which a pipe or `>>` does not allow.
        archive = io.BytesIO() if is_stream(path) else file
        np.savez(archive, **arrays)  # type: ignore[arg-type]
        if isinstance(archive, io.BytesIO):
            file.write(archive.getbuffer())
    return "grads", f"{', '.join(arrays)} -> {path}"


def plan_dump(run: Run, folder: Path, format_name: str, outbox: Outbox, guard: Guard) -> None:
    """Make the folder, and refuse a dump that would not fit, overwrite a user's file or mix with another dump."""
    outbox.make_folder(folder)
    stages = list(every_stage(run))
    replaces_a_dump = f".{format_name}" in _dump_extensions(_stage_files(folder))
    for stage in stages:
        path = folder / f"{stage.name}.{format_name}"
        guard.claim(path, "--dump")
        if path.exists() and not (replaces_a_dump or guard.force):
            raise ConvError(
                f"--dump would overwrite {path}, which is not from an earlier dump",
                "Choose another folder. To replace the file, add --force.",
            )
        with about(str(path)):
            Destination(path, format_name).require_room((stage.size,), np.dtype(np.uint8))
    require_disk(folder, sum(stage.size for stage in stages))
    if format_name == "bin":
        guard.claim(folder / "shapes.txt", "--dump")
    names = {stage.name for stage in stages}
    _refuse_leftovers([path for path in _leftovers(folder, guard) if path.stem not in names])


def write_dump(run: Run, folder: Path, format_name: str, outbox: Outbox, guard: Guard) -> tuple[str, str]:
    """Write a file for each stage, and return a line for the summary."""
    leftovers = _leftovers(folder, guard)
    shape_lines = {}
    for stage in every_stage(run):
        # An earlier dump in another format may stay, if it has the same values.
        other_formats = [path for path in leftovers if path.stem == stage.name]
        _refuse_leftovers([path for path in other_formats if not _holds(path, stage.values())])
        path = folder / f"{stage.name}.{format_name}"
        destination = Destination(path, format_name)
        if stage.by_rows is not None and format_name in ("npy", "bin"):
            _write_by_rows(stage.by_rows, destination, outbox)
            # Only the shape and the type are described, so zeros stand in for the values.
            values = np.broadcast_to(np.zeros((), stage.by_rows.dtype), stage.by_rows.shape)
        else:
            values = stage.values()
            TensorFile(outbox, destination).save(values, stage.axes, stage.word)
        shape_lines[stage.name] = f"{path.name}: {describe(values, stage.axes, stage.word)}\n"
    if format_name == "bin":  # Raw files have no room for a comment.
        with outbox.open(folder / "shapes.txt") as file:
            file.write("".join(["All files are little-endian.\n", *shape_lines.values()]).encode())
    return "dump", f"{', '.join(shape_lines)} -> {folder} as {format_name}"


def _write_by_rows(matrix: Readable, destination: Destination, outbox: Outbox) -> None:
    """Write a .npy or .bin file a few rows at a time."""
    destination.require_room(matrix.shape, matrix.dtype)
    rows, columns = matrix.shape
    dtype = matrix.dtype.newbyteorder("<")
    rows_at_once = max(1, _STREAMED_VALUES // columns)
    with outbox.open(destination.path) as file:
        if destination.format == "npy":
            write_npy_header(file, matrix.shape, dtype)
        for start in range(0, rows, rows_at_once):
            file.write(np.ascontiguousarray(matrix[start : start + rows_at_once, :], dtype).data)


def _leftovers(folder: Path, guard: Guard) -> list[Path]:
    """Return the files of an earlier dump that this one does not replace."""
    paths = _stage_files(folder)
    extensions = _dump_extensions(paths)
    return [path for path in paths if path.suffix in extensions and not (guard.is_input(path) or guard.is_output(path))]


def _stage_files(folder: Path) -> list[Path]:
    """Return the files that are named like a stage."""
    return sorted(path for path in folder.iterdir() if re.fullmatch(_STAGE_FILE, path.name))


def _dump_extensions(paths: list[Path]) -> set[str]:
    """Return the extensions of the dumps among these files.

    Every dump has a `col` or a numbered `out`, and users' own files have neither.
    """
    return {path.suffix for path in paths if path.stem in ("col", "1.out")}


def _holds(path: Path, values: Array) -> bool:
    """Tell whether a file has these values, in any shape."""
    with suppress(ConvError):
        in_file = loading.read(str(path), dump_type=WordType.of(values.dtype)).array
        return np.array_equal(in_file.ravel(), values.ravel(), equal_nan=True)
    return False


def _refuse_leftovers(paths: list[Path]) -> None:
    if not paths:
        return
    names = ", ".join(path.name for path in paths[:_MAX_LISTED_FILES])
    if len(paths) > _MAX_LISTED_FILES:
        names += ", ..."
    raise ConvError(
        f"{paths[0].parent} holds files of another dump, which would be mixed with the new files: {names}",
        "Remove those files first, or choose another folder.",
    )
