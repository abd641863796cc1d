"""Writing a PNG on all cores.

The libraries' writers compress on one core, which is most of a command's time. Here zlib-ng compresses strips of rows
side by side; a flushed deflate stream may simply be followed by the next.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.formats.picture import Picture
from convcli.formats.pictures.codecs.png_chunks import SIGNATURE, XMP_KEYWORD, chunk
from convcli.formats.pictures.metadata.exif import as_block

_LEVELS = 3, 5, 7  # Each takes two or three times as long. At 7, zlib-ng looks as hard as zlib does by default.
_WORTH_REPEATS, _WORTH_A_LEVEL = 1.08, 1.12  # How much larger the quicker way may make a file.
_STRIP_BYTES = 2**19
_WINDOW_BYTES = 2**15
_SMALL_FRAME_BYTES = 2**14
_FILTERS = _NONE, _SUB, _UP, _PAETH = 0, 1, 2, 4


class _Recipe(NamedTuple):
    filter: int
    repeats: int = 0
    """The level at which to look for repeats, and not just for runs. That is slower, and no better on photos."""


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    frames, height, width, channels = pixels.shape
    file.write(SIGNATURE)
    colour_type = (0, 4, 2, 6)[channels - 1]
    _chunk(file, b"IHDR", struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, colour_type, 0, 0, 0))
    for name, contents in _metadata(picture):
        _chunk(file, name, contents)
    if frames > 1:
        _chunk(file, b"acTL", struct.pack(">II", frames, picture.loop))
    sequence = iter(range(2**31))
    write_frame = _write_small_frame if frames > 1 and pixels[0].nbytes <= _SMALL_FRAME_BYTES else _write_frame
    for index, frame in enumerate(pixels):
        if frames > 1:
            delay = _as_fraction(picture.durations[index] if picture.durations else 100)
            _chunk(file, b"fcTL", struct.pack(">IIIIIHHBB", next(sequence), width, height, 0, 0, *delay, 0, 0))
        write_frame(file, frame, sequence if index else None)
    _chunk(file, b"IEND", b"")


def _as_fraction(milliseconds: float) -> tuple[int, int]:
    """Seconds, in two 16-bit numbers."""
    per_second = 1000 if milliseconds <= 65535 else 1
    return min(65535, round(milliseconds * per_second / 1000)), per_second


def _metadata(picture: Picture) -> Iterator[tuple[bytes, bytes]]:
    yield from picture.png_colour
    if picture.cicp:
        yield b"cICP", bytes([picture.cicp.primaries, picture.cicp.transfer, 0, picture.cicp.full_range])
    if picture.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib_ng.compress(picture.profile)
    per_metre = [round(dots / 0.0254) for dots in picture.dpi or ()]
    if per_metre and all(0 < dots < 2**31 for dots in per_metre):
        yield b"pHYs", struct.pack(">IIB", *per_metre, 1)
    if picture.metadata.exif:
        yield b"eXIf", as_block(picture.metadata.exif)
    if picture.metadata.png_time:
        yield b"tIME", picture.metadata.png_time
    xmp = [(XMP_KEYWORD, picture.metadata.xmp)] if picture.metadata.xmp else []
    for keyword, text in (*xmp, *picture.metadata.texts):
        if text.isascii() and keyword != XMP_KEYWORD:
            yield b"tEXt", keyword.encode("latin-1") + b"\0" + text
        else:
            yield b"iTXt", keyword.encode("latin-1") + bytes(5) + text


def _chunk(file: BinaryIO, name: bytes, contents: bytes) -> None:
    file.writelines(chunk(name, contents))


def _write_rows(file: BinaryIO, compressed: bytes, sequence: Iterator[int] | None) -> None:
    if sequence is None:
        _chunk(file, b"IDAT", compressed)
    else:
        _chunk(file, b"fdAT", struct.pack(">I", next(sequence)) + compressed)


def _write_small_frame(file: BinaryIO, frame: Array, sequence: Iterator[int] | None) -> None:
    """Trying recipes would take a hundred times as long as this."""
    stored = np.ascontiguousarray(frame, frame.dtype.newbyteorder(">")).reshape(len(frame), -1).view(np.uint8)
    lines = np.empty((len(stored), 1 + stored.shape[1]), np.uint8)
    lines[:, 0], lines[:, 1:] = _UP, stored
    lines[1:, 1:] -= stored[:-1]
    _write_rows(file, zlib_ng.compress(lines.data), sequence)


def _write_frame(file: BinaryIO, frame: Array, sequence: Iterator[int] | None) -> None:
    recipe, checksum, rows_left = _choose_recipe(frame), 1, len(frame)
    high = max(1, _STRIP_BYTES // frame[0].nbytes)

    def work(top: int, scratch: Scratch) -> tuple[Array, bytes]:
        lines, packed = _pack(frame, top, high, recipe, scratch)
        return lines, packed if top else b"\x78\x01" + packed

    def collect(strip: tuple[Array, bytes]) -> None:
        nonlocal checksum, rows_left
        checksum, rows_left = zlib_ng.adler32(strip[0].data, checksum), rows_left - len(strip[0])
        _write_rows(file, strip[1] if rows_left else strip[1] + struct.pack(">I", checksum), sequence)

    workers.run(range(0, len(frame), high), work, collect, worker_bytes=16 * _STRIP_BYTES)


def _choose_recipe(frame: Array) -> _Recipe:
    """Try recipes on a few rows. Drawings and screenshots repeat themselves, and photos do not."""
    scratch = Scratch()

    def size(recipe: _Recipe, tops: Sequence[int], rows: int) -> int:
        return sum(len(_pack(frame, top, rows, recipe, scratch)[1]) for top in tops)

    row_bytes, bands = frame[0].nbytes, min(8, 4 + len(frame) // 500)
    tops, rows = [len(frame) * (2 * band + 1) // (2 * bands) for band in range(bands)], 1 + 4096 // row_bytes
    sizes = {kind: size(_Recipe(kind), tops, rows) for kind in _FILTERS}
    kind = min(sizes, key=sizes.__getitem__)
    if bands * rows * row_bytes / 12 < sizes[kind] <= _WORTH_REPEATS * size(_Recipe(kind, _LEVELS[-1]), tops, rows):
        return _Recipe(kind)
    rows = 1 + min(_WINDOW_BYTES // row_bytes, len(frame) // bands)
    kind = min(_FILTERS, key=lambda kind: size(_Recipe(kind, _LEVELS[1]), tops, rows))
    sizes = {level: size(_Recipe(kind, level), tops, rows) for level in _LEVELS}
    return _Recipe(kind, next(level for level in _LEVELS if sizes[level] <= _WORTH_A_LEVEL * sizes[_LEVELS[-1]]))


def _pack(frame: Array, top: int, rows: int, recipe: _Recipe, scratch: Scratch) -> tuple[Array, bytes]:
    """Filter and compress some rows. Repeats are also looked for in the rows before them."""
    start = max(0, top - 1 - _WINDOW_BYTES // frame[0].nbytes) if recipe.repeats else top
    history, lines = np.split(_filtered(frame, start, top + rows, recipe.filter, scratch), [top - start])
    strategy = zlib_ng.Z_DEFAULT_STRATEGY if recipe.repeats else _quick_strategy(lines)
    dictionary = [history.tobytes()[-_WINDOW_BYTES:]] if history.size else []
    stream = zlib_ng.compressobj(recipe.repeats or _LEVELS[-1], zlib_ng.DEFLATED, -15, 9, strategy, *dictionary)
    end = zlib_ng.Z_FINISH if top + rows >= len(frame) else zlib_ng.Z_SYNC_FLUSH
    return lines, stream.compress(lines.data) + stream.flush(end)


def _quick_strategy(lines: Array) -> int:
    """A noisy photo has no long runs, and not looking for any is quicker still."""
    words = lines.ravel()[: lines.size // 8 * 8].view(np.uint64)
    return zlib_ng.Z_HUFFMAN_ONLY if np.count_nonzero(words) > 0.99 * words.size else zlib_ng.Z_RLE


def _filtered(frame: Array, top: int, bottom: int, kind: int, scratch: Scratch) -> Array:
    """Rows as PNG stores them: the filter's number, then each byte less a guess made from its neighbours."""
    rows, step = frame[max(0, top - 1) : bottom], frame[0, 0].nbytes
    padded = scratch.array("patch", (len(rows) + (top == 0), step + frame[0].nbytes), np.uint8)
    padded[0] = padded[:, :step] = 0
    stored = np.ascontiguousarray(rows, rows.dtype.newbyteorder(">"))
    padded[-len(rows) :, step:] = stored.reshape(len(rows), -1).view(np.uint8)
    here, left, up, corner = padded[1:, step:], padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    lines = np.empty((len(here), 1 + here.shape[1]), np.uint8)
    lines[:, 0] = kind
    guess = _paeth(left, up, corner, scratch) if kind == _PAETH else left if kind == _SUB else up if kind == _UP else 0
    np.subtract(here, guess, out=lines[:, 1:])
    return lines


