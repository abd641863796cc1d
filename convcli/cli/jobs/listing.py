"""`shape --model`, and `show` for a file that holds many arrays."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from convcli.display import shapes
from convcli.display.document import Listing, Section
from convcli.display.terminal import show, show_json
from convcli.errors import ConvError
from convcli.formats import arrays, reading
from convcli.formats.models import ENDINGS, ModelFile, input_steps
from convcli.geometry import Shape
from convcli.inputs import Input
from convcli.layout import order_name
from convcli.network import Network
from convcli.notation import counted, times, up_to


def planned(
    model: ModelFile, images: int = 1, sides: Shape = (), runtime: str | None = None, until: int | None = None
) -> Network:
    """`sides` are the sizes of the maps, for a model that leaves them free."""
    stated = model.layout.engine(tuple(size or 0 for size in model.shape))
    sizes = [own or given for own, given in zip(stated, (images, 0, *(sides or [0] * len(stated))), strict=False)]
    if len(sizes) < len(stated) or not all(sizes):
        raise ConvError(
            f"{model.path} takes {model.takes}, so its sizes are open", "Give them to shape, with --h and --w."
        )
    shape = model.layout.own(tuple(sizes))
    input = Input(np.broadcast_to(model.dtype.type(0), shape), order_name(model.layout.channels_last))
    return model.network(input, up_to(model.layers(shape, runtime), until))


def holds_many(argument: str) -> bool:
    path, name = reading.locate(argument)
    if path is None or name is not None or str(path) != str(Path(argument)):
        return False
    ending = path.suffix.lower()
    return ending in ENDINGS or (ending in (".npz", ".safetensors") and len(arrays.contents(path)) > 1)


def show_contents(path: Path, as_json: bool) -> None:
    facts, sections = _of_model(path) if path.suffix.lower() in ENDINGS else _of_archive(path)
    if as_json:
        show_json({"input": str(path)} | facts, sys.stdout)
    else:
        show(sections, sys.stdout)


def _of_archive(path: Path) -> tuple[dict[str, Any], list[Section]]:
    contents = arrays.contents(path)
    rows = [[name, dtype, times(shape) or "1"] for name, (shape, dtype) in contents.items()]
    listed = [{"name": name, "shape": shape, "dtype": dtype} for name, (shape, dtype) in contents.items()]
    listing = Listing(["name", "type", "shape"], rows, left_aligned=2)
    return {"arrays": listed}, [
        Section(str(path), counted(len(rows), "array"), listing=listing, lines=["Pick one as FILE:NAME."])
    ]


def _of_model(path: Path) -> tuple[dict[str, Any], list[Section]]:
    network = planned(model := ModelFile(path))
    facts = shapes.shape_facts(network.costs, network.x.shape, network.layout.channels_last)
    rows = [
        [
            f"{number} {layer.description.kind}",
            re.sub(";.*", ";...", layer.description.name),  # TFLite joins the names of all that it has fused.
            str(layer.output.word),
            times(own["output_shape"]),
        ]
        for number, (layer, own) in enumerate(zip(network.layers, facts["layers"], strict=True), 1)
    ]
    refusals = [
        f"Layer {number}: {each.refusal}." for number, each in enumerate(network.descriptions, 1) if each.refusal
    ]
    listing = Listing(["layer", "tensor", "type", "shape"], rows, left_aligned=3)
    steps = input_steps(network.descriptions[0])
    scale = [("input", f"scale {steps[0]:.9g}, zero point {steps[1]}")] if steps else []
    return facts, [Section(str(path), f"takes {model.takes}", facts=scale, listing=listing, lines=refusals)]
