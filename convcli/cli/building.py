"""Turning options into descriptions of layers and inputs, which includes reading the files that they name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convcli import loading, notation
from convcli.cli.flags import as_flag
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import LAYOUT_VARIABLE, InputOptions, default_layout
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, about, one_of
from convcli.files import binary
from convcli.files.random_values import RandomStream
from convcli.files.tensor import Tensor
from convcli.layers.kernels import is_name, named, unknown_kernel, with_kernel_name
from convcli.layers.norm import VECTOR_NAMES
from convcli.layers.settings import QUANTIZING, Description
from convcli.layout import is_channels_last, layout_name, order_name, suits_picture, window_rank
from convcli.loading import InputWatch
from convcli.network.inputs import MISSING_RULES, Input


class Builder:
    """Makes descriptions from options. It reads each file once, however many layers and inputs use it."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = _checked_seed(seed)
        """It decides `random` arguments and initializers' weights, except in a layer that has a seed of its own."""
        self._tensors: dict[tuple[str, str, Path], Tensor] = {}
        self.watch = InputWatch()

    @property
    def notes(self) -> list[tuple[str, str]]:
        """The summary's lines about what was skipped in the files that were read."""
        return [("note", f"{name}: {note}") for (_, name, _), tensor in self._tensors.items() for note in tensor.notes]

    def descriptions(self, lines: Sequence[LayerLine], numbered: bool) -> list[Description]:
        descriptions = []
        for number, line in enumerate(lines, 1):
            with about(f"layer {number}" if numbered else ""):
                descriptions.append(self.description(line, number))
        return descriptions

    def input_settings(self, options: InputOptions, output_layout: str | None) -> dict[str, Any]:
        """Return the keywords for making an `Input`."""
        one_of("--alpha", options.alpha, ("auto", "channel"))
        layouts = {"layout": options.layout, "output_layout": output_layout}
        scaling = {"scale": options.scale, "mean": options.mean, "std": options.std}
        return {
            **{name: layout_name(layout) for name, layout in layouts.items() if layout},
            **{name: self.array(name, argument) for name, argument in scaling.items() if argument is not None},
            "bgr": options.bgr,
            "grey": options.grey,
            "linear": options.linear,
            "missing": options.missing and one_of("--missing", options.missing, MISSING_RULES),
        }

    def array(self, name: str, argument: str) -> Array:
        """Read the argument of the option `name`."""
        return self._tensor(name, argument, Path(), RandomStream(self.seed, name)).array

    def description(self, line: LayerLine, number: int) -> Description:
        """Describe the layer with this number, which is counted from 1."""
        settings = dict(line.settings)
        seed = _checked_seed(settings.pop("seed", self.seed))

        def read(name: str) -> Tensor:
            return self._tensor(name, line.settings[name], line.folder, RandomStream(seed, name, number))

        with about("--kernel"):
            kernel_name = settings.pop("kernel") if is_name(settings.get("kernel", "")) else None
        if "kernel" in settings:
            kernel = read("kernel")
            settings |= {"kernel": kernel.array, "bias": kernel.bias}
            settings["kernel_is_random"] = loading.is_random(line.settings["kernel"], line.folder)
        for name in sorted(line.settings.keys() & {"bias", *QUANTIZING}):
            settings[name] = read(name).array
        if "weights" in settings:
            self.watch.add(settings["weights"], line.folder)
            with about("--weights"):
                settings["weights"] = _read_batch_norm(settings["weights"], line.folder)
        if "with_" in settings:
            settings["with_"] = notation.parse_integers(settings["with_"], "--with", range(1, 10**6), 0, "0, or 2,4")
        description = Description(line.kind, **settings)
        if kernel_name:
            description = with_kernel_name(description, kernel_name)
        if description.kind in ("conv", "dense"):  # Only these have initializers.
            description = description.replace(seed=seed)
        description.check()
        return description

    def _tensor(self, name: str, argument: str, folder: Path, stream: RandomStream) -> Tensor:
        if loading.is_random(argument, folder):  # Each use gets other values, so they are not kept.
            with about(as_flag(name, None)):
                return loading.read(argument, folder, stream=stream)
        key = (name, argument, folder)
        if key not in self._tensors:
            self.watch.add(argument, folder)
            read = read_kernel if name == "kernel" else loading.read
            with about(as_flag(name, None)):
                self._tensors[key] = read(argument, folder)
        return self._tensors[key]


