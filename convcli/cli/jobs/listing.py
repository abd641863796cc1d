"""Listing what a model or an archive of arrays holds, for `shape --model` and `show`."""

import re
import sys
from pathlib import Path
from typing import Any

from convcli import loading
from convcli.display import shapes
from convcli.display.document import Listing, Section
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.files import binary
from convcli.geometry import Shape
from convcli.models import EXTENSIONS, ModelContents, ModelFile
from convcli.notation import counted, times


def read_model_layers(
    model: ModelFile, images: int = 1, sides: Shape = (), runtime: str | None = None, until: int | None = None
) -> tuple[ModelContents, Shape]:
    """Return a model's layers, and the shape of its input as (N, C, ...).

    `images` and `sides` fill in the sizes that the model leaves open.
    """
    model_sizes = model.layout.engine(tuple(size or 0 for size in model.shape))  # An open size is 0.
    user_sizes = (images, 0, *(sides or [0] * len(model_sizes)))
    shape = tuple(model_size or user_size for model_size, user_size in zip(model_sizes, user_sizes, strict=False))
    if len(shape) < len(model_sizes) or not all(shape):
        raise ConvError(
            f"{model.path} takes {model.takes}, so the size of its input is not fixed",
            "Run 'convcli shape --model FILE', and give the size with --h and --w.",
        )
    return model.read(model.layout.to_user_axes(shape), runtime, until), shape


def holds_many_arrays(argument: str) -> bool:
    """Tell whether the argument is just the name of a model, or of an archive with several arrays."""
    path, member = loading.locate(argument)
    if path is None or member is not None or str(path) != str(Path(argument)):
        return False
    extension = path.suffix.lower()
    return extension in EXTENSIONS or (extension in (".npz", ".safetensors") and len(binary.contents(path)) > 1)


def show_contents(path: Path, as_json: bool) -> None:
    facts, section = _list_model(path) if path.suffix.lower() in EXTENSIONS else _list_archive(path)
    if as_json:
        show_json({"input": str(path)} | facts, sys.stdout)
    else:
        show([section], sys.stdout)


def _list_archive(path: Path) -> tuple[dict[str, Any], Section]:
    contents = binary.contents(path)
    arrays = [{"name": name, "shape": shape, "dtype": dtype} for name, (shape, dtype) in contents.items()]
    rows = [[name, dtype, times(shape) or "1"] for name, (shape, dtype) in contents.items()]
    listing = Listing(["name", "type", "shape"], rows, left_aligned=2)
    section = Section(
        str(path), counted(len(rows), "array"), listing=listing, lines=["To use one of these arrays, write FILE:NAME."]
    )
    return {"arrays": arrays}, section


def _list_model(path: Path) -> tuple[dict[str, Any], Section]:
    model = ModelFile(path)
    contents, input_shape = read_model_layers(model)
    channels_last = model.layout.channels_last
    rows = []
    refusals = []
    for number, layer in enumerate(contents.layers, 1):
        costs = layer.costs
        name = re.sub(";.*", ";...", costs.name)  # TFLite joins the names of all the operators that it has fused.
        dtype = "?" if layer.dtype is None else layer.dtype.name
        rows.append([f"{number} {costs.kind}", name, dtype, shapes.output_text(costs, channels_last)])
        if costs.refusal:
            refusals.append(f"Layer {number}: {costs.refusal}.")
    quantization = []
    if contents.input_quantization:
        scale, zero_point = contents.input_quantization
        quantization.append(("input", f"scale {scale:.9g}, zero point {zero_point}"))
    listing = Listing(["layer", "tensor", "type", "shape"], rows, left_aligned=3)
    section = Section(str(path), f"takes {model.takes}", facts=quantization, listing=listing, lines=refusals)
    return shapes.shape_facts([layer.costs for layer in contents.layers], input_shape, channels_last), section
