"""From options to descriptions of layers and inputs. Each file is read once, however many layers and inputs use it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convcli import loading, notation
from convcli.cli.flags import as_flag
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import LAYOUT_VARIABLE, InputOptions, default_layout
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about, one_of, setting
from convcli.files import binary
from convcli.files.tensor import Tensor
from convcli.layers.kernels import edge_operator, named, unknown_kernel
from convcli.layers.norm import VECTOR_NAMES
from convcli.layers.settings import QUANTIZING, Description
from convcli.layout import is_channels_last, layout_name, order_name, suits_picture
from convcli.loading import InputWatch
from convcli.network.inputs import Input


class Builder:
    def __init__(self) -> None:
        self._read: dict[tuple[str, str, Path], Tensor] = {}
        self.watch = InputWatch()

    @property
    def notes(self) -> list[tuple[str, str]]:
        """For the summary: what was passed over in those files."""
        return [("note", f"{name}: {note}") for (_, name, _), tensor in self._read.items() for note in tensor.notes]

    def descriptions(self, lines: Sequence[LayerLine], numbered: bool) -> list[Description]:
        descriptions = []
        for number, line in enumerate(lines, 1):
            with about(f"layer {number}" if numbered else ""):
                descriptions.append(self._description(line))
                descriptions[-1].check()
        return descriptions

    def input_settings(self, options: InputOptions, output_layout: str | None) -> dict[str, Any]:
        """Those of an `Input`."""
        one_of("--alpha", options.alpha, ("auto", "channel"))
        layouts = {"layout": options.layout, "output_layout": output_layout}
        scaling = {"scale": options.scale, "mean": options.mean, "std": options.std}
        return {
            **{name: layout_name(layout) for name, layout in layouts.items() if layout},
            **{name: self.array(name, argument) for name, argument in scaling.items() if argument is not None},
            "bgr": options.bgr,
            "grey": options.grey,
        }

    def array(self, name: str, argument: str) -> Array:
        return self._tensor(name, argument, Path()).array

    def _description(self, line: LayerLine) -> Description:
        kind, settings = line.kind, dict(line.settings)
        if kind == "conv" and (operator := edge_operator(settings.get("kernel"))):
            kind, settings["operator"], settings["kernel"] = "edges", operator, None
        elif "kernel" in settings:
            kernel = self._tensor("kernel", settings["kernel"], line.folder)
            settings |= {"kernel": kernel.array, "bias": kernel.bias}
        for name in sorted(line.settings.keys() & {"bias", *QUANTIZING}):
            settings[name] = self._tensor(name, line.settings[name], line.folder).array
        if "weights" in settings:
            self.watch.add(settings["weights"], line.folder)
            with about("--weights"):
                settings["weights"] = read_vectors(settings["weights"], line.folder)
        if "with_" in settings:
            settings["with_"] = notation.parse_integers(settings["with_"], "--with", range(1, 10**6), 0, "0, or 2,4")
        return Description(kind, **settings)

    def _tensor(self, name: str, argument: str, folder: Path) -> Tensor:
        if (key := (name, argument, folder)) not in self._read:
            self.watch.add(argument, folder)
            with about(as_flag(name, None)):
                self._read[key] = (read_kernel if name == "kernel" else loading.read)(argument, folder)
        return self._read[key]


def as_input(tensor: Tensor, settings: dict[str, Any], alpha_is_data: bool = False) -> Input:
    extra = None
    if tensor.picture and tensor.picture.alpha and not alpha_is_data:
        from convcli.layers.alpha import Alpha

        extra = Alpha.of(tensor.array)
    word = WordType.named(tensor.stated_type or "")
    is_picture = tensor.picture is not None
    input = Input(tensor.array, is_picture=is_picture, extra=extra, row_is_1d=True, word=word, **settings)
    return input if input.layout else _with_default_layout(input)


def _with_default_layout(input: Input) -> Input:
    """Where the input's own axes settle the window's rank, the default only says where the channels go."""
    if (name := default_layout()) is None:
        return input
    shape = input.array.shape
    has_own_rank = not suits_picture(name, shape) if input.is_picture else len(shape) == 5
    if has_own_rank:
        if "c" not in name:
            return input
        name = order_name(is_channels_last(name))
    return input._replace(layout=name, layout_origin=LAYOUT_VARIABLE)


# Reading the arguments that give a layer its weights.


def read_kernel(argument: str, folder: Path = Path()) -> Tensor:
    if (kernel := named(argument)) is not None:
        return Tensor(kernel, "name")
    if re.fullmatch(r"\d+x\d+", argument):
        remedy = f"Name one, such as box{argument}, or give {setting('filters')} with {setting('size', argument)}."
        raise ConvError(f"{argument} is only a size", remedy)
    if _is_meant_as_a_name(argument) and loading.locate(argument, folder)[0] is None:
        raise unknown_kernel(argument)
    tensor = loading.read(argument, folder)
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
    path, prefix = loading.locate(argument, folder)
    if path is None:
        raise loading.missing(argument, folder)
    stored, found = binary.contents(path), {}
    for name in VECTOR_NAMES:
        spellings = [f"{prefix.rstrip('./_')}{joint}{name}" for joint in "./_"] if prefix else [name]
        if spelled := next((each for each in spellings if each in stored), None):
            found[name] = loading.read(f"{path}:{spelled}").array
    if not found:
        prefixes = [parts[1] for name in stored if (parts := re.fullmatch(r"(.+)[./_](running|moving)_mean", name))]
        remedy = f"Choose from: {', '.join(prefixes[:50])}." if prefixes else "Give an .npz or .safetensors file."
        raise ConvError(f"{path} has no statistics under the name '{prefix or ''}'", remedy)
    return found
