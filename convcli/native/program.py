"""Programs: a layer or a whole network is planned once, and then one native call runs it on all cores.

Calling a `@kernel` normally runs it. While a `Planner` is recording, the call is written down instead. So the same code
runs a tile at once or plans it.

    Program   stages that run one after another
    stage     items that threads share, such as the tiles of one layer
    item      calls of kernels that one thread makes in turn, such as a padded copy and then a product

A plan cannot know where its arrays will lie. It is made on *placeholders*, which have a shape and strides but no
values. Each address is recorded as a *slot* and an offset, and a run says where each slot starts.
"""

import mmap
import sys
from array import array
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from convcli.engine import policy, workers
from convcli.engine.arrays import Array, Scratch, aligned, empty_in_order
from convcli.engine.policy import Unplannable
from convcli.geometry import Shape, ceil_div
from convcli.native import threads
from convcli.native.llvm import Code, Function, Memory, TableRows, Value, compiled
from convcli.native.tables import OffsetTable
from convcli.native.threads import ABSOLUTE, FIRST_VARIABLE, MAX_FLAGS, SCRATCH, WORKSPACE

_CACHE_LINE = 64
_MAX_SCRATCH_BYTES = 2**24
_SECONDS_PER_CALL = 0.02  # A native call cannot be interrupted, so longer work is cut into several.
_MIN_SHARED_SECONDS = 15e-6  # Waking another thread is not worth it for a shorter program.
# A private mapping that cannot be written is not counted as memory.
_READ_ONLY: dict[str, Any] = (
    {"access": mmap.ACCESS_READ} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE, "prot": mmap.PROT_READ}
)
_ABSOLUTE_FRAME = array("q", [0])

_planner: ContextVar[Planner | None] = ContextVar("planner", default=None)


def planner() -> Planner | None:
    """Return the planner that is recording, if one is."""
    return _planner.get()


@contextmanager
def not_recording() -> Iterator[None]:
    """Inside this block kernels run at once, as when a constant is computed for a plan."""
    with _recording_by(None), policy.following(policy.current()._replace(plans=False)):
        yield


def is_placeholder(values: Array) -> bool:
    """Tell whether an array stands for values that are known only when a program runs."""
    recorder = _planner.get()
    return recorder is not None and recorder.is_placeholder(values)


def kernel(emit: Callable[..., None]) -> Callable[..., None]:
    """Decorate a function that emits code, so that calling it runs that code or records the call.

    `emit(code, *arguments, **constants)` becomes `call(dtype, *arguments, **constants)`. In `emit`, an array arrives as
    `Memory`, an `OffsetTable` as `TableRows`, an integer as a `Value`, and a list as a list of these. Each combination
    of types and constants is compiled once.
    """

    def call(dtype: np.dtype, *arguments: Any, **constants: Any) -> None:
        kinds = tuple(map(_kind_of, arguments))

        def emit_with_arguments(code: Code, words: Value, frame: Value) -> None:
            next_word = map(code.memory_at(words).__getitem__, range(2**16)).__next__
            emit(code, *(_parameter(code, kind, next_word, code.memory_at(frame)) for kind in kinds), **constants)

        function = compiled((emit, dtype, kinds, *constants.values()), emit_with_arguments, 2, dtype)
        flat = [leaf for argument in arguments for leaf in (argument if type(argument) is list else [argument])]
        if recorder := _planner.get():
            recorder.record(function, flat)
        else:
            words = array("q", _words(flat, lambda values: (ABSOLUTE, values.ctypes.data)))
            function.call(words.buffer_info()[0], _ABSOLUTE_FRAME.buffer_info()[0])

    return call


def from_weights[Item](
    weights: Array, shape: Shape, dtype: np.dtype, items: Sequence[Item], work: Callable[[Array, Item, Scratch], None]
) -> Array:
    """Return a new array that `work(array, item, scratch)` fills from `weights`, such as their packed form.

    Weights that a program is given in each run are packed in each run. Any others are packed now.
    """
    recorder = _planner.get()
    if recorder and recorder.is_placeholder(weights):
        planned = recorder.empty(shape, dtype)
        recorder.stage(items, lambda item, scratch: work(planned, item, scratch), planned.nbytes * 2e-10)
        return planned
    result = aligned(shape, dtype)
    with not_recording():
        workers.prepare(items, lambda item, scratch: work(result, item, scratch))
    return result


