"""Machine code, kept between runs where Python keeps this package's bytecode, and on the same terms."""

import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from importlib.util import cache_from_source
from pathlib import Path

_FOLDER = Path(cache_from_source(__file__)).parent
_DIGEST_BYTES = 32


def kept(recipe: str, make: Callable[[], bytes]) -> bytes:
    """`recipe` is all that the code depends on. A file that is damaged, or cannot be written, only costs time."""
    key = sha256(recipe.encode())
    path = _FOLDER / f"kernel.{key.hexdigest()[:32]}.o"

    def seal(code: bytes) -> bytes:
        return sha256(key.digest() + code).digest()

    with suppress(OSError):
        stored = path.read_bytes()
        if seal(code := stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return code
    code = make()
    if not sys.dont_write_bytecode:
        with suppress(OSError):
            path.write_bytes(seal(code) + code)
    return code
