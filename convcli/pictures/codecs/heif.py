"""The HEIF container, which AVIF and HEIC share. A file is a sequence of boxes, each with a size and a name."""

import struct
from collections.abc import Iterator
from typing import NamedTuple


class HeifBox(NamedTuple):
    """A box's name, and its range of offsets in the file."""

    name: bytes
    start: int
    end: int


def boxes_of(data: bytes) -> Iterator[HeifBox]:
    """Yield the outermost boxes. They end where the bytes stop looking like a box, or where another file begins."""
    position = 0
    while position + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, position)
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16])
        starts_another_file = position > 0 and b"ftyp" in data[position : position + 16]
        if starts_another_file or not name.strip().isalnum():
            return
        end = min(len(data), position + (size or len(data)))
        yield HeifBox(name, position, end)
        position = end


def end_of_boxes(data: bytes) -> int:
    return max(box.end for box in boxes_of(data))
