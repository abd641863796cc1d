"""Reading and writing PNG, including animations.

libpng decodes the pixels. It gets each frame of an animation as a picture of its own.

Writing is done here, because the libraries' writers compress on one core, which is most of a command's time. zlib-ng
compresses strips of rows in parallel. That works because a flushed deflate stream may simply be followed by the next.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from zlib_ng import zlib_ng

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.errors import ConvError
from convcli.files.tensor import Cicp, Metadata, PictureInfo, Storage
from convcli.pictures.exif import as_block, with_exif, with_photoshop_resources
from convcli.pictures.metadata import IMAGEMAGICK_COPIES
from convcli.pictures.samples import Frames, Patch, compose_frames, require_room

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # for each colour type
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # for each number of channels
_LIBPNG_LONGEST_SIDE = 1_000_000
_METRES_PER_INCH = 0.0254

_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB")
_METADATA_CHUNKS = (*_COLOUR_CHUNKS, b"cICP", b"iCCP", b"pHYs", b"eXIf", b"tIME")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PIXEL_CHUNKS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT bKGD sBIT hIST sPLT mDCV cLLI iDOT caNv vpAg orNT"
_KNOWN_CHUNKS = {*_METADATA_CHUNKS, *_TEXT_CHUNKS, *_PIXEL_CHUNKS.split()}
_XMP_KEYWORD = "XML:com.adobe.xmp"
_RAW_PROFILE = "Raw profile type "  # ImageMagick's way to store other formats' metadata
_MAX_TEXT_BYTES = 2**25

# PNG's filters. Each predicts a byte from its neighbours, and stores the difference.
_NONE = 0
_SUB = 1
_UP = 2
_PAETH = 4
_FILTERS = (_NONE, _SUB, _UP, _PAETH)

_LEVELS = 3, 5, 7  # Each takes two or three times as long. At 7, zlib-ng looks as hard as zlib does by default.
# How much larger a file may get by not searching for repeats, and by searching at a lower level.
_MAX_GROWTH_WITHOUT_SEARCH = 1.08
_MAX_GROWTH_AT_LOWER_LEVEL = 1.12
_STRIP_BYTES = 2**19
_WINDOW_BYTES = 2**15  # how far back deflate looks for repeats
_SMALL_FRAME_BYTES = 2**14
_ZLIB_HEADER = b"\x78\x01"


class _PngChunk(NamedTuple):
    """A chunk of a file. `whole` is its length, its name, its contents and its checksum."""

    name: bytes
    whole: memoryview

    @property
    def contents(self) -> memoryview:
        return self.whole[8:-4]

    @property
    def is_intact(self) -> bool:
        return zlib_ng.crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:])


class _Recipe(NamedTuple):
    """How to compress a frame."""

    filter: int
    search_level: int = 0
    """The zlib level at which to search for repeats, or 0 for runs only. A search is slow, and no use on photos."""


def read(data: bytes) -> Frames:
    chunks = list(_chunks_of(data))
    header = bytes(chunks[0].contents)
    if chunks[0].name != b"IHDR" or not chunks[0].is_intact or not data.startswith(_SIGNATURE):
        raise ValueError("its header is damaged")
    width, height, depth, colour_type = struct.unpack_from(">IIBB", header)
    animation = next((chunk for chunk in chunks if chunk.name == b"acTL"), None)
    count, plays = struct.unpack(">II", animation.contents) if animation else (1, 0)
    require_room(count, height, width, _CHANNELS[colour_type] * (2 if depth == 16 else 1))
    palette_chunks = b"".join(chunk.whole for chunk in chunks if chunk.name in (b"PLTE", b"tRNS"))
    end = len(_SIGNATURE) + sum(len(chunk.whole) for chunk in chunks)
    picture = _describe(chunks)._replace(storage=Storage(end=end))
    if animation:
        frames = _split_frames(chunks)
        if len(frames) != count:
            raise EOFError("frames are missing")
        patches = _decode_patches(header, palette_chunks, frames)
        first = next(patches)
        shape = (count, height, width, first.pixels.shape[2])
        pixels = compose_frames(chain([first], patches), shape, first.pixels.dtype)
        picture = picture._replace(durations=tuple(_duration(control) for control, _ in frames), loop=plays)
    elif max(width, height) > _LIBPNG_LONGEST_SIDE:
        compressed = b"".join(chunk.contents for chunk in chunks if chunk.name == b"IDAT")
        pixels = _decode_with_pillow(header, palette_chunks, compressed)[None]
    else:
        pixels = imagecodecs.png_decode(data).reshape(1, height, width, -1)
    return pixels, picture._replace(alpha=pixels.shape[3] in (2, 4))


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    frames, height, width, channels = pixels.shape
    file.write(_SIGNATURE)
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, _COLOUR_TYPES[channels], 0, 0, 0)
    _write_chunk(file, b"IHDR", header)
    for name, contents in _metadata_chunks(picture):
        _write_chunk(file, name, contents)
    if frames > 1:
        _write_chunk(file, b"acTL", struct.pack(">II", frames, picture.loop))
    sequence = iter(range(2**31))  # The chunks of an animation are numbered.
    write_frame = _write_small_frame if frames > 1 and pixels[0].nbytes <= _SMALL_FRAME_BYTES else _write_frame
    for index, frame in enumerate(pixels):
        if frames > 1:
            delay = _as_fraction(picture.durations[index] if picture.durations else 100)
            _write_chunk(file, b"fcTL", struct.pack(">IIIIIHHBB", next(sequence), width, height, 0, 0, *delay, 0, 0))
        write_frame(file, frame, sequence if index else None)
    _write_chunk(file, b"IEND", b"")


# Chunks.


def _chunks_of(data: bytes) -> Iterator[_PngChunk]:
    view = memoryview(data)
    position = len(_SIGNATURE)
    name = b""
    while position + 12 <= len(data) and name != b"IEND":
        size, name = struct.unpack_from(">I4s", data, position)
        yield _PngChunk(name, view[position : position + size + 12])
        position += size + 12


def _chunk_pieces(name: bytes, contents: bytes) -> list[bytes]:
    """Return a chunk's length, name, contents and checksum. They are not joined, which would copy the contents."""
    checksum = zlib_ng.crc32(contents, zlib_ng.crc32(name))
    return [struct.pack(">I", len(contents)), name, contents, struct.pack(">I", checksum)]


