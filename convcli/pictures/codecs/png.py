"""Reading a PNG, through libpng. It gets each frame of an animation as a picture of its own."""

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from zlib_ng import zlib_ng

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, Picture, Storage
from convcli.pictures.exif import as_block, with_exif, with_resources
from convcli.pictures.metadata import COPIES
from convcli.pictures.samples import Frames, Patch, compose, require_room

_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_LIBPNG_LONGEST_SIDE = 1_000_000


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


# Writing a PNG on all cores.
#
# The libraries' writers compress on one core, which is most of a command's time. Here zlib-ng compresses strips of rows
# side by side; a flushed deflate stream may simply be followed by the next.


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


# The chunks that a PNG consists of, and what they say besides the pixels.


SIGNATURE = b"\x89PNG\r\n\x1a\n"
XMP_KEYWORD = "XML:com.adobe.xmp"

_COLOUR = (b"gAMA", b"cHRM", b"sRGB")
_FACTS = (*_COLOUR, b"cICP", b"iCCP", b"pHYs", b"eXIf", b"tIME")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_OF_THE_PIXELS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT bKGD sBIT hIST sPLT mDCV cLLI iDOT caNv vpAg orNT"
_KNOWN = {*_FACTS, *_TEXTS, *_OF_THE_PIXELS.split()}
_RAW_PROFILE = "Raw profile type "  # ImageMagick's way to store other formats' metadata
_MOST_TEXT_BYTES = 2**25


class Chunk(NamedTuple):
    name: bytes
    whole: memoryview

    @property
    def contents(self) -> memoryview:
        return self.whole[8:-4]

    @property
    def is_intact(self) -> bool:
        return zlib_ng.crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:])


def chunk(name: bytes, contents: bytes) -> list[bytes]:
    checksum = zlib_ng.crc32(contents, zlib_ng.crc32(name))
    return [struct.pack(">I", len(contents)), name, contents, struct.pack(">I", checksum)]


def chunks_of(data: bytes) -> Iterator[Chunk]:
    position, name, view = len(SIGNATURE), b"", memoryview(data)
    while position + 12 <= len(data) and name != b"IEND":
        size, name = struct.unpack_from(">I4s", data, position)
        yield Chunk(name, view[position : position + size + 12])
        position += size + 12


def describe(chunks: list[Chunk]) -> Picture:
    """A damaged chunk is passed over."""
    found = {each.name: bytes(each.contents) for each in chunks if each.name in _FACTS and each.is_intact}
    picture = Picture(png_colour=tuple((name, found[name]) for name in _COLOUR if name in found))
    with suppress(KeyError, ValueError):
        primaries, transfer, _, full_range = found[b"cICP"]
        picture = picture._replace(cicp=Cicp(primaries, transfer, bool(full_range)))
    with suppress(KeyError, ValueError, zlib.error):
        picture = picture._replace(profile=_inflate(found[b"iCCP"].partition(b"\0")[2][1:], _MOST_TEXT_BYTES))
    with suppress(KeyError, struct.error):
        across, down, in_metres = struct.unpack(">IIB", found[b"pHYs"])
        picture = picture._replace(dpi=(across * 0.0254, down * 0.0254) if in_metres else None)
    unknown = {f"the chunk {each.name.decode()}": None for each in chunks if _is_unknown(each.name)}
    metadata = Metadata(others=tuple(unknown), png_time=found.get(b"tIME", b""))
    if b"eXIf" in found:
        metadata = with_exif(metadata, found[b"eXIf"])
    return picture._replace(metadata=_with_texts(metadata, chunks))


def _is_unknown(name: bytes) -> bool:
    return name not in _KNOWN and name.isalpha()


def _with_texts(metadata: Metadata, chunks: list[Chunk]) -> Metadata:
    texts, others, exif_keywords, room = [], [], [], _MOST_TEXT_BYTES
    for each in chunks:
        if each.name not in _TEXTS:
            continue
        try:
            keyword, text = _text(each, room)
            room -= len(text)
            if keyword.startswith(_RAW_PROFILE):
                _title, _length, digits = text.strip().split(b"\n", 2)
                text = bytes.fromhex(digits.decode())
        except ValueError, IndexError, zlib.error:
            others.append("damaged or oversized text")
            room //= 2  # Many such chunks must not each be inflated as far as the first.
            continue
        if keyword == XMP_KEYWORD or keyword.startswith(_RAW_PROFILE):
            metadata = _with_profile(metadata, "xmp" if keyword == XMP_KEYWORD else keyword.split(" ")[-1], text)
        elif keyword.startswith("exif:"):  # These may hide previews, places and old sizes.
            exif_keywords.append(keyword)
        else:
            texts.append((keyword, text))
    others += [_name_of_exif_text(keyword, metadata) for keyword in exif_keywords]
    return metadata._replace(texts=tuple(texts), others=tuple(dict.fromkeys([*metadata.others, *others])))


def _with_profile(metadata: Metadata, kind: str, contents: bytes) -> Metadata:
    if kind == "xmp" and metadata.xmp in (b"", contents):
        return metadata._replace(xmp=contents)
    if kind in ("exif", "APP1"):
        read = with_exif(metadata, contents)
        if metadata.exif in (None, read.exif):
            return read
    if kind == "iptc" and contents.startswith(b"\x1c"):
        return metadata._replace(iptc=contents)
    if kind in ("iptc", "8bim"):
        return with_resources(metadata, contents)
    return metadata._replace(others=(*metadata.others, f"a text chunk's {kind} profile"))


def _name_of_exif_text(keyword: str, metadata: Metadata) -> str:
    """ImageMagick repeats EXIF as text, which may outlive the block that it came from."""
    directories = metadata.exif.directories if metadata.exif else {}
    if re.match("exif:GPS(Dest)?L", keyword) and not directories.get("gps"):
        return "the location in ImageMagick's text"
    return COPIES if directories else "the EXIF in ImageMagick's text"


def _text(chunk: Chunk, room: int) -> tuple[str, bytes]:
    keyword, rest = bytes(chunk.contents).split(b"\0", 1)
    if chunk.name == b"iTXt":
        _language, _translation, text = rest[2:].split(b"\0", 2)
        return keyword.decode("latin-1"), _inflate(text, room) if rest[0] else text
    text = _inflate(rest[1:], room) if chunk.name == b"zTXt" else rest
    return keyword.decode("latin-1"), text.decode("latin-1").encode()


def _inflate(data: bytes, room: int) -> bytes:
    stream = zlib.decompressobj()
    inflated = stream.decompress(data, max(1, room))
    if not stream.eof:
        raise ValueError("it is cut short or too long")
    return inflated


_END = b"".join(chunk(b"IEND", b""))
