"""Reading and writing GIF.

Pillow compresses and decompresses the frames. It would lose transparency and colours if it arranged them too.
"""

import io
import struct
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from convcli.engine.arrays import Array
from convcli.files.tensor import Metadata, PictureInfo, Storage
from convcli.pictures.samples import Frames, Patch, compose_frames, require_room

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()
_MAX_FRAMES_IN_MEMORY = 10_000

# The disposal methods, which say what becomes of a frame's area before the next frame.
_KEEP = 1
_CLEAR = 2
_RESTORE = 3

# The labels of extensions.
_CONTROL = b"\xf9"
_COMMENT = b"\xfe"

# An application's extension begins with its name.
_LOOP_EXTENSIONS = (b"\x0bNETSCAPE2.0\3\1", b"\x0bANIMEXTS1.0\3\1")
_GAMMA_EXTENSION = b"\x0bImageMagick"
_XMP_EXTENSION = b"\x0bXMP DataXMP"
_XMP_TRAILER = b"\1\xff\xfe"


class _GifFrame(NamedTuple):
    """One frame as the file stores it. `codes` are its compressed pixels, and `duration` is in milliseconds."""

    left: int
    top: int
    width: int
    height: int
    interlaced: bool
    palette: bytes
    code_bits: int
    codes: bytes
    transparent: int | None
    disposal: int
    duration: int


def read(data: bytes) -> Frames:
    file = io.BytesIO(data)
    width, height = struct.unpack_from("<6xHH", data)
    frames, picture = _parse_file(file)
    width = max(width, *(frame.left + frame.width for frame in frames))
    height = max(height, *(frame.top + frame.height for frame in frames))
    require_room(len(frames), height, width, 4)
    patches = (_decode_frame(frame, blends=index > 0) for index, frame in enumerate(frames))
    pixels = compose_frames(patches, (len(frames), height, width, 4), np.dtype(np.uint8))
    alpha = frames[0].transparent is not None or bool(pixels[..., 3].min() == 0)
    is_grey = len(frames) == 1 and _GREYS.startswith(frames[0].palette)
    channels = [0] if is_grey else [0, 1, 2]
    if alpha:
        channels.append(3)
    durations = tuple(frame.duration for frame in frames)
    picture = picture._replace(alpha=alpha, durations=durations, storage=Storage(end=file.tell()))
    return pixels.take(channels, axis=3), picture


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    has_transparency = picture.alpha and bool(pixels[..., -1].min() < 128)
    if picture.alpha and not has_transparency:
        pixels = pixels[..., :-1]
    frames: Iterator[Image.Image] = (_as_palette_image(frame, has_transparency) for frame in pixels)
    durations = [min(655350, round(duration, -1)) for duration in picture.durations or [100] * len(pixels)]
    is_animated = len(pixels) > 1
    # A GIF counts repeats, and says nothing if there are none.
    repeats = {"loop": min(65535, max(0, picture.loop - 1))} if is_animated and picture.loop != 1 else {}
    first = next(frames)
    if not has_transparency and len(pixels) <= _MAX_FRAMES_IN_MEMORY:
        rest = list(frames)
        timing = {"duration": durations} if is_animated else {}
        buffer = io.BytesIO()
        first.save(buffer, "GIF", save_all=True, append_images=rest, optimize=is_animated, **timing, **repeats)
        written_frames, _ = _parse_file(buffer)
        if len(written_frames) == len(pixels):
            file.write(buffer.getbuffer())
            return
        frames = iter(rest)
    # Write whole frames, one at a time. Pillow's `save` would merge equal frames, take black for transparent, and hold
    # every frame in memory.
    first.info["version"] = b"89a"
    file.writelines(GifImagePlugin.getheader(first.copy(), info=repeats)[0])
    for frame, duration in zip(chain([first], frames), durations, strict=True):
        options: dict[str, Any] = {
            "duration": duration if is_animated else 0,
            "transparency": frame.info.get("transparency"),
            "disposal": _CLEAR if has_transparency else _KEEP,
            "include_color_table": first.mode == "P",
        }
        file.writelines(GifImagePlugin.getdata(frame, **options))
    file.write(b";")


