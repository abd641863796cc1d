"""HEIC, as phones write it. It is only read."""

import io
from typing import Any

import numpy as np

from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, Picture, Storage
from convcli.pictures.codecs.heif import end_of_boxes
from convcli.pictures.colour import named_space
from convcli.pictures.exif import PREVIEW, with_exif
from convcli.pictures.metadata import EXTRA_PICTURES
from convcli.pictures.samples import Frames, full_scale, require_room


def read(data: bytes) -> Frames:
    """The main picture, which libheif has already turned upright."""
    try:
        import pillow_heif
    except ImportError:
        remedy = "Install it: pip install pillow-heif, or in the clone, pip install '.[heic]'."
        raise ConvError("this is a HEIC picture, which needs pillow-heif", remedy) from None
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    (width, height), bits, info = file.size, file.info["bit_depth"], file.info
    require_room(1, height, width, len(file.mode.partition(";")[0]) * (2 if bits > 8 else 1))
    top, pixels = 2**bits - 1, np.asarray(file).reshape(1, height, width, -1)
    if file.premultiplied_alpha:
        colours, alpha = pixels[..., :-1] * np.float32(top), pixels[..., -1:]
        pixels = np.concatenate([np.rint(colours / np.maximum(alpha, 1)).clip(0, top).astype(alpha.dtype), alpha], -1)
    others = [EXTRA_PICTURES] * bool(len(file) > 1 or info.get("depth_images") or info.get("aux"))
    metadata = Metadata(xmp=info.get("xmp") or b"", others=(*others, *[PREVIEW] * bool(info.get("thumbnails"))))
    picture = Picture(
        alpha=file.has_alpha,
        profile=info.get("icc_profile"),
        cicp=None if info.get("icc_profile") else _colour_space(info.get("nclx_profile")),
        metadata=with_exif(metadata, info["exif"]) if info.get("exif") else metadata,
        storage=Storage(end=end_of_boxes(data)),
        notes=(f"only the main one of its {len(file)} pictures is read",) * (len(file) > 1),
    )
    return full_scale(pixels, top), picture


def _colour_space(stated: dict[str, Any] | None) -> Cicp | None:
    return named_space(stated["color_primaries"], stated["transfer_characteristics"]) if stated else None
