"""Picture files made byte by byte."""

import struct
import zlib

import numpy as np


def _png(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [*chunks, (b"IEND", b"")]
    )


def _compressed(rows):
    return zlib.compress(b"".join(b"\0" + row for row in rows), 1)


def png(width, height, depth, colour_type, rows, *extra):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return _png([(b"IHDR", header), *extra, (b"IDAT", _compressed(rows))])


def apng(width, height, depth, frames, stand_in):
    """RGBA, with a default image that is not part of the animation."""

    def rows(pixels):
        return _compressed(row.tobytes() for row in pixels.astype(f">u{depth // 8}"))

    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 6, 0, 0, 0))]
    chunks += [(b"acTL", struct.pack(">II", len(frames), 0)), (b"IDAT", rows(stand_in))]
    for index, (pixels, left, disposal, blends, delay) in enumerate(frames):
        control = struct.pack(">5I2H2B", 2 * index, *pixels.shape[1::-1], left, 0, delay, 1000, disposal, blends)
        chunks += [(b"fcTL", control), (b"fdAT", struct.pack(">I", 2 * index + 1) + rows(pixels))]
    return _png(chunks)


def ink_profile():
    """A CMYK profile in which bare paper is white, all inks together are black, and any one is a grey of L* = 50."""
    corners = np.tile(np.array([0x7F80, 0x8000, 0x8000], ">u2"), (16, 1))
    corners[0, 0], corners[-1, 0] = 0xFF00, 0
    identity, line = (np.eye(3) * 65536).astype(">i4").tobytes(), b"\0\0\xff\xff"
    table = b"mft2" + bytes(4) + b"\4\3\2\0" + identity + b"\0\2\0\2" + line * 4 + corners.tobytes() + line * 3
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
