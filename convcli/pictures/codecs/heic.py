"""Reading HEIC, as phones write it. convcli does not write this format."""

import io
from typing import Any

import numpy as np

from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, PictureInfo, Storage
from convcli.pictures.codecs.heif import end_of_boxes
from convcli.pictures.colour import colour_space_of
from convcli.pictures.exif import PREVIEW, with_exif
from convcli.pictures.metadata import EXTRA_PICTURES
from convcli.pictures.samples import Frames, require_room, to_full_scale


def read(data: bytes) -> Frames:
    """Read the main picture, which libheif has already turned upright."""
    try:
        import pillow_heif
    except ImportError:
        remedy = "Run pip install pillow-heif. Or run this in the folder of convcli: pip install '.[heic]'."
        raise ConvError("this is a HEIC picture, which needs pillow-heif", remedy) from None
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)
    width, height = file.size
    bits = file.info["bit_depth"]
    channels = len(file.mode.partition(";")[0])
    require_room(1, height, width, channels * (2 if bits > 8 else 1))
    max_level = 2**bits - 1
    pixels = np.asarray(file).reshape(1, height, width, -1)
    if file.premultiplied_alpha:
        alpha = pixels[..., -1:]
        colours = np.rint(pixels[..., :-1] * np.float32(max_level) / np.maximum(alpha, 1))
        pixels = np.concatenate([colours.clip(0, max_level).astype(alpha.dtype), alpha], -1)
    profile = file.info.get("icc_profile")
    picture = PictureInfo(
        alpha=file.has_alpha,
        profile=profile,
        cicp=None if profile else _colour_space(file.info.get("nclx_profile")),
        metadata=_metadata(file),
        storage=Storage(end=end_of_boxes(data)),
        notes=(f"the file has {len(file)} pictures, and only the main one is read",) if len(file) > 1 else (),
    )
    return to_full_scale(pixels, max_level), picture


def _metadata(file: Any) -> Metadata:
    info = file.info
    metadata = Metadata(xmp=info.get("xmp") or b"")
    if len(file) > 1 or info.get("depth_images") or info.get("aux"):
        metadata = metadata.with_unsupported(EXTRA_PICTURES)
    if info.get("thumbnails"):
        metadata = metadata.with_unsupported(PREVIEW)
    return with_exif(metadata, info["exif"]) if info.get("exif") else metadata


def _colour_space(nclx: dict[str, Any] | None) -> Cicp | None:
    return colour_space_of(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None
