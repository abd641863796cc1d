"""How the window slides."""

from dataclasses import dataclass
from typing import Annotated

from convcli import notation
from convcli.cli.groups import option, switch
from convcli.geometry import Window

_PANEL = "Window"

Layout = Annotated[
    str | None,
    option(
        "Input",
        "--layout --data-format",
        "nchw|nhwc",
        "Channels first (PyTorch) or last (Keras). Needed where the shape leaves it open.",
        envvar="CONVCLI_LAYOUT",
    ),
]
Json = Annotated[bool, switch("Output", "json", "Print one JSON object per input.")]
Layers = Annotated[
    list[str] | None,
    option("Layers", "--layer", "TEXT", "A layer, written like its command: 'pool --size 2'. Repeat it."),
]
LayerFile = Annotated[
    str | None, option("Layers", "--layer-file", "FILE", "One layer per line, before any --layer. # starts a comment.")
]


@dataclass(eq=False, repr=False)
class WindowOptions:
    stride: Annotated[
        str | None,
        option(
            _PANEL, "--stride --strides", "S", "Step: 2, or 2,1 with the height first. Default 1; for pool, its size."
        ),
    ] = None
    pad: Annotated[
        str, option(_PANEL, "--pad --padding", "P", "1, PH,PW, TOP,BOTTOM,LEFT,RIGHT, valid, same, same-lower or full.")
    ] = "valid"
    pad_mode: Annotated[
        str, option(_PANEL, "--pad-mode", "MODE", "zeros, edge, reflect, symmetric or wrap, as in numpy.pad.")
    ] = "zeros"
    pad_value: Annotated[float | None, option(_PANEL, "--pad-value", "V", "Pad with this constant.")] = None
    dilation: Annotated[
        str, option(_PANEL, "--dilation --dilation-rate", "D", "Distance between the window's cells.")
    ] = "1"

    def window(self, default_stride: str = "1", ceil: bool = False) -> Window:
        stride = default_stride if self.stride is None else self.stride
        return notation.window(stride, self.pad, self.dilation, self.pad_mode, self.pad_value, ceil)