def _write_chunk(file: BinaryIO, name: bytes, contents: bytes) -> None:
    file.writelines(_chunk_pieces(name, contents))


# Decoding the pixels.


def _split_frames(chunks: list[_PngChunk]) -> list[tuple[memoryview, list[memoryview]]]:
    """Return each frame's control block and compressed rows.

    Rows that come before the first control block are only a still that stands in for the animation.
    """
    frames: list[tuple[memoryview, list[memoryview]]] = []
    for chunk in chunks:
        if chunk.name in (b"fcTL", b"IDAT", b"fdAT") and not chunk.is_intact:
            raise ValueError("a frame's checksum is wrong")
        if chunk.name == b"fcTL":
            frames.append((chunk.contents, []))
        elif chunk.name in (b"IDAT", b"fdAT") and frames:
            frames[-1][1].append(chunk.contents[4:] if chunk.name == b"fdAT" else chunk.contents)
    return frames


def _decode_patches(
    header: bytes, palette_chunks: bytes, frames: list[tuple[memoryview, list[memoryview]]]
) -> Iterator[Patch]:
    canvas_width, canvas_height = struct.unpack_from(">II", header)
    for index, (control, rows) in enumerate(frames):
        width, height, left, top, disposal, blends = struct.unpack(">4xIIII4xBB", control)
        if left + width > canvas_width or top + height > canvas_height:
            raise ValueError("a frame lies outside the picture")
        pixels = _decode_frame(bytes(control[4:12]) + header[8:], palette_chunks, b"".join(rows))
        yield Patch(pixels, top, left, bool(blends and index), ("keep", "clear", "restore")[disposal])


def _duration(control: memoryview) -> float:
    """Return the duration in a frame's control block, in milliseconds."""
    numerator, denominator = struct.unpack_from(">HH", control, 20)
    return 1000 * numerator / (denominator or 100)


