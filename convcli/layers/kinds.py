"""Which class a description is bound to."""

from convcli.errors import one_of
from convcli.layers.conv import Conv
from convcli.layers.dense import Dense
from convcli.layers.description import Description
from convcli.layers.flatten import Flatten
from convcli.layers.layer import Layer
from convcli.layers.merge import Add, Concat
from convcli.layers.norm import BatchNorm
from convcli.layers.pool import Pool
from convcli.layers.transposed import Transposed

KINDS: dict[str, type[Layer]] = {
    "conv": Conv,
    "pool": Pool,
    "dense": Dense,
    "flatten": Flatten,
    "batchnorm": BatchNorm,
    "activation": Add,
    "add": Add,
    "concat": Concat,
}


def kind_of(description: Description) -> type[Layer]:
    kind = KINDS[one_of("layer", description.kind, KINDS)]
    return Transposed if kind is Conv and description.transposed else kind