def _paeth(left: Array, up: Array, corner: Array, scratch: Scratch) -> Array:
    """Whichever neighbour is nearest to left + up - corner. Fresh arrays would cost more than the arithmetic."""
    to_left, to_up, least, chosen, spare, guess = scratch.array("col", (6, *left.shape), np.uint8)

    def distance(a: Array, b: Array, out: Array) -> None:
        np.subtract(np.maximum(a, b, out=out), np.minimum(a, b, out=spare), out=out)

    def prefer(neighbour: Array, own: Array) -> None:
        """Take the neighbour where its distance is as small as the least so far."""
        is_nearer = np.less_equal(own, least, out=chosen.view(bool)).view(np.uint8)
        np.add(guess, np.multiply(np.subtract(neighbour, guess, out=spare), is_nearer, out=spare), out=guess)

    distance(up, corner, to_left)
    distance(left, corner, to_up)
    distance(to_left, to_up, least)
    # That is the corner's distance, unless left and up lie on the same side of it: then it is the farthest.
    sides = np.less(left, corner, out=spare.view(bool)), np.less(up, corner, out=guess.view(bool))
    least |= np.negative(np.equal(*sides, out=sides[0]).view(np.uint8), out=spare)
    np.minimum(least, to_up, out=least)
    guess[...] = corner
    prefer(up, to_up)
    prefer(left, to_left)
    return guess
