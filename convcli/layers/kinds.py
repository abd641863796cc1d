"""The table from the name of a kind of layer, such as "conv", to the class that implements it."""

from convcli.errors import one_of
from convcli.layers.conv import Conv, Dense, Transposed
from convcli.layers.edges import Edges
from convcli.layers.elementwise import Add, Multiply, ThroughFloats
from convcli.layers.layer import Layer
from convcli.layers.norm import BatchNorm
from convcli.layers.pool import Mean, Pool
from convcli.layers.reshaping import Concat, Flatten, Given, Rearrange
from convcli.layers.settings import Description

KINDS: dict[str, type[Layer]] = {
    "conv": Conv,
    "edges": Edges,
    "pool": Pool,
    "dense": Dense,
    "flatten": Flatten,
    "batchnorm": BatchNorm,
    "activation": Add,
    "add": Add,
    "concat": Concat,
    # Only models have these.
    "multiply": Multiply,
    "mean": Mean,
    **dict.fromkeys(("reshape", "transpose", "pad", "upsample"), Rearrange),
    **dict.fromkeys(("quantize", "dequantize"), Add),
    "given": Given,
}


def layer_class_of(description: Description) -> type[Layer]:
    """Return the class that implements a description. Call it with the description and its inputs to bind a layer."""
    layer_class = KINDS[one_of("layer", description.kind, KINDS)]
    if description.in_floats:
        return ThroughFloats
    if layer_class is Conv and description.transposed:
        return Transposed
    return layer_class
