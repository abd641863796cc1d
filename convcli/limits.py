"""Limits on sizes. Anything above a limit is refused before memory is allocated for it."""

import os
import sys

from convcli.errors import ConvError

PICTURE_PIXELS = 2**32  # in a picture that is held in memory, which a TIFF need not be
# A TIFF's pixels may take this many bytes, plus some more for each byte of the file. So a tiny file cannot fill a disk.
TIFF_BYTES = 2**30
TIFF_BYTES_PER_BYTE = 2**16
PICTURE_PARTS = 2**20  # the frames of an animation, or the tiles of a grid, that are written
TEXT_BYTES = 2**28
TEXT_NESTING = 5
TEXT_RESULT_VALUES = 2**26
KERNEL_CELLS = 2**24
RANDOM_VALUES = 2**28
MODEL_BYTES = 2**31
# Constant folding may make this many values for one model, plus some more for each byte that the model stores.
FOLDED_VALUES = 2**27
FOLDED_VALUES_PER_BYTE = 8
RESULT_BYTES = 2**40


def enforce(amount: int, limit: int, what: str, remedy: str = "") -> None:
    """Raise an error if `amount` is above `limit`. `what` names the unit, such as "pixels"."""
    if amount > limit:
        raise ConvError(f"too many {what}: {amount:,}, but the limit is {limit:,}", remedy)


def memory_bytes() -> int:
    """Return the most memory that this process could have: what is installed, or a lower resource limit."""
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    import resource

    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def require_memory(size: int, what: str, remedy: str = "") -> None:
    """Raise an error if `size` bytes cannot fit in memory."""
    if size > memory_bytes():
        raise ConvError(
            f"{what} needs {in_bytes(size)} of memory, but there is only {in_bytes(memory_bytes())}", remedy
        )


def in_bytes(size: int) -> str:
    """Write a size for a message: "512 bytes" or "1.5 MB"."""
    units = ["bytes", "kB", "MB", "GB", "TB", "PB"]
    power = min((len(str(size)) - 1) // 3, len(units) - 1)
    return f"{size / 1000**power:,.1f} {units[power]}" if power else f"{size} bytes"
