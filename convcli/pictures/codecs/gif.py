"""GIF. Pillow compresses and expands the frames, but would lose transparency and colours if it arranged them too."""

import io
import struct
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin, Image

from convcli.engine.arrays import Array
from convcli.files.tensor import Metadata, Picture, Storage
from convcli.pictures.samples import Frames, Patch, compose, require_room

_CONTROL, _COMMENT = b"\xf9", b"\xfe"
_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()
_KEEP, _CLEAR = 1, 2
_MOST_HELD_FRAMES = 10_000

# An application's extension begins with its name.
_REPEATS, _XMP = (b"\x0bNETSCAPE2.0\3\1", b"\x0bANIMEXTS1.0\3\1"), b"\x0bXMP DataXMP"
_XMP_TRAILER, _GAMMA = b"\1\xff\xfe", b"\x0bImageMagick"


class _Frame(NamedTuple):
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
    frames, picture = _parse(file)
    width = max(width, *(frame.left + frame.width for frame in frames))
    height = max(height, *(frame.top + frame.height for frame in frames))
    require_room(len(frames), height, width, 4)
    patches = (_patch(frame, index > 0) for index, frame in enumerate(frames))
    pixels = compose(patches, (len(frames), height, width, 4), np.dtype(np.uint8))
    alpha = frames[0].transparent is not None or bool(pixels[..., 3].min() == 0)
    is_grey = len(frames) == 1 and _GREYS.startswith(frames[0].palette)
    pixels = pixels.take(([0] if is_grey else [0, 1, 2]) + ([3] if alpha else []), axis=3)
    durations = tuple(frame.duration for frame in frames)
    return pixels, picture._replace(alpha=alpha, durations=durations, storage=Storage(end=file.tell()))


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    is_see_through = picture.alpha and bool(pixels[..., -1].min() < 128)
    if picture.alpha and not is_see_through:
        pixels = pixels[..., :-1]
    frames: Iterator[Image.Image] = (_with_palette(frame, is_see_through) for frame in pixels)
    durations = [min(655350, round(each, -1)) for each in picture.durations or [100] * len(pixels)]
    is_animated = len(pixels) > 1
    # A GIF counts repeats, and says nothing if there are none.
    repeats = {"loop": min(65535, max(0, picture.loop - 1))} if is_animated and picture.loop != 1 else {}
    first = next(frames)
    if not is_see_through and len(pixels) <= _MOST_HELD_FRAMES:
        rest, timing = list(frames), {"duration": durations} if is_animated else {}
        encoded = io.BytesIO()
        first.save(encoded, "GIF", save_all=True, append_images=rest, optimize=is_animated, **timing, **repeats)
        written_frames, _ = _parse(encoded)
        if len(written_frames) == len(pixels):
            file.write(encoded.getbuffer())
            return
        frames = iter(rest)
    # Whole frames, one at a time. Pillow would merge equal frames, take black for transparent, and hold every frame.
    first.info["version"] = b"89a"
    file.writelines(GifImagePlugin.getheader(first.copy(), info=repeats)[0])
    layout: dict[str, Any] = {"disposal": _CLEAR if is_see_through else _KEEP, "include_color_table": first.mode == "P"}
    for frame, duration in zip(chain([first], frames), durations, strict=True):
        options: dict[str, Any] = {"duration": duration * is_animated, "transparency": frame.info.get("transparency")}
        file.writelines(GifImagePlugin.getdata(frame, **options | layout))
    file.write(b";")


