"""Stopping on a signal. Each one unwinds like Ctrl-C, which removes the temporary files."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import Lock, Timer
from types import FrameType

from convcli.cli.status import Status


def until_signalled(work: Callable[[], int]) -> int:
    """The status of `work`, or 128 plus the number of the signal that stopped it."""
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt  # While an import compiles a module, Python may discard any other exception.

    def stop_later(ignored: sys.UnraisableHookArgs) -> None:
        if ignored.exc_type is KeyboardInterrupt:  # It arose in a finalizer, which no exception can leave.
            Timer(0.005, signal.raise_signal, received[:1] or [signal.SIGINT]).start()
        else:
            sys.__unraisablehook__(ignored)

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
    """Reading a mapped file that has been cut raises SIGBUS, from which no handler can return.

    Python's own handlers run only after a return, so this one is given to the C library. The cache keeps it alive.
    """
    import ctypes

    from convcli.display.terminal import complain
    from convcli.formats.outbox import abandon_all
    from convcli.formats.watch import changed_input

    first = Lock()

    def stop(number: int) -> None:
        first.acquire()  # Other threads may fault too. They wait here for the end.
        try:
            abandon_all()
            complain(changed_input("an input file"))
        finally:
            os._exit(Status.ERROR)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(stop)
    if hasattr(signal, "SIGBUS"):
        ctypes.CDLL(None).signal(signal.SIGBUS, handler)
    return handler
