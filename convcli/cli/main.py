"""The process: starting it quickly, turning every error into a message, and stopping cleanly on signals."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import Lock, Timer
from types import FrameType
from typing import NoReturn

from convcli.cli.flags import Status, as_flag, protect_from_parser, watching_for_cut_matrix
from convcli.engine import blas
from convcli.errors import ConvError, out_of_memory, spelling


def main() -> NoReturn:
    gc.set_threshold(200_000)  # Most of a short run is imports, which make nothing to collect.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")  # Libraries remark on metadata that we do not use.
    blas.start_single_threaded()
    _fill_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    status = until_signalled(lambda: run(sys.argv[1:]))
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)  # Every file is closed, and tearing down numpy would take longer than a small job.


def run(words: list[str]) -> int:
    """Run one command line, and return its exit status. This is the one place where errors are caught."""
    from convcli.cli.app import parse
    from convcli.display.terminal import show_error

    words = [protect_from_parser(word) for word in words]
    try:
        with spelling(as_flag), watching_for_cut_matrix(words):
            command = parse(words)
            status = command() or Status.DONE
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return Status.CLOSED_PIPE
    except SystemExit as stop:
        # typer and rich exit with 1 when the pipe closes, which here would mean a difference.
        return Status.CLOSED_PIPE if stop.code == 1 else int(stop.code or 0)
    except Exception as error:
        if os.environ.get("CONVCLI_DEBUG"):
            raise
        with suppress(OSError):
            show_error(_as_conv_error(error))
        return Status.ERROR


def until_signalled(work: Callable[[], int]) -> int:
    """Return the status of `work`, or 128 plus the number of the signal that stopped it.

    Each signal unwinds the stack like Ctrl-C, which removes the temporary files.
    """
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt  # While an import compiles a module, Python may discard any other exception.

    def stop_later(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:  # It arose in a finalizer, which no exception can leave.
            number = received[0] if received else signal.SIGINT
            Timer(0.005, signal.raise_signal, [number]).start()
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = stop_later
    status: int = Status.INTERRUPTED
    with suppress(KeyboardInterrupt):
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), stop)
        status = work()
    return 128 + received[0] if received else status


@cache
def end_cleanly_on_bus_error() -> object:
    """Install a handler for SIGBUS, which arises when a memory-mapped input is truncated while it is read.

    No handler can return from that signal. Python's own handlers run only after a return, so this one is given to the
    C library. It is returned so that the cache keeps it alive.
    """
    import ctypes

    from convcli.display.terminal import show_error
    from convcli.files.outbox import abandon_all
    from convcli.loading import changed_input

    stopping = Lock()

    def stop(number: int) -> None:
        stopping.acquire()  # Other threads may fault too. They wait here for the end.
        try:
            abandon_all()
            show_error(changed_input("an input file"))
        finally:
            os._exit(Status.ERROR)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(stop)
    if hasattr(signal, "SIGBUS"):
        ctypes.CDLL(None).signal(signal.SIGBUS, handler)
    return handler


def _fill_closed_streams() -> None:
    """Replace any closed standard stream, so that messages to it go nowhere.

    Its descriptor is opened in the wrong direction, so that reading or writing data there still fails.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            os.open(os.devnull, os.O_WRONLY if name == "stdin" else os.O_RDONLY)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115


def _as_conv_error(error: Exception) -> ConvError:
    if isinstance(error, ConvError):
        return error
    if isinstance(error, MemoryError):
        return out_of_memory()
    if isinstance(error, OSError):
        return ConvError(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
    return ConvError(
        f"internal error: {error!r}",
        "This is a bug in convcli. To see where it happened, set CONVCLI_DEBUG=1 and run the command again.",
    )