def _with_palette(frame: Array, has_alpha: bool) -> Image.Image:
    """The frame's own colours, if they fit beside the transparent one."""
    if frame.shape[2] == 1:
        return Image.fromarray(frame[..., 0])
    visible = frame[..., -1] >= 128 if has_alpha else np.ones(frame.shape[:2], bool)
    colours = np.broadcast_to(frame[..., :-1] if has_alpha else frame, (*visible.shape, 3))[visible]
    room = 256 if visible.all() else 255
    row = Image.fromarray(colours[None] if len(colours) else np.zeros((1, 1, 3), np.uint8))
    if counted := row.getcolors(room):
        palette = np.array(sorted(colour for _, colour in counted), np.uint8)
        places = np.array([2**16, 2**8, 1], np.uint32)
        chosen = np.searchsorted(palette @ places, colours @ places)
    else:
        reduced = row.quantize(room)
        palette, chosen = np.array(reduced.getpalette(), np.uint8).reshape(-1, 3)[:room], np.asarray(reduced)[0]
    indices = np.full(visible.shape, len(palette) % 256, np.uint8)
    indices[visible] = chosen
    image = Image.fromarray(indices)
    has_spare = has_alpha and len(palette) < 256
    image.putpalette(palette.tobytes() + bytes(3 * has_spare))
    if has_spare:
        image.info["transparency"] = len(palette)
    return image


def _parse(file: BinaryIO) -> tuple[list[_Frame], Picture]:
    file.seek(0)
    (flags,) = struct.unpack("<10xB2x", file.read(13))
    shared_palette = _read_palette(file, flags) or _GREYS
    frames: list[_Frame] = []
    control, plays, comments = b"", 1, []
    metadata = Metadata()
    while (introducer := file.read(1)) not in (b";", b""):
        if introducer == b",":
            frames.append(_read_frame(file, shared_palette, control))
            control = b""
        elif introducer == b"!":
            label, blocks = file.read(1), _read_blocks(file)
            if label == _CONTROL:
                control = b"".join(blocks)
            elif label == _COMMENT:
                comments.append(("Comment", b"".join(block[1:] for block in blocks)))
            elif (found := b"".join(blocks)).startswith(_REPEATS):
                repeats = int.from_bytes(found[14:16], "little")
                plays = repeats + 1 if repeats else 0
            elif found.startswith(_XMP):  # It is not cut into blocks: its own bytes pass for their lengths.
                metadata = metadata._replace(xmp=found.removeprefix(_XMP).partition(_XMP_TRAILER)[0])
            elif not found.startswith(_GAMMA):
                metadata = metadata._replace(others=("another program's extension",))
    if not frames or (control and not introducer):
        raise EOFError("a frame is missing")
    notes = () if introducer else ("the GIF has no end mark, but its frames are whole",)
    return frames, Picture(loop=plays, metadata=metadata._replace(texts=tuple(comments)), notes=notes)


def _read_frame(file: BinaryIO, shared_palette: bytes, control: bytes) -> _Frame:
    left, top, width, height, flags = struct.unpack("<4HB", file.read(9))
    palette = _read_palette(file, flags) or shared_palette
    code_bits, codes = file.read(1)[0], b"".join(_read_blocks(file))
    options, hundredths, index = struct.unpack_from("<xBHB", control.ljust(5, b"\0"))
    transparent, disposal = index if options & 1 else None, options >> 2 & 7
    interlaced = bool(flags & 64)
    return _Frame(
        left, top, width, height, interlaced, palette, code_bits, codes, transparent, disposal, 10 * hundredths
    )


def _read_palette(file: BinaryIO, flags: int) -> bytes:
    return file.read(6 << (flags & 7)) if flags & 128 else b""


def _read_blocks(file: BinaryIO) -> list[bytes]:
    """Each begins with its length."""
    blocks = []
    while (length := file.read(1)) != b"\0":
        if not length:
            raise EOFError("it ends inside a frame")
        blocks.append(length + file.read(length[0]))
    return blocks


def _patch(frame: _Frame, blends: bool) -> Patch:
    size = frame.width, frame.height
    indices = Image.frombytes("L", size, frame.codes + b"\0", "gif", frame.code_bits, frame.interlaced, -1)
    colours = np.full((256, 4), 255, np.uint8)
    colours[:, :3] = np.frombuffer(frame.palette.ljust(768, b"\0"), np.uint8).reshape(256, 3)
    if frame.transparent is not None:
        colours[frame.transparent, 3] = 0
    afterwards = {_CLEAR: "clear", 3: "restore"}.get(frame.disposal, "keep")
    return Patch(colours.take(np.asarray(indices), axis=0), frame.top, frame.left, blends, afterwards)
