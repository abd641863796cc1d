"""`shape --model`, and `show` for a file that holds many arrays."""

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
from convcli.models import EXTENSIONS, Contents, ModelFile
from convcli.notation import counted, times


def planned(
    model: ModelFile, images: int = 1, sides: Shape = (), runtime: str | None = None, until: int | None = None
) -> tuple[Contents, Shape]:
    """A model's layers, and the shape of its input as (N, C, ...). `sides` are for a model that leaves them free."""
    stated = model.layout.engine(tuple(size or 0 for size in model.shape))
    sizes = [own or given for own, given in zip(stated, (images, 0, *(sides or [0] * len(stated))), strict=False)]
    if len(sizes) < len(stated) or not all(sizes):
        raise ConvError(
            f"{model.path} takes {model.takes}, so its sizes are open", "Give them to shape, with --h and --w."
        )
    return model.read(model.layout.to_user_axes(tuple(sizes)), runtime, until), tuple(sizes)


def holds_many(argument: str) -> bool:
    path, name = loading.locate(argument)
    if path is None or name is not None or str(path) != str(Path(argument)):
        return False
    ending = path.suffix.lower()
    return ending in EXTENSIONS or (ending in (".npz", ".safetensors") and len(binary.contents(path)) > 1)


def show_contents(path: Path, as_json: bool) -> None:
    facts, sections = _of_model(path) if path.suffix.lower() in EXTENSIONS else _of_archive(path)
    if as_json:
        show_json({"input": str(path)} | facts, sys.stdout)
    else:
        show(sections, sys.stdout)


def _of_archive(path: Path) -> tuple[dict[str, Any], list[Section]]:
    contents = binary.contents(path)
    rows = [[name, dtype, times(shape) or "1"] for name, (shape, dtype) in contents.items()]
    listed = [{"name": name, "shape": shape, "dtype": dtype} for name, (shape, dtype) in contents.items()]
    listing = Listing(["name", "type", "shape"], rows, left_aligned=2)
    return {"arrays": listed}, [
        Section(str(path), counted(len(rows), "array"), listing=listing, lines=["Pick one as FILE:NAME."])
    ]


def _of_model(path: Path) -> tuple[dict[str, Any], list[Section]]:
    model = ModelFile(path)
    (contents, input_shape), channels_last = planned(model), model.layout.channels_last
    costs = [layer.costs for layer in contents.layers]
    rows = [
        [
            f"{number} {layer.costs.kind}",
            re.sub(";.*", ";...", layer.costs.name),  # TFLite joins the names of all that it has fused.
            "?" if layer.dtype is None else layer.dtype.name,
            shapes.output_text(layer.costs, channels_last),
        ]
        for number, layer in enumerate(contents.layers, 1)
    ]
    refusals = [f"Layer {number}: {each.refusal}." for number, each in enumerate(costs, 1) if each.refusal]
    listing = Listing(["layer", "tensor", "type", "shape"], rows, left_aligned=3)
    steps = contents.input_steps
    scale = [("input", f"scale {steps[0]:.9g}, zero point {steps[1]}")] if steps else []
    section = Section(str(path), f"takes {model.takes}", facts=scale, listing=listing, lines=refusals)
    return shapes.shape_facts(costs, input_shape, channels_last), [section]
