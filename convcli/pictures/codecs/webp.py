"""WebP."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from PIL.WebPImagePlugin import WebPImageFile

from convcli import limits
from convcli.engine.arrays import Array
from convcli.files.tensor import Picture, Storage
from convcli.pictures import samples
from convcli.pictures.exif import as_block
from convcli.pictures.samples import Frames, require_room

_FLAGS = {b"ICCP": 0x20, b"EXIF": 0x08, b"XMP ": 0x04}
_ANIMATED, _HAS_ALPHA, _NO_BLENDING = 0x02, 0x10, b"\2"
_FRAME_HEADER_BYTES = 16
_KNOWN_CHUNKS = {*_FLAGS, b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
_MOST_FRAMES = 20_000  # For each frame, libwebp walks past all those before it.


def read(data: bytes) -> Frames:
    if data[12:16] == b"VP8X":  # Opening it already makes the canvas.
        require_room(1, 1 + int.from_bytes(data[27:30], "little"), 1 + int.from_bytes(data[24:27], "little"), 4)
    image = WebPImageFile(io.BytesIO(data))
    limits.enforce(image.n_frames, _MOST_FRAMES, "frames in a WebP", "Split it, or save it as TIFF.")
    pixels, picture = samples.frames_of(image)
    names = [name for name, _ in _chunks_of(data)]
    for name in dict.fromkeys(filter(_is_unknown, names)):
        picture = picture.with_other(f"the chunk {name.decode()}")
    names_in_frames = [bytes(frame[_FRAME_HEADER_BYTES:][:4]) for name, frame in _chunks_of(data) if name == b"ANMF"]
    is_lossless = b"VP8L" in names + names_in_frames
    return pixels, picture._replace(storage=Storage(lossless=is_lossless, end=_end_of(data)))


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    limits.enforce(len(pixels), _MOST_FRAMES, "frames in a WebP", "Write .tif or .png.")

    def encoded(frames: Array, facts: Picture) -> bytes:
        return samples.encoded(frames, "WEBP", facts, quality=quality, lossless=quality == 100, exact=True)

    # libwebp's animations wipe the colours under transparent pixels, and merge frames that are alike. Stills do not.
    hides_colours = picture.alpha and (pixels[..., -1] == 0).any()
    if len(pixels) == 1 or not hides_colours:
        data = encoded(pixels, picture)
        if len(pixels) == 1 or sum(name == b"ANMF" for name, _ in _chunks_of(data)) == len(pixels):
            file.write(data)
            return
    file.write(_animation([encoded(frame[None], Picture()) for frame in pixels], pixels, picture))


def _animation(stills: list[bytes], pixels: Array, picture: Picture) -> bytes:
    size = _three_bytes(pixels.shape[2] - 1) + _three_bytes(pixels.shape[1] - 1)
    frames = [
        _chunk(b"ANMF", bytes(6) + size + _three_bytes(duration) + _NO_BLENDING + b"".join(_pixel_chunks(still)))
        for still, duration in zip(stills, samples.durations_of(pixels, picture), strict=True)
    ]
    exif = as_block(picture.metadata.exif) if picture.metadata.exif else b""
    facts = {b"ICCP": picture.profile, b"EXIF": exif, b"XMP ": picture.metadata.xmp}
    extras = {name: _chunk(name, contents) for name, contents in facts.items() if contents}
    flags = _ANIMATED + (_HAS_ALPHA if picture.alpha else 0) + sum(_FLAGS[name] for name in extras)
    header = _chunk(b"VP8X", struct.pack("<I", flags) + size)
    profile, timing = extras.pop(b"ICCP", b""), _chunk(b"ANIM", struct.pack("<IH", 0, min(65535, picture.loop)))
    return _chunk(b"RIFF", b"".join([b"WEBP", header, profile, timing, *frames, *extras.values()]))


def _pixel_chunks(still: bytes) -> Iterator[bytes]:
    return (_chunk(name, bytes(contents)) for name, contents in _chunks_of(still) if name != b"VP8X")


def _is_unknown(name: bytes) -> bool:
    return name not in _KNOWN_CHUNKS and name.strip().isalnum()


def _end_of(data: bytes) -> int:
    return min(len(data), 8 + int.from_bytes(data[4:8], "little"))


def _chunks_of(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position, end = 12, _end_of(data)
    while position + 8 <= end:
        name, size = struct.unpack_from("<4sI", data, position)
        yield name, memoryview(data)[position + 8 : position + 8 + size]
        position += 8 + size + size % 2


def _chunk(name: bytes, contents: bytes) -> bytes:
    return name + struct.pack("<I", len(contents)) + contents + bytes(len(contents) % 2)


def _three_bytes(number: int) -> bytes:
    return min(number, 2**24 - 1).to_bytes(3, "little")