@dataclass(eq=False)
class _Buffer:
    """The memory behind a placeholder."""

    memory: Array
    start: int
    slot: int
    offset: int = 0
    """Where it lies in its slot."""
    first_use: float = inf
    last_use: float = -inf
    """The numbers of the first and the last stage that use it."""


class _Call(NamedTuple):
    function: Function
    words: list[Any]
    """Its arguments. An offset into a placeholder is still a pair of its `_Buffer` and an offset within that."""


class _Stage(NamedTuple):
    items: list[list[_Call]]
    seconds: float
    condition: int
    """The number of the flag that must be raised for the stage to run. With 0, it always runs."""


class _PythonStage(NamedTuple):
    function: Callable[..., None]
    arrays: list[Any]
    """Its arguments. Each is a real array, or a placeholder's `_Buffer`, offset, shape, strides and type."""


class Planner:
    """It records calls of kernels inside `with planner.recording():`, and `finish` turns them into a `Program`."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # in the order of their addresses
        self._stages: list[_Stage | _PythonStage] = []
        self._constants: dict[int, object] = {}
        self._calls: list[_Call] | None = None
        self._variables = 0
        self.condition = 0
        self._scratch = _PlannedScratch(self._placeholder(_MAX_SCRATCH_BYTES, SCRATCH))
        self._flags = self._placeholder(8 * MAX_FLAGS, WORKSPACE).view(np.int64)
        self._flags_buffer = self._find(self._flags)[0]
        self._flag_count = 0
        self.retry = self.flag()
        """A kernel raises this flag if its sums were not finite. The run then reports that it has failed."""

    def recording(self) -> Any:
        return _recording_by(self)

    def variable(self, shape: Shape, strides: Shape | None, dtype: np.dtype) -> Array:
        """Return a placeholder for the next array that each run is given. Without `strides`, it is contiguous."""
        size = prod(shape) * dtype.itemsize
        if strides is not None:
            if min(strides, default=0) < 0:
                raise Unplannable
            size = dtype.itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        self._variables += 1
        return np.ndarray(shape, dtype, self._placeholder(size, FIRST_VARIABLE + self._variables - 1), 0, strides)

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        """Return a placeholder for an array that exists only during a run."""
        return np.ndarray(shape, dtype, self._placeholder(prod(shape) * dtype.itemsize, WORKSPACE))

    def flag(self) -> Array:
        """Return a new flag, which is lowered at the start of each run."""
        if self._flag_count == MAX_FLAGS:
            raise Unplannable
        self._flag_count += 1
        return self._flags[self._flag_count - 1 : self._flag_count]

    @contextmanager
    def only_if(self, flag: Array) -> Iterator[None]:
        """The stages that are recorded inside this block run only if a kernel has raised the flag."""
        self.condition = self._find(flag)[1] // flag.itemsize
        try:
            yield
        finally:
            self.condition = 0

    def is_placeholder(self, values: Array) -> bool:
        return self._find(values)[0] is not None

    def stage[Item](self, items: Sequence[Item], work: Callable[[Item, Scratch], None], seconds: float) -> None:
        """Record `work` for each item. `seconds` estimates how long one core would take for all of them."""
        recorded = []
        for item in items:
            self._calls = []
            self._scratch.used = 0
            work(item, self._scratch)
            recorded.append(self._calls)
        self._calls = None
        self._stages.append(_Stage(recorded, seconds, self.condition))

    def in_python(self, function: Callable[..., None], arrays: Sequence[Array]) -> None:
        """Record a stage that has no kernel. In each run, `function` gets the arrays that these stand for."""
        described: list[Any] = []
        for values in arrays:
            buffer, offset = self._use(values)
            described.append((buffer, offset, values.shape, values.strides, values.dtype) if buffer else values)
        self._stages.append(_PythonStage(function, described))

    def record(self, function: Function, arguments: list[Any]) -> None:
        def locate(values: Array) -> tuple[int, Any]:
            buffer, offset = self._use(values)
            return (buffer.slot, (buffer, offset)) if buffer else (ABSOLUTE, offset)

        assert self._calls is not None, "a kernel can be recorded only inside a stage"
        self._constants.update((id(table), table) for table in arguments if isinstance(table, OffsetTable))
        self._calls.append(_Call(function, _words(arguments, locate)))

    def finish(self) -> Program:
        variables = [buffer for buffer in self._buffers if buffer.slot >= FIRST_VARIABLE]
        if any(buffer.first_use == inf for buffer in variables):
            raise Unplannable  # NumPy has copied a placeholder, so the program would not see its values.
        workspace_bytes = self._place_buffers()
        parts: list[threads.Tables | _PythonStage] = []
        pending: list[_Stage] = []
        for stage in self._short_stages():
            is_full = isinstance(stage, _Stage) and _seconds([*pending, stage]) > _SECONDS_PER_CALL
            if pending and (is_full or isinstance(stage, _PythonStage)):
                parts.append(_as_tables(pending))
                pending = []
            if isinstance(stage, _PythonStage):
                parts.append(stage._replace(arrays=list(map(_without_buffer, stage.arrays))))
            else:
                pending.append(stage)
        if pending:
            parts.append(_as_tables(pending))
        step = self._scratch.most_used
        scratch = range(workspace_bytes, workspace_bytes + workers.WORKING_BYTES - step + 1, step)[: workers.CORES]
        return Program(parts, scratch, list(self._constants.values()))

    def _short_stages(self) -> Iterator[_Stage | _PythonStage]:
        """Yield the stages, with each long one cut into several."""
        for stage in self._stages:
            if isinstance(stage, _PythonStage):
                yield stage
                continue
            count = len(stage.items)
            rounds = max(2, int(count / workers.CORES * _SECONDS_PER_CALL / (stage.seconds or inf)))
            at_once = min(rounds * workers.CORES, threads.MAX_ITEMS)
            for first in range(0, count, at_once):
                items = stage.items[first : first + at_once]
                yield stage._replace(items=items, seconds=stage.seconds * len(items) / count)

    def _place_buffers(self) -> int:
        """Give each array an offset in the workspace, and return its size. Arrays that are never both in use share."""
        placed: list[_Buffer] = []
        size = flags_end = 8 * MAX_FLAGS
        needed = [buffer for buffer in self._buffers if buffer.slot == WORKSPACE and buffer is not self._flags_buffer]
        for buffer in sorted(needed, key=lambda buffer: (buffer.first_use, buffer.memory.size)):
            buffer.offset = flags_end
            placed = [other for other in placed if other.last_use >= buffer.first_use]
            for other in placed:  # Take the first gap that is large enough.
                if buffer.offset + buffer.memory.size <= other.offset:
                    break
                buffer.offset = _on_cache_line(other.offset + other.memory.size)
            insort(placed, buffer, key=lambda buffer: buffer.offset)
            size = max(size, buffer.offset + buffer.memory.size)
        return _on_cache_line(size)

    def _placeholder(self, size: int, slot: int) -> Array:
        """Reserve addresses that take no memory. Writing to them from NumPy is an error."""
        memory = np.frombuffer(mmap.mmap(-1, size, **_READ_ONLY), np.uint8)
        insort(self._buffers, _Buffer(memory, memory.ctypes.data, slot), key=lambda buffer: buffer.start)
        return memory

    def _find(self, values: Array) -> tuple[_Buffer | None, int]:
        """Return the buffer that an array is a view of and its offset there, or None and its address."""
        address = values.ctypes.data
        buffer = self._buffers[bisect_right(self._buffers, address, key=lambda buffer: buffer.start) - 1]
        is_inside = 0 <= address - buffer.start < buffer.memory.size
        return (buffer, address - buffer.start) if is_inside else (None, address)

    def _use(self, values: Array) -> tuple[_Buffer | None, int]:
        """Do `_find`, and note that the present stage uses the array."""
        buffer, offset = self._find(values)
        if buffer:
            buffer.first_use = min(buffer.first_use, len(self._stages))
            buffer.last_use = len(self._stages)
        else:
            self._constants[id(values)] = values
        return buffer, offset


class _PlannedScratch(Scratch):
    """The buffers of one item. In a run, they lie in the scratch memory of whichever thread takes it."""

    def __init__(self, memory: Array) -> None:
        super().__init__()
        self.memory = memory
        self.used = 0
        self.most_used = _CACHE_LINE

    def array(self, name: str, shape: Shape, dtype: DTypeLike, order: Shape | None = None) -> Array:
        if order is not None:
            return empty_in_order(shape, dtype, order, lambda stored, dtype: self.array(name, stored, dtype))
        start = _on_cache_line(self.used)
        self.used = start + prod(shape) * np.dtype(dtype).itemsize
        self.most_used = max(self.most_used, _on_cache_line(self.used))
        if self.used > self.memory.size:
            raise Unplannable
        return np.ndarray(shape, dtype, self.memory, start)


class Program(NamedTuple):
    """Planned work. It holds nothing of a run, so any number of threads may run it at once."""

    parts: list[threads.Tables | _PythonStage]
    scratch: range
    """The offsets in the workspace of each possible thread's scratch memory. The arrays lie before those."""
    constants: list[object]
    """The arrays and tables whose addresses were recorded."""

    def run(self, variables: Sequence[Array], thread_count: int) -> bool:
        """Run with an array for each `Planner.variable`. Return False if a kernel has raised the flag `retry`."""
        scratch = self.scratch[:thread_count]
        workspace = threads.take_workspace(scratch.stop)
        progress = workers.progress() if len(self.parts) > 1 else None
        for number, part in enumerate(self.parts):
            if isinstance(part, _PythonStage):
                with workers.using(thread_count, workers.progress()):
                    part.function(*(_in_run(described, workspace.memory, variables) for described in part.arrays))
            else:
                threads.run(part, workspace, scratch, variables)
            if progress:
                progress(number + 1, len(self.parts))
        has_failed = workspace.flags[0]
        threads.give_back(workspace)
        return not has_failed


