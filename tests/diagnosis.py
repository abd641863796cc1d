"""Our verdict on a planted fault."""

from convcli.api.running import one_layer
from convcli.check.comparison import Rules
from convcli.check.verdict import check
from convcli.files.tensor import Tensor
from convcli.network.run import Run


def verdict_on(layer, actual):
    network = one_layer(layer.kind, layer.x, None, **layer.settings)
    return check(Run(network, layer.dout), Tensor(actual, "npy"), Rules(), layer.stage)
