"""Writing a PNG on all cores.

The libraries' writers compress on one core, which is most of a command's time. Here zlib-ng compresses strips of rows
side by side; a flushed deflate stream may simply be followed by the next.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.formats.tensor import Picture

_LEVEL = 7  # The first at which zlib-ng looks as hard for repeats as zlib does by default.
_STRIP_BYTES = 2**19
_WINDOW_BYTES = 2**15
_FILTERS = _NONE, _SUB, _UP, _PAETH = 0, 1, 2, 4


class _Recipe(NamedTuple):
    filter: int
    runs_only: bool
    """Look for runs but not for repeats: several times faster, and as good on photos."""


def write_png(file: BinaryIO, pixels: Array, picture: Picture) -> None:
    frames, height, width, channels = pixels.shape
    file.write(b"\x89PNG\r\n\x1a\n")
    colour_type = (0, 4, 2, 6)[channels - 1]
    _chunk(file, b"IHDR", struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, colour_type, 0, 0, 0))
    for name, contents in _metadata(picture):
        _chunk(file, name, contents)
    if frames > 1:
        _chunk(file, b"acTL", struct.pack(">II", frames, picture.loop))
    sequence = iter(range(2**31))
    for index, frame in enumerate(pixels):
        if frames > 1:
            delay = min(65535, round(picture.durations[index])) if picture.durations else 100
            _chunk(file, b"fcTL", struct.pack(">IIIIIHHBB", next(sequence), width, height, 0, 0, delay, 1000, 0, 0))
        _write_frame(file, frame, sequence if index else None)
    _chunk(file, b"IEND", b"")


def _metadata(picture: Picture) -> Iterator[tuple[bytes, bytes]]:
    yield from picture.png_colour
    if picture.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib_ng.compress(picture.profile)
    if picture.dpi:
        yield b"pHYs", struct.pack(">IIB", *(min(2**31 - 1, round(dots / 0.0254)) for dots in picture.dpi), 1)


def _chunk(file: BinaryIO, name: bytes, contents: bytes) -> None:
    checksum = zlib_ng.crc32(contents, zlib_ng.crc32(name))
    file.writelines([struct.pack(">I", len(contents)), name, contents, struct.pack(">I", checksum)])


def _write_frame(file: BinaryIO, frame: Array, sequence: Iterator[int] | None) -> None:
    recipe, checksum, rows_left = _choose_recipe(frame), 1, len(frame)
    high = max(1, _STRIP_BYTES // frame[0].nbytes)

    def work(top: int, scratch: Scratch) -> tuple[Array, bytes]:
        lines, packed = _pack(frame, top, high, recipe)
        return lines, packed if top else b"\x78\x01" + packed

    def collect(strip: tuple[Array, bytes]) -> None:
        nonlocal checksum, rows_left
        checksum, rows_left = zlib_ng.adler32(strip[0].data, checksum), rows_left - len(strip[0])
        contents = strip[1] if rows_left else strip[1] + struct.pack(">I", checksum)
        if sequence is None:
            _chunk(file, b"IDAT", contents)
        else:
            _chunk(file, b"fdAT", struct.pack(">I", next(sequence)) + contents)

    workers.run(range(0, len(frame), high), work, collect, worker_bytes=16 * _STRIP_BYTES)


def _choose_recipe(frame: Array) -> _Recipe:
    """Try recipes on a few rows. Drawings and screenshots repeat themselves, and photos do not."""

    def size(recipe: _Recipe, bands: int, rows: int) -> int:
        tops = {len(frame) * (2 * band + 1) // (2 * bands) for band in range(bands)}
        return sum(len(_pack(frame, top, rows, recipe)[1]) for top in tops)

    row_bytes, bands = frame[0].nbytes, min(8, 3 + len(frame) // 500)
    rows = 1 + 4096 // row_bytes
    quick = {_Recipe(kind, True): size(_Recipe(kind, True), bands, rows) for kind in _FILTERS}
    best = min(quick, key=quick.__getitem__)
    if bands * rows * row_bytes / 12 < quick[best] <= 1.08 * size(best._replace(runs_only=False), bands, rows):
        return best
    rows = 1 + min(_WINDOW_BYTES // row_bytes, len(frame) // bands)
    return min((_Recipe(kind, False) for kind in _FILTERS), key=lambda recipe: size(recipe, bands, rows))


def _pack(frame: Array, top: int, rows: int, recipe: _Recipe) -> tuple[Array, bytes]:
    """Filter and compress some rows. Repeats are also looked for in the rows before them."""
    start = top if recipe.runs_only else max(0, top - 1 - _WINDOW_BYTES // frame[0].nbytes)
    history, lines = np.split(_filtered(frame, start, top + rows, recipe.filter), [top - start])
    strategy = zlib_ng.Z_RLE if recipe.runs_only else zlib_ng.Z_DEFAULT_STRATEGY
    dictionary = [history.tobytes()[-_WINDOW_BYTES:]] if history.size else []
    stream = zlib_ng.compressobj(_LEVEL, zlib_ng.DEFLATED, -15, 9, strategy, *dictionary)
    end = zlib_ng.Z_FINISH if top + rows >= len(frame) else zlib_ng.Z_SYNC_FLUSH
    return lines, stream.compress(lines.data) + stream.flush(end)


def _filtered(frame: Array, top: int, bottom: int, kind: int) -> Array:
    """Rows as PNG stores them: the filter's number, then each byte less a guess made from its neighbours."""
    rows, step = frame[max(0, top - 1) : bottom], frame[0, 0].nbytes
    padded = np.zeros((len(rows) + (top == 0), step + frame[0].nbytes), np.uint8)
    padded[-len(rows) :, step:] = (
        np.ascontiguousarray(rows, rows.dtype.newbyteorder(">")).view(np.uint8).reshape(len(rows), -1)
    )
    here, left, up, corner = padded[1:, step:], padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    lines = np.empty((len(here), 1 + here.shape[1]), np.uint8)
    lines[:, 0] = kind
    guess = _paeth(left, up, corner) if kind == _PAETH else left if kind == _SUB else up if kind == _UP else 0
    np.subtract(here, guess, out=lines[:, 1:])
    return lines


def _paeth(left: Array, up: Array, corner: Array) -> Array:
    """Whichever neighbour is nearest to left + up - corner, without branches."""
    down, across = np.subtract(left, corner, dtype=np.int16), np.subtract(up, corner, dtype=np.int16)
    to_left, to_up, to_corner = np.abs(across), np.abs(down), np.abs(down + across)
    other = corner + (up - corner) * (to_up <= to_corner).view(np.uint8)
    return other + (left - other) * (to_left <= np.minimum(to_up, to_corner)).view(np.uint8)
