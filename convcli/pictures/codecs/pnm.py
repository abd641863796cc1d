"""Reading and writing PBM, PGM, PPM, PAM and PFM: a line or two of text, and then plain samples.

No library is used. Pillow rounds 16-bit colour, and netpbmfile takes some samples for white space and some comments
for errors.
"""

import re
from math import prod
from typing import BinaryIO

import numpy as np

from convcli.engine.arrays import Array
from convcli.files.tensor import Metadata, PictureInfo, Storage
from convcli.geometry import ceil_div
from convcli.pictures.samples import Frames, require_room, to_full_scale

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|" + _COMMENT + rb")++([-+.\deE]++)"
_LAST_SPACE = rb"(?:" + _COMMENT + rb")?\s"
_BITMAP_HEADER = re.compile(rb"P([14])" + 2 * _NUMBER + _LAST_SPACE)
_HEADER = re.compile(rb"P([2356Ff])" + 3 * _NUMBER + _LAST_SPACE)
_PAM_HEADER = re.compile(rb"P7\s(.*?)^ENDHDR\r?\n", re.DOTALL | re.MULTILINE)
_NEXT_PICTURE = re.compile(rb"\s*(?=P[1-7Ff]\s)")


def read(data: bytes) -> Frames:
    """Read all pictures in the file as frames."""
    frames = []
    comments: list[tuple[str, bytes]] = []
    alpha = False
    position = 0
    while gap := _NEXT_PICTURE.match(data, position):
        if header := _PAM_HEADER.match(data, gap.end()):
            fields = dict(re.findall(rb"(?m)^\s*([A-Z]+)[ \t]+(\S+)", header[1]))
            shape = tuple(int(fields[name]) for name in (b"HEIGHT", b"WIDTH", b"DEPTH"))
            pixels, position = _read_levels(data, header.end(), shape, int(fields[b"MAXVAL"]))
            alpha = b"ALPHA" in fields.get(b"TUPLTYPE", b"")
        elif header := _BITMAP_HEADER.match(data, gap.end()) or _HEADER.match(data, gap.end()):
            pixels, position = _read_pixels(header, data)
        else:
            raise ValueError("its header is incomplete")
        frames.append(pixels)
        comments += [("Comment", comment[1:].strip()) for comment in re.findall(_COMMENT, header[0])]
    return np.stack(frames), PictureInfo(alpha, metadata=Metadata(texts=tuple(comments)), storage=Storage(end=position))


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    """Write a binary PGM or PPM."""
    _, height, width, channels = pixels.shape
    file.write(f"P{5 if channels == 1 else 6}\n{width} {height}\n{np.iinfo(pixels.dtype).max}\n".encode())
    file.write(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).data)


def _read_pixels(header: re.Match[bytes], data: bytes) -> tuple[Array, int]:
    """Return the pixels that follow a header, and the offset at which they end."""
    kind = header[1].decode()  # P1 to P3 are text, P4 to P6 are binary, and Pf and PF hold floats.
    width = int(header[2])
    height = int(header[3])
    start = header.end()
    shape = (height, width, 3 if kind in "36F" else 1)
    if kind in "123":
        return _read_text(data, start, shape, None if kind == "1" else int(header[4]))
    if kind == "4":  # Each bit is a pixel, and 1 is black.
        rows, end = _read_binary(data, start, (height, ceil_div(width, 8), 1), "u1")
        return ~to_full_scale(np.unpackbits(rows, axis=1, count=width), 1), end
    if kind in "56":
        return _read_levels(data, start, shape, int(header[4]))
    floats, end = _read_binary(data, start, shape, "<f4" if float(header[4]) < 0 else ">f4")
    return np.flipud(floats).astype(np.float32), end  # The bottom row comes first.


def _read_levels(data: bytes, start: int, shape: tuple[int, ...], max_level: int) -> tuple[Array, int]:
    levels, end = _read_binary(data, start, shape, "u1" if max_level < 256 else ">u2")
    return to_full_scale(levels, max_level), end


def _read_binary(data: bytes, start: int, shape: tuple[int, ...], dtype: str) -> tuple[Array, int]:
    require_room(1, shape[0], shape[1], shape[2] * np.dtype(dtype).itemsize)
    size = prod(shape) * np.dtype(dtype).itemsize
    if data[start - 1 : start + 1] == b"\r\n" and len(data) == start + size + 1:  # a header with Windows's line ends
        start += 1
    return np.frombuffer(data, dtype, prod(shape), start).reshape(shape), start + size


def _read_text(data: bytes, start: int, shape: tuple[int, ...], max_level: int | None) -> tuple[Array, int]:
    """Read samples that are written as text. Without a `max_level`, each digit is a pixel, and 1 is black."""
    require_room(1, shape[0], shape[1], 8 * shape[2])
    following = re.compile(rb"(?m)^P[1-7Ff]\s").search(data, start)
    end = following.start() if following else len(data)
    text = re.sub(_COMMENT, b"", data[start:end])
    if max_level is None:
        return ~to_full_scale(np.frombuffer(b"".join(text.split()), np.uint8) - ord("0"), 1).reshape(shape), end
    levels = np.fromstring(text, np.int64, sep=" ").reshape(shape)
    if levels.min() < 0 or levels.max() > max_level:
        raise ValueError(f"it has samples outside 0..{max_level}")
    return to_full_scale(levels, max_level), end