def _decode_frame(header: bytes, palette_chunks: bytes, compressed: bytes) -> Array:
    """Decode one frame of an animation, by making it a PNG file of its own."""
    width, height = struct.unpack_from(">II", header)
    if max(width, height) > _LIBPNG_LONGEST_SIDE:
        return _decode_with_pillow(header, palette_chunks, compressed)
    pieces = [_SIGNATURE, *_chunk_pieces(b"IHDR", header), palette_chunks]
    pieces += _chunk_pieces(b"IDAT", compressed) + _chunk_pieces(b"IEND", b"")
    return imagecodecs.png_decode(b"".join(pieces)).reshape(height, width, -1)


def _decode_with_pillow(header: bytes, palette_chunks: bytes, compressed: bytes) -> Array:
    """Decode a picture with a side that is too long for libpng.

    Pillow has no limit on a side, but takes at most four bytes of each pixel at a time. So 16-bit colour is decoded
    twice, for the high bytes and for the low bytes.
    """
    from PIL import Image

    width, height, depth, colour_type, interlaced = struct.unpack(">IIBB2xB", header)
    if depth < 8 or palette_chunks:
        kind = "a palette, a transparent colour or fewer than 8 bits"
        raise ConvError(
            f"a PNG with {kind} may be at most {_LIBPNG_LONGEST_SIDE:,} pixels wide or high", "Save it as RGB."
        )

    def decode_as(mode: str, stored_as: str) -> Array:
        image = Image.frombytes(mode, (width, height), compressed, "zip", stored_as, interlaced)
        return np.asarray(image).reshape(height, width, -1)

    pixel_bytes = _CHANNELS[colour_type] * depth // 8
    if pixel_bytes <= 4:
        mode = ("L", "LA", "RGB", "RGBA")[pixel_bytes - 1]
        return decode_as(mode, mode).view(f">u{depth // 8}").astype(f"u{depth // 8}")
    mode = "RGB" if pixel_bytes == 6 else "RGBA"
    return decode_as(mode, f"{mode};16B").astype(np.uint16) << 8 | decode_as(mode, f"{mode};16L")


# Encoding the pixels.


def _as_fraction(milliseconds: float) -> tuple[int, int]:
    """Return a duration in seconds, as a numerator and a denominator of 16 bits each."""
    per_second = 1000 if milliseconds <= 65535 else 1
    return min(65535, round(milliseconds * per_second / 1000)), per_second


def _write_rows(file: BinaryIO, compressed: bytes, sequence: Iterator[int] | None) -> None:
    """Write compressed rows. `sequence` is None for the first frame, whose chunks have no numbers."""
    if sequence is None:
        _write_chunk(file, b"IDAT", compressed)
    else:
        _write_chunk(file, b"fdAT", struct.pack(">I", next(sequence)) + compressed)


def _write_small_frame(file: BinaryIO, frame: Array, sequence: Iterator[int] | None) -> None:
    """Write a frame with the Up filter. Trying recipes would take a hundred times as long as this."""
    row_bytes = np.ascontiguousarray(frame, frame.dtype.newbyteorder(">")).reshape(len(frame), -1).view(np.uint8)
    lines = np.empty((len(row_bytes), 1 + row_bytes.shape[1]), np.uint8)
    lines[:, 0] = _UP
    lines[:, 1:] = row_bytes
    lines[1:, 1:] -= row_bytes[:-1]
    _write_rows(file, zlib_ng.compress(lines.data), sequence)


