"""When compiling pays. The answer depends on the job alone, never on what was compiled before."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

# In seconds of plain im2col. A program repeats its calls, while a command must win back the compiling at once.
_FUNCTIONS_FROM = 2e-4
_COMMANDS_FROM = 6e-2
_SECONDS_PER_COPY, _SECONDS_PER_MAC = 7e-10, 7e-12


class Policy(NamedTuple):
    files: int = 0
    """How many inputs the command has. 0 is a call from Python."""
    winograd: bool = True
    keeps_ties: bool = False
    """Identical windows must give identical sums, as the gradient of a later max pooling depends on which one wins.

    Winograd's method and the FFT do not promise that, and neither does BLAS.
    """

    def compiles(self, copies: int, macs: int) -> bool:
        """For work whose `col` has `copies` cells."""
        seconds = copies * _SECONDS_PER_COPY + macs * _SECONDS_PER_MAC
        pays = seconds >= _FUNCTIONS_FROM and (not self.files or seconds * self.files >= _COMMANDS_FROM)
        return pays and can_compile()


@cache
def can_compile() -> bool:
    """False where llvmlite is missing, or the system denies executable memory. NumPy then does all the work."""
    try:
        from llvmlite import binding

        binding.check_jit_execution()
    except ImportError, OSError:
        return False
    return True


_policy: ContextVar[Policy | None] = ContextVar("policy", default=None)


def current() -> Policy:
    return _policy.get() or Policy()


@contextmanager
def following(policy: Policy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)
