"""Reading a command's inputs.

A single large picture is decoded on another core while the rest of the program loads, so this module imports little.
"""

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
from convcli.files.random_values import RandomStream
from convcli.files.tensor import Tensor
from convcli.loading import InputWatch

_LARGE_BYTES = 2**18


class InputFiles:
    """The input arguments. Making this object starts the decoding of a single large picture."""

    def __init__(self, arguments: Sequence[str], threads: int | None) -> None:
        if sys.platform == "win32":  # Its shells leave wildcards to the program.
            arguments = [name for argument in arguments for name in _expand_wildcards(argument)]
        self.arguments = arguments
        self._decoded: list[tuple[Tensor, InputWatch]] = []
        self._size: tuple[int, int, int] | None = None
        self._has_size = Event()
        self._reader = Thread(target=copy_context().run, args=[self._decode_early], daemon=True)
        if len(arguments) == 1 and threads != 1 and _is_large_picture(arguments[0]):
            # If the decoder's thread imported this, it would be held up by the main thread's imports.
            import_module("convcli.pictures.reading")
            self._reader.start()

    def size_being_decoded(self) -> tuple[int, int, int] | None:
        """Return the height, width and bytes per pixel of the picture that is still being decoded, if there is one."""
        if self._reader.ident:
            self._has_size.wait()
        return self._size if self._reader.is_alive() else None

    def read(self, argument: str, raw_type: WordType | None, stream: RandomStream) -> tuple[Tensor, InputWatch]:
        """Read one input. The watch tells later whether its file has changed."""
        if self._reader.ident:
            self._reader.join()
        return self._decoded.pop() if self._decoded else _read_and_watch(argument, raw_type, stream)

    def _decode_early(self) -> None:
        from convcli.pictures.samples import size_listener

        size_listener.set(self._note_size)
        try:
            with suppress(ConvError):  # `read` tries again, and raises the error at the right time.
                self._decoded.append(_read_and_watch(self.arguments[0]))
        finally:
            self._has_size.set()

    def _note_size(self, height: int, width: int, pixel_bytes: int) -> None:
        self._size = height, width, pixel_bytes
        self._has_size.set()


def stage_and_file(argument: str) -> tuple[str, str]:
    """Split the argument of `--check STAGE=FILE`. Without a stage, or if it is an existing path, it is the output."""
    match = re.fullmatch(r"((?:\d+\.)?[A-Za-z_]+|\d+)=(.+)", argument, re.DOTALL)
    if not match or loading.locate(argument)[0] is not None:
        return "out", argument
    stage, file = match.groups()
    if stage.isdecimal():  # A layer's number stands for its output.
        stage += ".out"
    return stage, file


def _read_and_watch(
    argument: str, raw_type: WordType | None = None, stream: RandomStream | None = None
) -> tuple[Tensor, InputWatch]:
    watch = InputWatch()
    watch.add(argument)
    dump_type = raw_type if argument.endswith(".bin") else None
    return loading.read(argument, dump_type=dump_type, stream=stream), watch


def _expand_wildcards(pattern: str) -> list[str]:
    """Expand * and ?, but not brackets, which belong to typed matrices. A pattern that matches nothing stays."""
    if "*" not in pattern and "?" not in pattern:
        return [pattern]
    return sorted(glob.glob(pattern.replace("[", "[[]"))) or [pattern]


def _is_large_picture(argument: str) -> bool:
    is_large = os.path.isfile(argument) and os.path.getsize(argument) > _LARGE_BYTES
    return is_large and loading.picture_format_at(argument) is not None
