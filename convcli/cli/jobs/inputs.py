"""A command's inputs. A lone large picture is decoded on another core while the rest of the program loads."""

import glob
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from importlib import import_module
from threading import Event, Thread

from convcli import loading
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.files.tensor import Tensor
from convcli.loading import InputWatch

_LARGE_BYTES = 2**18


class InputFiles:
    def __init__(self, arguments: Sequence[str], threads: int | None) -> None:
        if sys.platform == "win32":  # Its shells leave wildcards to the program.
            arguments = [name for argument in arguments for name in _matches(argument)]
        self.arguments = arguments
        self._early: list[tuple[Tensor, InputWatch]] = []
        self._size: tuple[int, int, int] | None = None
        self._has_size = Event()
        self._reader = Thread(target=copy_context().run, args=[self._read_early], daemon=True)
        if len(arguments) == 1 and threads != 1 and _is_large_picture(arguments[0]):
            # Loaded here, it does not hold the decoder up by competing with our imports.
            import_module("convcli.pictures.reading")
            self._reader.start()

    def coming_size(self) -> tuple[int, int, int] | None:
        """The height, width and bytes per pixel of the picture that is being decoded."""
        if self._reader.ident:
            self._has_size.wait()
        return self._size if self._reader.is_alive() else None

    def read(self, argument: str, raw_type: WordType | None = None) -> tuple[Tensor, InputWatch]:
        if self._reader.ident:
            self._reader.join()
        return self._early.pop() if self._early else _watched(argument, raw_type)

    def _read_early(self) -> None:
        from convcli.pictures.samples import size_listener

        size_listener.set(self._note_size)
        try:
            with suppress(ConvError):  # `read` meets it again, in its turn.
                self._early.append(_watched(self.arguments[0]))
        finally:
            self._has_size.set()

    def _note_size(self, height: int, width: int, pixel_bytes: int) -> None:
        self._size = height, width, pixel_bytes
        self._has_size.set()


def stage_and_file(argument: str) -> tuple[str, str]:
    """`--check STAGE=FILE`. A path that exists as written wins, and is the output."""
    named = re.fullmatch(r"((?:\d+\.)?[A-Za-z_]+|\d+)=(.+)", argument, re.DOTALL)
    if not named or loading.locate(argument)[0] is not None:
        return "out", argument
    return named[1] + ".out" * named[1].isdecimal(), named[2]


def _watched(argument: str, raw_type: WordType | None = None) -> tuple[Tensor, InputWatch]:
    watch = InputWatch()
    watch.add(argument)
    return loading.read(argument, dump_type=raw_type if argument.endswith(".bin") else None), watch


def _matches(pattern: str) -> list[str]:
    """Only * and ? are wild: brackets are for typed matrices."""
    is_wild = "*" in pattern or "?" in pattern
    return (sorted(glob.glob(pattern.replace("[", "[[]"))) if is_wild else []) or [pattern]


def _is_large_picture(argument: str) -> bool:
    large = os.path.isfile(argument) and os.path.getsize(argument) > _LARGE_BYTES
    return large and loading.picture_format_at(argument) is not None
