"""The cache of programs. Python code repeats its calls, so each kind of call is bound and planned only once."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convcli.engine import policy, workers
from convcli.engine.arrays import Array
from convcli.layers.settings import SETTINGS
from convcli.network.network import Network

if TYPE_CHECKING:
    from convcli.network.planning import PlannedNetwork

_MAX_CONSTANT_BYTES = 2**21  # of one array in a key
_MAX_KEPT_BYTES = 2**24  # of the weights of all entries but the newest. Their packed copies take a few times as much.
_MIN_SPECIAL_TAPS = 25  # From this size on, a kernel's values decide its backend, as it may be separable.
_PLAIN_VALUES = frozenset({int, float, bool, str, np.int64, type(None)})
_CACHED_SETTINGS = SETTINGS.keys() - {"seed"} | {"layout", "output_layout"}
# With only these settings, binding a layer neither reads nor changes the values of its weights.
_ONLY_MOVES_WEIGHTS = frozenset(
    {"kernel", "bias", "layout", "output_layout", "kernel_layout", "groups", "depthwise", "flip", "activation", "dtype"}
    | {"stride", "pad", "pad_mode", "pad_value", "dilation", "transposed", "output_padding"}
)


class Entry(NamedTuple):
    network: Network
    """It is bound to zeros, so that it keeps none of the caller's arrays alive."""
    planned: PlannedNetwork | None
    weight_names: tuple[str, ...] = ()
    """The settings whose arrays are read afresh in each call: "kernel", and perhaps "bias"."""

    def network_on(self, x: Array, *weights: Array) -> Network:
        """Return the network on these arrays, with its program."""
        network = self.network.on(x, *weights)
        if planned := self.planned:
            network.program = lambda out: planned.run_into(out, x, weights, workers.available_threads())
        return network


class ProgramCache:
    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._entries: dict[Any, Entry] = {}
        self.find = self._entries.get

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A program holds addresses, so a copy or a pickle of the cache is empty."""
        return ProgramCache, (self._max_entries,)

    def add(self, key: Hashable, network: Network, x: Array, **weights: Array) -> Entry:
        """Plan the network for arrays that are like these, and keep it."""
        blank = network.on(*map(_zeros_like, [x, *weights.values()]))
        planned = None
        if policy.can_compile():
            from convcli.network.planning import plan

            planned = plan(blank, x, *weights.values())
        self._drop_oldest()
        entry = self._entries[key] = Entry(blank, planned, tuple(weights))
        return entry

    def _drop_oldest(self) -> None:
        kept_bytes = 0
        for count, key in enumerate(reversed(self._entries.copy()), 1):
            kept_bytes += sum(len(part) for part in key if type(part) is bytes)
            if count >= self._max_entries or kept_bytes > _MAX_KEPT_BYTES:
                self._entries.pop(key, None)


def form_of(array: Any) -> Hashable:
    """Return all that a plan depends on about an array, or None if a program cannot take it."""
    if type(array) is not np.ndarray or not (array.ndim and array.flags.aligned):
        return None
    return array.shape, array.strides, array.dtype


def key_of(call: Hashable, x: Any, settings: dict[str, Any]) -> Hashable:
    """Return the key of a call of one layer, or None if it must not be cached.

    Float weights of the input's type may change between calls. Any others decide the layer's types or its backend, so
    their values are a part of the key. The values of wide integers decide types too, so those are never cached.
    """
    form = form_of(x)
    if form is None or not (x.dtype.char in "fd" or (x.dtype.kind in "iu" and x.itemsize <= 2)):
        return None
    key = [call, form]
    variable = variable_weights(x, settings)
    for name, value in settings.items():
        if name in variable:
            key += name, value.shape, value.strides
        elif name not in _CACHED_SETTINGS:
            return None
        elif type(value) in _PLAIN_VALUES or _is_plain_tuple(value):
            key += name, repr(value)  # 1 and 1.0 are equal, but only one is a stride.
        elif type(value) is np.ndarray and value.nbytes <= _MAX_CONSTANT_BYTES and value.dtype.kind in "iuf":
            key += name, value.shape, value.dtype, value.tobytes()
        else:
            return None
    return tuple(key)


def variable_weights(x: Array, settings: dict[str, Any]) -> tuple[str, ...]:
    """Name the settings whose arrays a program reads afresh in each run."""
    kernel: Any = settings.get("kernel")
    if x.dtype.kind != "f" or form_of(kernel) is None or kernel.dtype != x.dtype:
        return ()
    if kernel.ndim <= 2 and kernel.size >= _MIN_SPECIAL_TAPS:
        return ()
    if not _ONLY_MOVES_WEIGHTS.issuperset(settings):
        return ()
    bias = settings.get("bias")
    if bias is None:
        return ("kernel",)
    return ("kernel", "bias") if form_of(bias) and bias.dtype == x.dtype else ()


def _is_plain_tuple(value: Any) -> bool:
    """Tell whether this is a tuple whose `repr` says everything. That of an array inside it would leave out digits."""
    return type(value) is tuple and (_PLAIN_VALUES.issuperset(map(type, value)) or all(map(_is_plain_tuple, value)))


def _zeros_like(array: Array) -> Array:
    return np.broadcast_to(array.dtype.type(0), array.shape)
