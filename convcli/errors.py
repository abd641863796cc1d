"""The errors that users see: what went wrong, and what to do about it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Spelling = Callable[[str, object], str]
"""Writes a setting's name and value for a message."""


class ConvError(ValueError):
    """Bad input. `message` names the cause and `remedy` says what to do."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}" if self.remedy else self.message


class MisfitError(ConvError):
    """A window or weights do not fit the input's shape. Another interpretation of its axes may be the right one."""


class Mismatch(AssertionError):
    """The array that was passed as `check` differs from convcli's result. The message is the whole diagnosis."""

    def __init__(self, message: str, verdict: Any = None) -> None:
        super().__init__(message)
        self.verdict = verdict
        self.causes = list(verdict.causes) if verdict else []
        """The possible causes, simplest first. Each has an `explanation`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the message, because the verdict holds the whole network."""
        return Mismatch, self.args


def _as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=_as_keyword)


def setting(name: str, value: object = None) -> str:
    """Write a setting as the caller would: `pad='same'` in Python, and `--pad same` on the command line."""
    return _spelling.get()(name, value)


@contextmanager
def spelling(spell: Spelling) -> Iterator[None]:
    """Make `setting` use `spell` inside the block."""
    token = _spelling.set(spell)
    try:
        yield
    finally:
        _spelling.reset(token)


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject`, such as a file or a layer, in front of any error raised inside."""
    prefix = f"{subject}: " if subject else ""
    try:
        yield
    except ConvError as error:
        raise type(error)(f"{prefix}{error.message}", error.remedy) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConvError(f"{prefix}{error.strerror or error}") from None
    except MemoryError:
        raise out_of_memory(prefix) from None


def out_of_memory(prefix: str = "") -> ConvError:
    return ConvError(
        f"{prefix}out of memory", "Use less data, or use .npy or TIFF files, which may be larger than memory."
    )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ConvError:
    """Return the error for a name that is not `known`, with the nearest one as a suggestion."""
    from difflib import get_close_matches

    names = list(known)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    guess = f"; did you mean {nearest[0]}?" if nearest else ""
    return ConvError(f"unknown {kind} '{name}'{guess}", f"Choose from: {', '.join(names)}.")


def one_of(kind: str, name: object, known: Iterable[str]) -> str:
    """Return `name` in lower case, or raise an error if it is not among the `known` names."""
    if str(name).lower() not in known:
        raise unknown_name(kind, name, known)
    return str(name).lower()
