"""An array as it came from a file, with what the file says about it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convcli.engine.arrays import Array, extent, type_extent
from convcli.formats.picture import Picture
from convcli.layers import frames


@dataclass(frozen=True, eq=False)
class Tensor:
    array: Array
    format: str
    picture: Picture | None = None
    bias: Array | None = None
    """What a model file or a vips matrix stores beside these weights."""
    stated_type: str | None = None
    """The type that the file or its argument declares for text or raw words, such as int20."""
    notes: tuple[str, ...] = ()
    """What the reader passed over or decided, for the summary."""

    @cached_property
    def magnitude(self) -> int:
        return frames.magnitude(self.array)

    @cached_property
    def opaque(self) -> float:
        """The alpha value that means opaque, or 0 if there is no alpha."""
        if not (self.picture and self.picture.alpha):
            return 0
        dtype = self.array.dtype
        top = np.inf if dtype.kind == "f" else type_extent(dtype).high
        if top < 2**16 and dtype.kind == "u":
            return top
        # Floats and wide integers have no agreed scale, and often carry the levels of the picture that they came from.
        highest = extent(self.array[..., -1]).high
        scales = (1, 255, 65535) if dtype.kind == "f" else (255, 65535)
        return min(
            top, next((scale for scale in scales if highest <= 1.5 * scale), highest if dtype.kind == "f" else top)
        )
