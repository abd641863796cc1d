"""Reading and writing WebP, through Pillow. An animation that libwebp would alter is assembled here from stills."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from PIL.WebPImagePlugin import WebPImageFile

from convcli import limits
from convcli.engine.arrays import Array
from convcli.files.tensor import PictureInfo, Storage
from convcli.pictures import samples
from convcli.pictures.exif import as_block
from convcli.pictures.samples import Frames, require_room

# The flags of the VP8X chunk, which say what else the file holds.
_FLAGS = {b"ICCP": 0x20, b"EXIF": 0x08, b"XMP ": 0x04}
_ANIMATED = 0x02
_HAS_ALPHA = 0x10

_NO_BLENDING = b"\2"
_FRAME_HEADER_BYTES = 16
_KNOWN_CHUNKS = {*_FLAGS, b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF"}
_MAX_FRAMES = 20_000  # For each frame, libwebp walks past all those before it.


def read(data: bytes) -> Frames:
    if data[12:16] == b"VP8X":  # Opening such a file already allocates its canvas.
        width = 1 + int.from_bytes(data[24:27], "little")
        height = 1 + int.from_bytes(data[27:30], "little")
        require_room(1, height, width, 4)
    image = WebPImageFile(io.BytesIO(data))
    limits.enforce(image.n_frames, _MAX_FRAMES, "frames in a WebP", "Split it, or save it as TIFF.")
    pixels, picture = samples.read_with_pillow(image)
    names = [name for name, _ in _chunks_of(data)]
    for name in dict.fromkeys(filter(_is_unknown, names)):
        picture = picture.with_unsupported(f"the chunk {name.decode()}")
    names_in_frames = [bytes(frame[_FRAME_HEADER_BYTES:][:4]) for name, frame in _chunks_of(data) if name == b"ANMF"]
    is_lossless = b"VP8L" in names + names_in_frames
    return pixels, picture._replace(storage=Storage(lossless=is_lossless, end=_end_of(data)))


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    limits.enforce(len(pixels), _MAX_FRAMES, "frames in a WebP", "Write a .tif or .png file.")

    def encode(frames: Array, description: PictureInfo) -> bytes:
        return samples.encode_with_pillow(
            frames, "WEBP", description, quality=quality, lossless=quality == 100, exact=True
        )

    if len(pixels) == 1:
        file.write(encode(pixels, picture))
        return
    # libwebp's animations wipe the colours under transparent pixels, and merge frames that are alike. Stills do not.
    has_hidden_colours = picture.alpha and (pixels[..., -1] == 0).any()
    if not has_hidden_colours:
        data = encode(pixels, picture)
        frame_count = sum(name == b"ANMF" for name, _ in _chunks_of(data))
        if frame_count == len(pixels):
            file.write(data)
            return
    stills = [encode(frame[None], PictureInfo()) for frame in pixels]
    file.write(_assemble_animation(stills, pixels, picture))


def _assemble_animation(stills: list[bytes], pixels: Array, picture: PictureInfo) -> bytes:
    """Return an animated file whose frames are the `stills`, each of which is a whole WebP file."""
    size = _three_bytes(pixels.shape[2] - 1) + _three_bytes(pixels.shape[1] - 1)
    frames = [
        _chunk(b"ANMF", bytes(6) + size + _three_bytes(duration) + _NO_BLENDING + b"".join(_pixel_chunks(still)))
        for still, duration in zip(stills, samples.frame_durations(pixels, picture), strict=True)
    ]
    exif = as_block(picture.metadata.exif) if picture.metadata.exif else b""
    metadata = {b"ICCP": picture.profile, b"EXIF": exif, b"XMP ": picture.metadata.xmp}
    metadata_chunks = {name: _chunk(name, contents) for name, contents in metadata.items() if contents}
    flags = _ANIMATED + (_HAS_ALPHA if picture.alpha else 0) + sum(_FLAGS[name] for name in metadata_chunks)
    header = _chunk(b"VP8X", struct.pack("<I", flags) + size)
    profile = metadata_chunks.pop(b"ICCP", b"")  # The profile goes before the frames, and the rest after them.
    animation = _chunk(b"ANIM", struct.pack("<IH", 0, min(65535, picture.loop)))
    return _chunk(b"RIFF", b"".join([b"WEBP", header, profile, animation, *frames, *metadata_chunks.values()]))


def _pixel_chunks(still: bytes) -> Iterator[bytes]:
    return (_chunk(name, bytes(contents)) for name, contents in _chunks_of(still) if name != b"VP8X")


def _is_unknown(name: bytes) -> bool:
    return name not in _KNOWN_CHUNKS and name.strip().isalnum()


def _end_of(data: bytes) -> int:
    return min(len(data), 8 + int.from_bytes(data[4:8], "little"))


def _chunks_of(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the name and the contents of each outermost chunk."""
    position = 12
    end = _end_of(data)
    while position + 8 <= end:
        name, size = struct.unpack_from("<4sI", data, position)
        yield name, memoryview(data)[position + 8 : position + 8 + size]
        position += 8 + size + size % 2


def _chunk(name: bytes, contents: bytes) -> bytes:
    return name + struct.pack("<I", len(contents)) + contents + bytes(len(contents) % 2)


def _three_bytes(number: int) -> bytes:
    return min(number, 2**24 - 1).to_bytes(3, "little")
