"""Deciding when a compiled kernel is worth its compile time.

The answer depends only on the job, and never on what was compiled before.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

# A job is compiled if plain im2col would take at least this many seconds. A Python program repeats its calls, so its
# threshold is low. A command must win back the compile time in a single run.
_FUNCTIONS_FROM = 2e-4
_COMMANDS_FROM = 6e-2
_SECONDS_PER_COPY = 7e-10
_SECONDS_PER_MAC = 7e-12


class Unplannable(Exception):
    """This work cannot be a `Program`. It is run a tile at a time from Python instead."""


class Policy(NamedTuple):
    """What the caller knows that affects the choice of a backend."""

    files: int = 0
    """The number of input files of the command, or 0 for a call from Python."""
    winograd: bool = True
    """Whether Winograd's method may be used on floats."""
    keeps_ties: bool = False
    """Identical windows must give identical sums, as the gradient of a later max pooling depends on which one wins.

    Winograd's method and the FFT do not promise that, and neither does BLAS.
    """

    plans: bool = False
    """Whether a `Program` is being planned. It is run many times, so compiling always pays."""

    def compiles(self, copies: int, macs: int) -> bool:
        """Tell whether to compile a job whose `col` has `copies` cells and that needs `macs` multiply-adds."""
        seconds = copies * _SECONDS_PER_COPY + macs * _SECONDS_PER_MAC
        pays = seconds >= _FUNCTIONS_FROM and (not self.files or seconds * self.files >= _COMMANDS_FROM)
        return (pays or self.plans) and can_compile()


@cache
def can_compile() -> bool:
    """Return False if llvmlite is missing or the system denies executable memory. NumPy then does all the work."""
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
    """Make `policy` the current one inside the block."""
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)
