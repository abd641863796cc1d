"""Running a program's stages on all cores, with no Python between them.

The calling thread goes through the stages. It posts each one on a board, and takes items from the front while helper
threads take them from the back. So a core mostly gets the same part of each layer, which is still in its cache.

The caller waits only for items that were taken, and never for a helper that is late. A waiting thread spins briefly,
then yields its core between looks, and soon after a run a helper goes back to sleep in Python.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from threading import RLock
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, aligned, in_memory
from convcli.engine.workers import CORES
from convcli.native.llvm import Code, Memory, Value, compiled

# The slots of a frame. Each holds the address that some offsets count from.
ABSOLUTE, WORKSPACE, SCRATCH, FIRST_VARIABLE = range(4)
_SLOTS = FIRST_VARIABLE + 4  # The variables are the input, the output, and perhaps a kernel and a bias.

MAX_FLAGS = 512
"""A workspace starts with this many flags."""
MAX_ITEMS = 2**20 - 1

# An *offer* packs three numbers, so that one atomic exchange checks them all: the first item that is left, the end of
# those that are left, and how many helpers may take part. These are the units of the last two.
_END = 2**20
_HELPERS = 2**40

# The cells of the board. Those that different threads write lie in different cache lines.
_OFFER = 0  # It is 0 between runs.
_ITEMS = 1  # the address of the stage's rows in the table of items
_YIELD = 2  # the address of the system's function that lets another thread run
_SCRATCH_STEP = 3  # Each thread's scratch memory lies this far after that of the one before.
_FRAME = 8
_DONE = 16  # how many items the helpers have finished
_BOARD_CELLS = 24

_SPINS = 300  # A pause takes 10 to 40 ns.
_YIELDS = 400  # After this many, which take a few tenths of a millisecond, an idle helper goes to sleep.
_KEPT_WORKSPACE_BYTES = 2**26
_DATA_FIELD = object.__basicsize__  # In NumPy's C API, the address of the cells is an array's first own field.
_INT64 = np.dtype(np.int64)

RecordedCall = tuple[int, list[int]]
"""The address of a kernel, and the words that it is given."""


class Tables(NamedTuple):
    """Stages as the machine code reads them. Every table is a part of `cells`."""

    cells: Array
    address: int
    """Here is the number of stages. Each stage follows, as the address of its items, their number, and its flag."""
    is_shared: bool
    """Whether the work is long enough to wake helpers for."""

    @classmethod
    def of(cls, stages: list[list[list[RecordedCall]]], conditions: list[int], is_shared: bool) -> Tables:
        """An item is the address of its calls and their number. A call is the addresses of a kernel and its words."""
        items = [calls for stage in stages for calls in stage]
        calls = [call for item in items for call in item]
        sizes = [1 + 3 * len(stages), 2 * len(items), 2 * len(calls), sum(len(words) for _, words in calls)]
        cells = np.empty(sum(sizes), np.int64)
        start = cells.ctypes.data
        items_at, calls_at, words_at = (start + 8 * sum(sizes[:count]) for count in (1, 2, 3))
        rows = [len(stages)]
        for stage, condition in zip(stages, conditions, strict=True):
            rows += items_at, len(stage), condition
            items_at += 16 * len(stage)
        for item in items:
            rows += calls_at, len(item)
            calls_at += 16 * len(item)
        for function, words in calls:
            rows += function, words_at
            words_at += 8 * len(words)
        cells[:] = rows + [word for _, words in calls for word in words]
        return cls(cells, start, is_shared)


class Workspace:
    """The memory of one run: the flags, the arrays between the stages, and each thread's scratch memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = in_memory((max(size, 2**16),), np.dtype(np.uint8))
        self.flags = memoryview(self.memory[: 8 * MAX_FLAGS]).cast("q")
        self.address = self.memory.ctypes.data


_idle_workspaces: list[Workspace] = []
_LOWERED_FLAGS = memoryview(bytes(8 * MAX_FLAGS)).cast("q")
_board = aligned((_BOARD_CELLS,), _INT64)
_board[:] = 0
_yield = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
_board[_YIELD] = ctypes.cast(_yield, ctypes.c_void_p).value
_board_address = _board.ctypes.data
_board_lock = RLock()
_awake: dict[int, object] = {}
"""The helpers that are at the board, by their numbers."""


def take_workspace(size: int) -> Workspace:
    """Return a workspace whose flags are lowered. One is kept between runs, as fresh memory is slow to touch."""
    try:
        workspace = _idle_workspaces.pop()
    except IndexError:
        workspace = Workspace(size)
    if workspace.size < size:
        workspace = Workspace(size)
    workspace.flags[:] = _LOWERED_FLAGS
    return workspace


def give_back(workspace: Workspace) -> None:
    if workspace.size <= _KEPT_WORKSPACE_BYTES and len(_idle_workspaces) < CORES:
        _idle_workspaces.append(workspace)


def run(tables: Tables, workspace: Workspace, scratch: range, variables: Sequence[Array]) -> None:
    """Run the stages. `scratch` has the offset of each thread's memory in the workspace.

    While another caller has the helpers, this one works alone.
    """
    lead = _lead_for(len(variables))
    # `id` is the address of an array's object. Asking NumPy where its cells are would take as long as a small layer.
    arguments = tables.address, workspace.address, scratch.start, scratch.step, *map(id, variables)
    helpers = len(scratch) - 1
    if not (tables.is_shared and helpers):
        lead(_board_address, 0, *arguments)
        return
    try:
        if _board_lock.acquire(blocking=False):
            for number in range(helpers):
                if number not in _awake:
                    _wake(number)
            lead(_board_address, helpers, *arguments)
        else:
            lead(_board_address, 0, *arguments)
    finally:
        try:  # noqa: SIM105  Ctrl-C could strike in suppress's own Python code.
            _board_lock.release()
        except RuntimeError:  # Another caller has it.
            pass


