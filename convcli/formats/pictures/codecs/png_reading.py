"""Reading a PNG, through libpng. It gets each frame of an animation as a picture of its own."""

import struct
from collections.abc import Iterator
from itertools import chain

import imagecodecs
import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.picture import Storage
from convcli.formats.pictures.animation import Patch, compose
from convcli.formats.pictures.codecs.png_chunks import SIGNATURE, Chunk, chunk, chunks_of, describe
from convcli.formats.pictures.samples import Frames, require_room

_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_LIBPNG_LONGEST_SIDE = 1_000_000
_END = b"".join(chunk(b"IEND", b""))


def read(data: bytes) -> Frames:
    chunks = list(chunks_of(data))
    header = bytes(chunks[0].contents)
    if chunks[0].name != b"IHDR" or not chunks[0].is_intact or not data.startswith(SIGNATURE):
        raise ValueError("its header is damaged")
    width, height, depth, colour_type = struct.unpack_from(">IIBB", header)
    animation = next((each for each in chunks if each.name == b"acTL"), None)
    count, plays = struct.unpack(">II", animation.contents) if animation else (1, 0)
    require_room(count, height, width, _CHANNELS[colour_type] * (2 if depth == 16 else 1))
    tables = b"".join(each.whole for each in chunks if each.name in (b"PLTE", b"tRNS"))
    end = len(SIGNATURE) + sum(len(each.whole) for each in chunks)
    picture = describe(chunks)._replace(storage=Storage(end=end))
    if animation:
        frames = _frames(chunks)
        if len(frames) != count:
            raise EOFError("frames are missing")
        patches = _patches(header, tables, frames)
        first = next(patches)
        pixels = compose(chain([first], patches), (count, height, width, first.pixels.shape[2]), first.pixels.dtype)
        picture = picture._replace(durations=tuple(_duration(control) for control, _ in frames), loop=plays)
    elif max(width, height) > _LIBPNG_LONGEST_SIDE:
        pixels = _decode_long(header, tables, b"".join(each.contents for each in chunks if each.name == b"IDAT"))[None]
    else:
        pixels = imagecodecs.png_decode(data).reshape(1, height, width, -1)
    return pixels, picture._replace(alpha=pixels.shape[3] in (2, 4))


def _frames(chunks: list[Chunk]) -> list[tuple[memoryview, list[memoryview]]]:
    """Each frame's control block and compressed rows. Rows before the first block only stand in for the animation."""
    frames: list[tuple[memoryview, list[memoryview]]] = []
    for each in chunks:
        if each.name in (b"fcTL", b"IDAT", b"fdAT") and not each.is_intact:
            raise ValueError("a frame's checksum is wrong")
        if each.name == b"fcTL":
            frames.append((each.contents, []))
        elif each.name in (b"IDAT", b"fdAT") and frames:
            frames[-1][1].append(each.contents[4:] if each.name == b"fdAT" else each.contents)
    return frames


def _patches(header: bytes, tables: bytes, frames: list[tuple[memoryview, list[memoryview]]]) -> Iterator[Patch]:
    whole_width, whole_height = struct.unpack_from(">II", header)
    for index, (control, rows) in enumerate(frames):
        width, height, left, top, disposal, blends = struct.unpack(">4xIIII4xBB", control)
        if left + width > whole_width or top + height > whole_height:
            raise ValueError("a frame lies outside the picture")
        pixels = _decode_frame(bytes(control[4:12]) + header[8:], tables, b"".join(rows))
        yield Patch(pixels, top, left, bool(blends and index), ("keep", "clear", "restore")[disposal])


def _duration(control: memoryview) -> float:
    numerator, denominator = struct.unpack_from(">HH", control, 20)
    return 1000 * numerator / (denominator or 100)


def _decode_frame(header: bytes, tables: bytes, compressed: bytes) -> Array:
    width, height = struct.unpack_from(">II", header)
    if max(width, height) > _LIBPNG_LONGEST_SIDE:
        return _decode_long(header, tables, compressed)
    plain = b"".join([SIGNATURE, *chunk(b"IHDR", header), tables, *chunk(b"IDAT", compressed), _END])
    return imagecodecs.png_decode(plain).reshape(height, width, -1)


def _decode_long(header: bytes, tables: bytes, compressed: bytes) -> Array:
    """Pillow has no limit on a side, but takes at most four bytes of each pixel at a time."""
    from PIL import Image

    width, height, depth, colour_type, interlaced = struct.unpack(">IIBB2xB", header)
    if depth < 8 or tables:
        kind = "a palette, a transparent colour or fewer than 8 bits"
        raise ConvError(f"a PNG with {kind} may have {_LIBPNG_LONGEST_SIDE:,} pixels on a side", "Save it as RGB.")

    def unpacked(mode: str, stored_as: str) -> Array:
        image = Image.frombytes(mode, (width, height), compressed, "zip", stored_as, interlaced)
        return np.asarray(image).reshape(height, width, -1)

    pixel_bytes = _CHANNELS[colour_type] * depth // 8
    if pixel_bytes <= 4:
        mode = ("L", "LA", "RGB", "RGBA")[pixel_bytes - 1]
        return unpacked(mode, mode).view(f">u{depth // 8}").astype(f"u{depth // 8}")
    mode = "RGB" if pixel_bytes == 6 else "RGBA"
    return unpacked(mode, f"{mode};16B").astype(np.uint16) << 8 | unpacked(mode, f"{mode};16L")
