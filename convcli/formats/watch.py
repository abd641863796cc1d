"""Noticing that an input was rewritten while it was in use, which would mix old values with new ones."""

import os
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from convcli.errors import ConvError
from convcli.formats import reading

STANDARD_INPUT = 0


def file_of(argument: str, folder: Path = Path()) -> Path | int | None:
    """The path or the descriptor that an argument reads, if any."""
    return reading.locate(argument, folder)[0] or (STANDARD_INPUT if reading.is_standard_input(argument) else None)


class Watch:
    def __init__(self) -> None:
        self._seen: dict[Path | int, os.stat_result] = {}

    @property
    def files(self) -> list[Path | int]:
        return list(self._seen)

    def add(self, argument: str, folder: Path = Path()) -> None:
        """Call this before the argument is read."""
        if (file := file_of(argument, folder)) is not None:
            with suppress(OSError):
                if S_ISREG((status := os.stat(file)).st_mode):
                    self._seen.setdefault(file, status)

    def require_unchanged(self) -> None:
        """A file that was deleted, or replaced by renaming, is no harm: what is open stays as it was."""
        for file, before in self._seen.items():
            with suppress(OSError):
                now = os.stat(file)
                changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
                if changed and os.path.samestat(now, before):
                    raise changed_input("standard input" if file == STANDARD_INPUT else str(file))


def changed_input(name: str) -> ConvError:
    return ConvError(f"{name} was changed while it was being read", "Run the command again once it is complete.")