def as_input(
    tensor: Tensor, settings: dict[str, Any], alpha_is_data: bool, is_editor: bool, has_3d_window: bool
) -> Input:
    """Make a network's input. `settings` come from `Builder.input_settings`."""
    picture = tensor.picture
    word = WordType.named(tensor.stated_type or "")
    input = Input(tensor.array, is_picture=picture is not None, row_is_1d=True, word=word, **settings)
    if picture and picture.alpha and not alpha_is_data:
        from convcli.layers.alpha import Alpha

        input = input._replace(extra=Alpha.of(tensor.array, is_editor))
    if picture and input.missing != "none":
        input = input._replace(no_data=picture.no_data)
    if picture and input.linear:
        from convcli.pictures.colour import require_srgb_curve

        require_srgb_curve(picture)

    names_its_rank = input.layout is not None and window_rank(input.layout) is not None
    can_be_a_volume = tensor.array.ndim == (4 if picture else 3)
    if has_3d_window and can_be_a_volume and not names_its_rank:
        input = input._replace(layout=_volume_layout(input))
    elif not input.layout:
        input = _with_default_layout(input)
    if picture and can_be_a_volume and input.layout and window_rank(input.layout) == 3:
        from convcli.pictures.volumes import as_volumes

        input = input._replace(array=as_volumes(tensor.array, picture, may_cross_other_axis=names_its_rank))
    return input


def read_kernel(argument: str, folder: Path = Path(), seed: int = 0) -> Tensor:
    """Read a kernel's name, a typed matrix, a file or `random`, which gives the kernel of a first layer."""
    if loading.is_random(argument, folder):
        return loading.read(argument, folder, stream=RandomStream(_checked_seed(seed), "kernel"))
    kernel = named(argument)
    if kernel is not None:
        return Tensor(kernel, "name")
    if re.fullmatch(r"\d+x\d+", argument):
        remedy = f"Use a kernel such as box{argument}. For a conv layer, use --filters with --size {argument}."
        raise ConvError(f"{argument} is a size, but a kernel needs weights", remedy)
    if _is_meant_as_a_name(argument) and loading.locate(argument, folder)[0] is None:
        raise unknown_kernel(argument)
    tensor = loading.read(argument, folder)
    if tensor.format == "text" and np.isnan(tensor.array).any():
        row = np.argwhere(np.isnan(np.atleast_2d(tensor.array)))[0][-2] + 1
        raise ConvError(
            f"row {row} of the kernel has a missing value (nan)", "Write 0 for a cell that should not count."
        )
    if looks_like_a_size(argument, folder):
        size = argument.strip()
        note = (
            f"this kernel is one weight, not a size. For a window of size {size}, use a kernel such as box{size}, "
            f"or a conv layer with --size {size} and --filters."
        )
        return replace(tensor, notes=(note,))
    return tensor


def looks_like_a_size(kernel: str, folder: Path = Path()) -> bool:
    """Tell whether a kernel is one integer above 1. That is a weight, but its user may have meant a size."""
    return bool(re.fullmatch(r"\s*([2-9]|[1-9]\d+)\s*", kernel)) and loading.file_of(kernel, folder) is None


def _checked_seed(seed: int) -> int:
    return notation.count(seed, "--seed", least=0)


def _volume_layout(input: Input) -> str:
    """Name the 3-D layout of a stack of pictures, or of an array with three axes."""
    if not input.is_picture:
        return "dhw"
    return "dhwc" if is_channels_last(input.layout or default_layout() or "dhwc") else "cdhw"


def _with_default_layout(input: Input) -> Input:
    """Apply the environment's layout. If the input settles the window's rank, that only places the channels."""
    name = default_layout()
    if name is None:
        return input
    shape = input.array.shape
    settles_rank = not suits_picture(name, shape) if input.is_picture else len(shape) == 5
    if settles_rank:
        if "c" not in name:
            return input
        name = order_name(is_channels_last(name))
    return input._replace(layout=name, layout_origin=LAYOUT_VARIABLE)


def _is_meant_as_a_name(argument: str) -> bool:
    """Tell whether the argument is a word, perhaps with parameters, that is neither a typed matrix nor a file.

    A matrix may start with a word such as nan or array, and a file has an extension or a folder.
    """
    is_word = re.fullmatch(r"\s*[A-Za-z][\w-]*([(:= ,][^\[;/\\\n]*)?", argument)
    return bool(is_word) and not re.search(r"(?i)^\s*(nan|inf|infinity|array|tensor)\b|\.[a-z]", argument)


def _read_batch_norm(argument: str, folder: Path = Path()) -> dict[str, Array]:
    """Read a batch normalisation's arrays from `FILE:PREFIX`. Each key is the last part of an array's name."""
    path, prefix = loading.locate(argument, folder)
    if path is None:
        raise loading.missing(argument, folder)
    array_names = binary.contents(path)
    vectors = {}
    for name in VECTOR_NAMES:
        spellings = [f"{prefix.rstrip('./_')}{separator}{name}" for separator in "./_"] if prefix else [name]
        if matches := [spelling for spelling in spellings if spelling in array_names]:
            vectors[name] = loading.read(f"{path}:{matches[0]}").array
    if not vectors:
        means = [re.fullmatch(r"(.+)[./_](running|moving)_mean", name) for name in array_names]
        prefixes = [match[1] for match in means if match]
        remedy = f"Choose from: {', '.join(prefixes[:50])}." if prefixes else "Give an .npz or .safetensors file."
        raise ConvError(f"{path} has no batchnorm arrays with the prefix '{prefix or ''}'", remedy)
    return vectors