def _write_frame(file: BinaryIO, frame: Array, sequence: Iterator[int] | None) -> None:
    """Compress strips of a frame in parallel, and write them as one zlib stream."""
    recipe = _choose_recipe(frame)
    strip_height = max(1, _STRIP_BYTES // frame[0].nbytes)
    checksum = 1
    rows_left = len(frame)

    def compress(top: int, scratch: Scratch) -> tuple[Array, bytes]:
        lines, compressed = _compress_strip(frame, top, strip_height, recipe, scratch)
        return lines, _ZLIB_HEADER + compressed if top == 0 else compressed

    def write_strip(strip: tuple[Array, bytes]) -> None:
        nonlocal checksum, rows_left
        lines, compressed = strip
        checksum = zlib_ng.adler32(lines.data, checksum)
        rows_left -= len(lines)
        if rows_left == 0:
            compressed += struct.pack(">I", checksum)
        _write_rows(file, compressed, sequence)

    workers.run(range(0, len(frame), strip_height), compress, write_strip, worker_bytes=16 * _STRIP_BYTES)


def _choose_recipe(frame: Array) -> _Recipe:
    """Try recipes on a few bands of rows. Drawings and screenshots repeat themselves, and photos do not."""
    scratch = Scratch()
    row_bytes = frame[0].nbytes
    bands = min(8, 4 + len(frame) // 500)
    tops = [len(frame) * (2 * band + 1) // (2 * bands) for band in range(bands)]
    _, middle_level, best_level = _LEVELS

    def compressed_size(recipe: _Recipe, rows: int) -> int:
        return sum(len(_compress_strip(frame, top, rows, recipe, scratch)[1]) for top in tops)

    # Thin bands are enough to recognise a photo: it compresses poorly, and a search for repeats hardly helps.
    rows = 1 + 4096 // row_bytes
    sizes = {filter_type: compressed_size(_Recipe(filter_type), rows) for filter_type in _FILTERS}
    best_filter = min(sizes, key=sizes.__getitem__)
    if sizes[best_filter] > bands * rows * row_bytes / 12:
        size_with_search = compressed_size(_Recipe(best_filter, best_level), rows)
        if sizes[best_filter] <= _MAX_GROWTH_WITHOUT_SEARCH * size_with_search:
            return _Recipe(best_filter)

    # Otherwise thicker bands show the best filter, and the lowest level that is good enough.
    rows = 1 + min(_WINDOW_BYTES // row_bytes, len(frame) // bands)
    best_filter = min(_FILTERS, key=lambda filter_type: compressed_size(_Recipe(filter_type, middle_level), rows))
    sizes = {level: compressed_size(_Recipe(best_filter, level), rows) for level in _LEVELS}
    level = next(level for level in _LEVELS if sizes[level] <= _MAX_GROWTH_AT_LOWER_LEVEL * sizes[best_level])
    return _Recipe(best_filter, level)


def _compress_strip(frame: Array, top: int, rows: int, recipe: _Recipe, scratch: Scratch) -> tuple[Array, bytes]:
    """Return some rows filtered, and also compressed. A search for repeats includes the rows before them."""
    start = max(0, top - 1 - _WINDOW_BYTES // frame[0].nbytes) if recipe.search_level else top
    history, lines = np.split(_filter_rows(frame, start, top + rows, recipe.filter, scratch), [top - start])
    strategy = zlib_ng.Z_DEFAULT_STRATEGY if recipe.search_level else _quick_strategy(lines)
    dictionary = [history.tobytes()[-_WINDOW_BYTES:]] if history.size else []
    stream = zlib_ng.compressobj(recipe.search_level or _LEVELS[-1], zlib_ng.DEFLATED, -15, 9, strategy, *dictionary)
    flush_mode = zlib_ng.Z_FINISH if top + rows >= len(frame) else zlib_ng.Z_SYNC_FLUSH
    return lines, stream.compress(lines.data) + stream.flush(flush_mode)


def _quick_strategy(lines: Array) -> int:
    """Choose whether to look for runs. A noisy photo has no long ones, and not looking is quicker still."""
    groups_of_eight = lines.ravel()[: lines.size // 8 * 8].view(np.uint64)
    return zlib_ng.Z_HUFFMAN_ONLY if np.count_nonzero(groups_of_eight) > 0.99 * groups_of_eight.size else zlib_ng.Z_RLE


def _filter_rows(frame: Array, top: int, bottom: int, filter_type: int, scratch: Scratch) -> Array:
    """Return rows as PNG stores them: the filter's number, and then each byte minus its prediction."""
    rows = frame[max(0, top - 1) : bottom]  # The prediction needs the row above.
    pixel_bytes = frame[0, 0].nbytes
    # The neighbours above and to the left of the frame count as zeros.
    padded_height = len(rows) + 1 if top == 0 else len(rows)
    padded = scratch.array("patch", (padded_height, pixel_bytes + frame[0].nbytes), np.uint8)
    padded[0] = 0
    padded[:, :pixel_bytes] = 0
    big_endian = np.ascontiguousarray(rows, rows.dtype.newbyteorder(">"))
    padded[-len(rows) :, pixel_bytes:] = big_endian.reshape(len(rows), -1).view(np.uint8)
    current = padded[1:, pixel_bytes:]
    left = padded[1:, :-pixel_bytes]
    up = padded[:-1, pixel_bytes:]
    corner = padded[:-1, :-pixel_bytes]
    prediction: Array | int
    if filter_type == _PAETH:
        prediction = _paeth_prediction(left, up, corner, scratch)
    elif filter_type == _SUB:
        prediction = left
    elif filter_type == _UP:
        prediction = up
    else:
        prediction = 0
    lines = np.empty((len(current), 1 + current.shape[1]), np.uint8)
    lines[:, 0] = filter_type
    np.subtract(current, prediction, out=lines[:, 1:])
    return lines


def _paeth_prediction(left: Array, up: Array, corner: Array, scratch: Scratch) -> Array:
    """Return whichever neighbour is nearest to left + up - corner. Ties go to left, and then to up.

    Everything is computed in place and in uint8, because fresh arrays would cost more than the arithmetic.
    """
    left_distance, up_distance, min_distance, mask, spare, prediction = scratch.array("col", (6, *left.shape), np.uint8)

    def absolute_difference(a: Array, b: Array, out: Array) -> None:
        np.subtract(np.maximum(a, b, out=out), np.minimum(a, b, out=spare), out=out)

    def take_where_nearest(neighbour: Array, distance: Array) -> None:
        """Set the prediction to `neighbour` wherever its `distance` is at most `min_distance`."""
        np.less_equal(distance, min_distance, out=mask.view(bool))
        np.subtract(neighbour, prediction, out=spare)
        np.multiply(spare, mask, out=spare)
        np.add(prediction, spare, out=prediction)

    absolute_difference(up, corner, out=left_distance)
    absolute_difference(left, corner, out=up_distance)
    # This is the corner's distance, unless left and up are on the same side of it. Then it is the farthest: use 255.
    absolute_difference(left_distance, up_distance, out=min_distance)
    left_is_less = np.less(left, corner, out=spare.view(bool))
    up_is_less = np.less(up, corner, out=prediction.view(bool))
    same_side = np.equal(left_is_less, up_is_less, out=left_is_less)
    min_distance |= np.negative(same_side.view(np.uint8), out=spare)
    np.minimum(min_distance, up_distance, out=min_distance)
    prediction[...] = corner
    take_where_nearest(up, up_distance)
    take_where_nearest(left, left_distance)
    return prediction


# Metadata.


def _describe(chunks: list[_PngChunk]) -> PictureInfo:
    """Return what the chunks say besides the pixels. A damaged chunk is skipped."""
    contents = {
        chunk.name: bytes(chunk.contents) for chunk in chunks if chunk.name in _METADATA_CHUNKS and chunk.is_intact
    }
    picture = PictureInfo(png_colour=tuple((name, contents[name]) for name in _COLOUR_CHUNKS if name in contents))
    with suppress(KeyError, ValueError):
        primaries, transfer, _, full_range = contents[b"cICP"]
        picture = picture._replace(cicp=Cicp(primaries, transfer, bool(full_range)))
    with suppress(KeyError, ValueError, zlib.error):
        compressed = contents[b"iCCP"].partition(b"\0")[2][1:]  # It follows the profile's name and the method.
        picture = picture._replace(profile=_inflate(compressed, _MAX_TEXT_BYTES))
    with suppress(KeyError, struct.error):
        across, down, in_metres = struct.unpack(">IIB", contents[b"pHYs"])
        picture = picture._replace(dpi=(across * _METRES_PER_INCH, down * _METRES_PER_INCH) if in_metres else None)
    unknown = dict.fromkeys(f"the chunk {chunk.name.decode()}" for chunk in chunks if _is_unknown(chunk.name))
    metadata = Metadata(unsupported=tuple(unknown), png_time=contents.get(b"tIME", b""))
    if b"eXIf" in contents:
        metadata = with_exif(metadata, contents[b"eXIf"])
    return picture._replace(metadata=_with_texts(metadata, chunks))


def _is_unknown(name: bytes) -> bool:
    return name not in _KNOWN_CHUNKS and name.isalpha()


def _with_texts(metadata: Metadata, chunks: list[_PngChunk]) -> Metadata:
    """Return `metadata` with the contents of the text chunks. Some of those hold XMP, EXIF or IPTC."""
    texts = []
    unsupported = []
    exif_keywords = []
    bytes_left = _MAX_TEXT_BYTES
    for chunk in chunks:
        if chunk.name not in _TEXT_CHUNKS:
            continue
        try:
            keyword, text = _read_text(chunk, bytes_left)
            bytes_left -= len(text)
            if keyword.startswith(_RAW_PROFILE):
                _title, _length, digits = text.strip().split(b"\n", 2)
                text = bytes.fromhex(digits.decode())
        except ValueError, IndexError, zlib.error:
            unsupported.append("damaged or oversized text")
            bytes_left //= 2  # Many such chunks must not each be inflated as far as the first.
            continue
        if keyword == _XMP_KEYWORD:
            metadata = _with_embedded_block(metadata, "xmp", text)
        elif keyword.startswith(_RAW_PROFILE):
            metadata = _with_embedded_block(metadata, keyword.split(" ")[-1], text)
        elif keyword.startswith("exif:"):  # These may hide previews, locations and old sizes.
            exif_keywords.append(keyword)
        else:
            texts.append((keyword, text))
    unsupported += [_name_of_exif_text(keyword, metadata) for keyword in exif_keywords]
    return metadata._replace(
        texts=tuple(texts), unsupported=tuple(dict.fromkeys([*metadata.unsupported, *unsupported]))
    )


def _with_embedded_block(metadata: Metadata, kind: str, contents: bytes) -> Metadata:
    """Add a block of another format's metadata. It is unsupported if it differs from one that is already there."""
    if kind == "xmp" and metadata.xmp in (b"", contents):
        return metadata._replace(xmp=contents)
    if kind in ("exif", "APP1"):
        updated = with_exif(metadata, contents)
        if metadata.exif in (None, updated.exif):
            return updated
    if kind == "iptc" and contents.startswith(b"\x1c"):
        return metadata._replace(iptc=contents)
    if kind in ("iptc", "8bim"):
        return with_photoshop_resources(metadata, contents)
    return metadata.with_unsupported(f"a text chunk's {kind} profile")


def _name_of_exif_text(keyword: str, metadata: Metadata) -> str:
    """Name a text in which ImageMagick repeats an EXIF field. Such a text may outlive the block that it came from."""
    directories = metadata.exif.directories if metadata.exif else {}
    if re.match("exif:GPS(Dest)?L", keyword) and not directories.get("gps"):
        return "the location in ImageMagick's text"
    return IMAGEMAGICK_COPIES if directories else "the EXIF in ImageMagick's text"


def _read_text(chunk: _PngChunk, max_bytes: int) -> tuple[str, bytes]:
    """Return a text chunk's keyword, and its text in UTF-8."""
    keyword, rest = bytes(chunk.contents).split(b"\0", 1)
    if chunk.name == b"iTXt":
        _language, _translation, text = rest[2:].split(b"\0", 2)
        return keyword.decode("latin-1"), _inflate(text, max_bytes) if rest[0] else text
    text = _inflate(rest[1:], max_bytes) if chunk.name == b"zTXt" else rest
    return keyword.decode("latin-1"), text.decode("latin-1").encode()


def _inflate(data: bytes, max_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    inflated = stream.decompress(data, max(1, max_bytes))
    if not stream.eof:
        raise ValueError("it is incomplete or too long")
    return inflated


def _metadata_chunks(picture: PictureInfo) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the contents of each chunk that describes the picture."""
    yield from picture.png_colour
    if picture.cicp:
        yield b"cICP", bytes([picture.cicp.primaries, picture.cicp.transfer, 0, picture.cicp.full_range])
    if picture.profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib_ng.compress(picture.profile)
    per_metre = [round(dots / _METRES_PER_INCH) for dots in picture.dpi or ()]
    if per_metre and all(0 < dots < 2**31 for dots in per_metre):
        yield b"pHYs", struct.pack(">IIB", *per_metre, 1)
    if picture.metadata.exif:
        yield b"eXIf", as_block(picture.metadata.exif)
    if picture.metadata.png_time:
        yield b"tIME", picture.metadata.png_time
    xmp = [(_XMP_KEYWORD, picture.metadata.xmp)] if picture.metadata.xmp else []
    for keyword, text in (*xmp, *picture.metadata.texts):
        if text.isascii() and keyword != _XMP_KEYWORD:
            yield b"tEXt", keyword.encode("latin-1") + b"\0" + text
        else:
            yield b"iTXt", keyword.encode("latin-1") + bytes(5) + text