def _as_palette_image(frame: Array, has_alpha: bool) -> Image.Image:
    """Give a frame a palette. It keeps its exact colours if they fit beside the transparent one."""
    if frame.shape[2] == 1:
        return Image.fromarray(frame[..., 0])
    visible = frame[..., -1] >= 128 if has_alpha else np.ones(frame.shape[:2], bool)
    colours = np.broadcast_to(frame[..., :-1] if has_alpha else frame, (*visible.shape, 3))[visible]
    max_colours = 256 if visible.all() else 255
    visible_as_row = Image.fromarray(colours[None] if len(colours) else np.zeros((1, 1, 3), np.uint8))
    if histogram := visible_as_row.getcolors(max_colours):
        palette = np.array(sorted(colour for _, colour in histogram), np.uint8)
        place_values = np.array([2**16, 2**8, 1], np.uint32)  # These make each colour one number.
        visible_indices = np.searchsorted(palette @ place_values, colours @ place_values)
    else:
        quantised = visible_as_row.quantize(max_colours)
        palette = np.array(quantised.getpalette(), np.uint8).reshape(-1, 3)[:max_colours]
        visible_indices = np.asarray(quantised)[0]
    transparent_index = len(palette)
    indices = np.full(visible.shape, transparent_index % 256, np.uint8)
    indices[visible] = visible_indices
    image = Image.fromarray(indices)
    if has_alpha and transparent_index < 256:
        image.putpalette(palette.tobytes() + bytes(3))
        image.info["transparency"] = transparent_index
    else:
        image.putpalette(palette.tobytes())
    return image


def _parse_file(file: BinaryIO) -> tuple[list[_GifFrame], PictureInfo]:
    """Split a file into its frames, still compressed, and its metadata."""
    file.seek(0)
    (flags,) = struct.unpack("<10xB2x", file.read(13))
    shared_palette = _read_palette(file, flags) or _GREYS
    frames: list[_GifFrame] = []
    comments = []
    control = b""  # the control extension for the next frame
    plays = 1
    metadata = Metadata()
    introducer = file.read(1)
    while introducer not in (b";", b""):
        if introducer == b",":
            frames.append(_read_frame(file, shared_palette, control))
            control = b""
        elif introducer == b"!":
            label = file.read(1)
            blocks = _read_blocks(file)
            extension = b"".join(blocks)
            if label == _CONTROL:
                control = extension
            elif label == _COMMENT:
                comments.append(("Comment", b"".join(block[1:] for block in blocks)))
            elif extension.startswith(_LOOP_EXTENSIONS):
                repeats = int.from_bytes(extension[14:16], "little")
                plays = repeats + 1 if repeats else 0
            elif extension.startswith(_XMP_EXTENSION):  # XMP is not cut into blocks: its own bytes serve as lengths.
                metadata = metadata._replace(xmp=extension.removeprefix(_XMP_EXTENSION).partition(_XMP_TRAILER)[0])
            elif not extension.startswith(_GAMMA_EXTENSION):
                metadata = metadata._replace(unsupported=("another program's extension",))
        introducer = file.read(1)
    has_end_mark = introducer == b";"
    if not frames or (control and not has_end_mark):
        raise EOFError("a frame is missing")
    notes = () if has_end_mark else ("the GIF has no end mark, but its frames are complete",)
    return frames, PictureInfo(loop=plays, metadata=metadata._replace(texts=tuple(comments)), notes=notes)


def _read_frame(file: BinaryIO, shared_palette: bytes, control: bytes) -> _GifFrame:
    left, top, width, height, flags = struct.unpack("<4HB", file.read(9))
    palette = _read_palette(file, flags) or shared_palette
    code_bits = file.read(1)[0]
    codes = b"".join(_read_blocks(file))
    control_flags, hundredths, transparent_index = struct.unpack_from("<xBHB", control.ljust(5, b"\0"))
    return _GifFrame(
        left,
        top,
        width,
        height,
        interlaced=bool(flags & 64),
        palette=palette,
        code_bits=code_bits,
        codes=codes,
        transparent=transparent_index if control_flags & 1 else None,
        disposal=(control_flags >> 2) & 7,
        duration=10 * hundredths,
    )


def _read_palette(file: BinaryIO, flags: int) -> bytes:
    """Read the palette that `flags` announce, if they announce one."""
    return file.read(6 << (flags & 7)) if flags & 128 else b""


def _read_blocks(file: BinaryIO) -> list[bytes]:
    """Read blocks up to the empty one that ends them. Each block begins with its length."""
    blocks: list[bytes] = []
    while length := file.read(1):
        if length == b"\0":
            return blocks
        blocks.append(length + file.read(length[0]))
    raise EOFError("it ends inside a frame")


def _decode_frame(frame: _GifFrame, blends: bool) -> Patch:
    size = frame.width, frame.height
    indices = Image.frombytes("L", size, frame.codes + b"\0", "gif", frame.code_bits, frame.interlaced, -1)
    colours = np.full((256, 4), 255, np.uint8)
    colours[:, :3] = np.frombuffer(frame.palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)
    if frame.transparent is not None:
        colours[frame.transparent, 3] = 0
    disposal = {_CLEAR: "clear", _RESTORE: "restore"}.get(frame.disposal, "keep")
    return Patch(colours.take(np.asarray(indices), axis=0), frame.top, frame.left, blends, disposal)