# Passing arguments. Every kernel takes two pointers: to its words, and to the frame, which has each slot's address.


def _kind_of(argument: Any) -> Any:
    """Return what the code depends on: an array's type, a table's width, or None for an integer."""
    if isinstance(argument, np.ndarray):
        return argument.dtype.str
    if isinstance(argument, OffsetTable):
        return argument.columns
    return tuple(map(_kind_of, argument)) if isinstance(argument, list) else None


def _words(arguments: list[Any], locate: Callable[[Array], tuple[int, Any]]) -> list[Any]:
    """An array takes two words, its slot and its offset. Anything else takes one."""
    words: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            words += locate(argument)
        else:
            words.append(argument.address if isinstance(argument, OffsetTable) else argument)
    return words


def _parameter(code: Code, kind: Any, next_word: Callable[[], Value], frame: Memory) -> Any:
    """Emit the code that reads one argument from the words."""
    if kind is None:
        return next_word()
    if isinstance(kind, tuple):
        return [_parameter(code, inner_kind, next_word, frame) for inner_kind in kind]
    if isinstance(kind, int):
        return TableRows(code, code.memory_at(next_word()), kind)
    return code.memory_at(frame[next_word()] + next_word(), kind)


def _as_tables(stages: list[_Stage]) -> threads.Tables:
    def resolved(word: Any) -> int:
        return word[0].offset + word[1] if type(word) is tuple else word

    items = [
        [[(call.function.address, list(map(resolved, call.words))) for call in calls] for calls in stage.items]
        for stage in stages
    ]
    shared_seconds = _seconds([stage for stage in stages if len(stage.items) > 1])
    conditions = [stage.condition for stage in stages]
    return threads.Tables.of(items, conditions, is_shared=shared_seconds >= _MIN_SHARED_SECONDS)


def _seconds(stages: list[_Stage]) -> float:
    return sum(stage.seconds for stage in stages)


def _without_buffer(described: Any) -> Any:
    if isinstance(described, np.ndarray):
        return described
    buffer, offset, *form = described
    return buffer.slot, buffer.offset + offset, *form


def _in_run(described: Any, workspace: Array, variables: Sequence[Array]) -> Array:
    """Return the real array for an argument of a stage in Python."""
    if isinstance(described, np.ndarray):
        return described
    slot, offset, shape, strides, dtype = described
    if slot == WORKSPACE:
        return np.ndarray(shape, dtype, workspace, offset, strides)
    assert not offset, "a stage in Python takes whole variables"
    return np.lib.stride_tricks.as_strided(variables[slot - FIRST_VARIABLE], shape, strides)


def _on_cache_line(offset: int) -> int:
    return ceil_div(offset, _CACHE_LINE) * _CACHE_LINE


@contextmanager
def _recording_by(recorder: Planner | None) -> Iterator[None]:
    token = _planner.set(recorder)
    try:
        yield
    finally:
        _planner.reset(token)
