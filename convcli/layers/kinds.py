"""Which class a description is bound to."""

from convcli.errors import one_of
from convcli.layers.conv import Conv
from convcli.layers.dense import Dense
from convcli.layers.description import Description
from convcli.layers.edges import Edges
from convcli.layers.elementwise import Add, Multiply
from convcli.layers.given import Given
from convcli.layers.layer import Layer
from convcli.layers.mean import Mean
from convcli.layers.norm import BatchNorm
from convcli.layers.pool import Pool
from convcli.layers.reshaping import Concat, Flatten, Rearrange
from convcli.layers.through_floats import ThroughFloats
from convcli.layers.transposed import Transposed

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


def kind_of(description: Description) -> type[Layer]:
    kind = KINDS[one_of("layer", description.kind, KINDS)]
    if description.in_floats:
        return ThroughFloats
    return Transposed if kind is Conv and description.transposed else kind
