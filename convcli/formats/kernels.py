"""Reading the arguments that give a layer its weights."""

import re
from pathlib import Path

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.formats import arrays, reading
from convcli.formats.tensor import Tensor
from convcli.layers.kernels import named, unknown_kernel
from convcli.layers.norm import VECTOR_NAMES


def read_kernel(argument: str, folder: Path = Path()) -> Tensor:
    if (kernel := named(argument)) is not None:
        return Tensor(kernel, "name")
    if re.fullmatch(r"\d+x\d+", argument):
        remedy = f"Name one, such as box{argument}, or give {setting('filters')} with {setting('size', argument)}."
        raise ConvError(f"{argument} is only a size", remedy)
    if _is_meant_as_a_name(argument) and reading.locate(argument, folder)[0] is None:
        raise unknown_kernel(argument)
    tensor = reading.read(argument, folder)
    if tensor.format == "text" and np.isnan(tensor.array).any():
        row = np.argwhere(np.isnan(np.atleast_2d(tensor.array)))[0][-2] + 1
        raise ConvError(f"row {row} has a masked cell (nan)", "Write 0 for a cell that should not count.")
    return tensor


def _is_meant_as_a_name(argument: str) -> bool:
    """A word, perhaps with arguments. A typed matrix may start with one too, and a file has an ending or a folder."""
    is_word = re.fullmatch(r"\s*[A-Za-z][\w-]*([(:= ,][^\[;/\\\n]*)?", argument)
    return bool(is_word) and not re.search(r"(?i)^\s*(nan|inf|infinity|array|tensor)\b|\.[a-z]", argument)


def read_vectors(argument: str, folder: Path = Path()) -> dict[str, Array]:
    """`FILE:PREFIX`: the arrays of a batch normalisation, by the last parts of their names."""
    path, prefix = reading.locate(argument, folder)
    if path is None:
        raise reading.missing(argument, folder)
    stored, found = arrays.contents(path), {}
    for name in VECTOR_NAMES:
        spellings = [f"{prefix.rstrip('./_')}{joint}{name}" for joint in "./_"] if prefix else [name]
        if spelled := next((each for each in spellings if each in stored), None):
            found[name] = reading.read(f"{path}:{spelled}").array
    if not found:
        prefixes = [parts[1] for name in stored if (parts := re.fullmatch(r"(.+)[./_](running|moving)_mean", name))]
        remedy = f"Choose from: {', '.join(prefixes[:50])}." if prefixes else "Give an .npz or .safetensors file."
        raise ConvError(f"{path} has no statistics under the name '{prefix or ''}'", remedy)
    return found