def _wake(number: int) -> None:
    help_out = compiled(_help, _help, 2, _INT64).call

    def task() -> None:
        # If a helper was slow to wake, it may have been called twice. Only one may have its number.
        while _awake.setdefault(number, task) is task:
            help_out(_board_address, number)
            del _awake[number]
            if number >= _board[_OFFER] // _HELPERS:  # Otherwise a run began just as this helper left.
                return

    workers.in_background(task, thread_limit=CORES - 1)


@cache
def _lead_for(variables: int) -> Callable[..., None]:
    return compiled((_lead, variables), _lead, 6 + variables, _INT64).call


# The machine code.


def _lead(
    code: Code,
    board_address: Value,
    helpers: Value,
    stages_address: Value,
    workspace: Value,
    scratch_offset: Value,
    scratch_step: Value,
    *ids: Value,
) -> None:
    """Go through the stages, as the calling thread."""
    variables = [code.memory_at(array_id + _DATA_FIELD)[0] for array_id in ids]
    board = code.memory_at(board_address)
    frame = code.local(_SLOTS)
    for slot, address in enumerate([code.index(0), workspace, workspace + scratch_offset, *variables]):
        frame[slot] = address
    flags = code.memory_at(frame[WORKSPACE])
    with code.when(helpers > 0):
        board.atomic_store(_OFFER, helpers * _HELPERS)
        board[_SCRATCH_STEP] = scratch_step
        for slot in range(_SLOTS):
            board[_FRAME + slot] = frame[slot]

    stages = code.memory_at(stages_address)
    for number in code.loop(0, stages[0]):
        items_address, count, condition = (stages[number * 3 + column] for column in (1, 2, 3))
        with code.when((condition < 1) | (flags[condition] > 0)):
            for is_alone in code.either((helpers < 1) | (count < 2)):
                if is_alone:
                    for item in code.loop(0, count):
                        _run_item(code, items_address, item, frame)
                else:
                    _share_stage(code, board, helpers, items_address, count, frame)
    with code.when(helpers > 0):
        board.atomic_store(_OFFER, code.index(0))


def _share_stage(code: Code, board: Memory, helpers: Value, items_address: Value, count: Value, frame: Memory) -> None:
    """Post a stage, take items until none is left, and wait for those that the helpers took."""
    taken = code.local(1)
    taken[0] = 1
    board[_ITEMS] = items_address
    board[_DONE] = 0
    board.atomic_store(_OFFER, helpers * _HELPERS + count * _END + 1)  # The first item is the caller's.
    _run_item(code, items_address, code.index(0), frame)
    for leave_if in code.repeat():
        offer = board.atomic_load(_OFFER)
        first, end = _first_and_end(offer)
        leave_if(end <= first)
        with code.when(board.compare_exchange(_OFFER, offer, offer + 1)):
            _run_item(code, items_address, first, frame)
            taken[0] = taken[0] + 1
    looks = code.local(1)
    looks[0] = 0
    for leave_if in code.repeat():
        leave_if(count <= board.atomic_load(_DONE) + taken[0])
        _wait(code, board, looks)


def _help(code: Code, board_address: Value, number: Value) -> None:
    """Take items from the board, as a helper, until no run has wanted it for a while."""
    board = code.memory_at(board_address)
    frame = code.local(_SLOTS)
    looks = code.local(1)
    looks[0] = 0
    for leave_if in code.repeat():
        offer = board.atomic_load(_OFFER)
        first, end = _first_and_end(offer)
        wanted = offer // _HELPERS
        with code.when(number < wanted):
            looks[0] = looks[0].min(_SPINS)
        leave_if(looks[0] > _SPINS + _YIELDS)
        for has_work in code.either((first < end) & (number < wanted)):
            if not has_work:
                _wait(code, board, looks)
                continue
            # Once the item is taken, the caller waits for it. Only then is the rest of the board safe to read.
            with code.when(board.compare_exchange(_OFFER, offer, offer - _END)):
                for slot in range(_SLOTS):
                    frame[slot] = board[_FRAME + slot]
                frame[SCRATCH] += (number + 1) * board[_SCRATCH_STEP]
                _run_item(code, board[_ITEMS], end - 1, frame)
                board.atomic_add(_DONE, 1)
                looks[0] = 0


def _first_and_end(offer: Value) -> tuple[Value, Value]:
    return offer & MAX_ITEMS, (offer // _END) & MAX_ITEMS


def _run_item(code: Code, items_address: Value, item: Value, frame: Memory) -> None:
    row = code.memory_at(items_address) + item * 2
    calls = code.memory_at(row[0])
    for call in code.loop(0, row[1]):
        code.call_at(calls[call * 2], code.memory_at(calls[call * 2 + 1]), frame)


def _wait(code: Code, board: Memory, looks: Memory) -> None:
    """Let a moment pass. Spinning for long would starve the thread that we wait for, if the machine is busy."""
    looks[0] = looks[0] + 1
    for is_early in code.either(looks[0] < _SPINS):
        if is_early:
            code.pause()
        else:
            code.call_at(board[_YIELD])
