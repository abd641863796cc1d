"""A command's inputs. A lone large picture is decoded on another core while the rest of the program loads."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from threading import Thread

from convcli.errors import ConvError
from convcli.formats import reading
from convcli.formats.tensor import Tensor

_LARGE_BYTES = 2**18


class InputFiles:
    def __init__(self, arguments: Sequence[str], threads: int | None) -> None:
        self.arguments = arguments
        self._early: list[Tensor] = []
        self._reader = Thread(target=self._read_early, daemon=True)
        if len(arguments) == 1 and threads != 1 and _is_large_picture(arguments[0]):
            # Loaded here, it does not hold the decoder up by competing with our imports.
            import_module("convcli.formats.pictures.reading")
            self._reader.start()

    def read(self, argument: str) -> Tensor:
        if self._reader.ident:
            self._reader.join()
        return self._early.pop() if self._early else reading.read(argument)

    def _read_early(self) -> None:
        with suppress(ConvError):  # `read` meets it again, in its turn.
            self._early.append(reading.read(self.arguments[0]))


def _is_large_picture(argument: str) -> bool:
    large = os.path.isfile(argument) and os.path.getsize(argument) > _LARGE_BYTES
    return large and reading.picture_format_at(argument) is not None
