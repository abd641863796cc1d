"""What the formats that go through Pillow share."""

import io
from typing import Any

import numpy as np
from PIL import Image

from convcli.engine.arrays import Array
from convcli.formats.picture import Metadata, Picture
from convcli.formats.pictures.metadata.exif import as_block, with_exif
from convcli.formats.pictures.samples import Frames, require_room

Image.MAX_IMAGE_PIXELS = None  # Our own limit is checked in `frames_of`.


def frames_of(image: Any) -> Frames:
    count = getattr(image, "n_frames", 1)
    mode = ("L" if image.mode in ("1", "L") else "RGB") + ("A" if image.has_transparency_data else "")
    require_room(count, image.height, image.width, len(mode))
    pixels, durations = np.empty((count, image.height, image.width, len(mode)), np.uint8), []
    for index, frame in enumerate(pixels):
        image.seek(index)
        frame[...] = np.atleast_3d(image.convert(mode))
        durations.append(image.info.get("duration", 0))
    return pixels, describe(image)._replace(alpha=mode.endswith("A"), durations=tuple(durations))


def describe(image: Any) -> Picture:
    info = image.info
    metadata = Metadata(xmp=info.get("xmp", b""))
    if "exif" in info:
        metadata = with_exif(metadata, info["exif"])
    return Picture(profile=info.get("icc_profile"), dpi=info.get("dpi"), loop=info.get("loop", 0), metadata=metadata)


def durations_of(pixels: Array, picture: Picture) -> list[int]:
    return [round(duration) for duration in picture.durations] or [100] * len(pixels)


def encoded(pixels: Array, name: str, picture: Picture, **options: Any) -> bytes:
    frames = [Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in pixels]
    first, *rest = (frame.convert("RGBA") if frame.mode == "LA" else frame for frame in frames)
    exif = picture.metadata.exif and as_block(picture.metadata.exif)
    facts = {"icc_profile": picture.profile, "dpi": picture.dpi, "exif": exif, "xmp": picture.metadata.xmp}
    options |= {key: value for key, value in facts.items() if value}
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": durations_of(pixels, picture)}
    first.save(buffer := io.BytesIO(), name, loop=min(65535, picture.loop), **options)
    return buffer.getvalue()
