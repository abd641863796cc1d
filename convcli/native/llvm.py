"""The small language that kernels are written in, and its compiler. No other module uses LLVM's IR.

A kernel is a Python function that runs once, to emit its machine code. Its `Value`s stand for what the machine will
compute later. So a Python loop in a kernel is unrolled, while `for i in code.loop(...)` emits a loop that runs in the
machine code. A *lane* is one element of a SIMD vector.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial, reduce
from hashlib import sha256
from importlib.util import cache_from_source
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numpy.typing import DTypeLike

from convcli.forks import with_lock

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_POINTER = ir.PointerType()
# Machine code is cached where Python caches this package's bytecode, and only if Python may write that.
_CACHE_FOLDER = Path(cache_from_source(__file__)).parent
_DIGEST_BYTES = 32
_compile_lock = RLock()
_functions: dict[Hashable, Function] = {}


class Processor(NamedTuple):
    name: str
    features: str
    vector_bytes: int
    registers: int
    has_dot4: bool = False
    """Whether one instruction multiplies four pairs of bytes and adds them to a 32-bit lane, as x86's VNNI does."""


@cache
def host() -> Processor:
    """Describe the processor that this program runs on."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        vector_bytes = 64
    elif features.get("avx2"):
        vector_bytes = 32
    else:
        vector_bytes = 16
    registers = 32 if features.get("avx512f") or features.get("neon") else 16
    has_dot4 = bool(features.get("avx512vnni" if vector_bytes == 64 else "avxvnni"))
    return Processor(binding.get_host_cpu_name(), features.flatten(), vector_bytes, registers, has_dot4)


def lanes_of(dtype: np.dtype) -> int:
    """Return how many values of this type fit in one vector."""
    return host().vector_bytes // dtype.itemsize


def registers() -> int:
    """Return the number of vector registers."""
    return host().registers


class Value:
    """An index, a vector, or the result of a comparison. In integer arithmetic, such a result counts as 0 or 1."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code = code
        self._build = code.build
        self.raw = raw

    def _apply(self, for_integers: str, for_floats: str, other: KernelOperand, *predicate: str) -> Value:
        """Emit a binary instruction, given the names of its integer and float forms."""
        operation = getattr(self._build, for_floats if _is_float(self.raw.type) else for_integers)
        raw = _raw(other, self.raw.type)
        if raw.type != self.raw.type:
            raw = self._build.zext(raw, self.raw.type)
        return Value(self.code, operation(*predicate, self.raw, raw))

    def __add__(self, other: KernelOperand) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: KernelOperand) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: KernelOperand) -> Value:
        return self._apply("mul", "fmul", other)

    def __neg__(self) -> Value:
        return self * -1

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rtruediv__(self, other: float) -> Value:
        return self._like(other) / self

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __truediv__(self, other: KernelOperand) -> Value:
        return self._apply("", "fdiv", other)

    def __floordiv__(self, other: KernelOperand) -> Value:
        """Divide integers and round down. The divisor must be positive."""
        return self._apply("sdiv", "", other) - (self._apply("srem", "", other) < 0)

    def __or__(self, other: KernelOperand) -> Value:
        return self._apply("or_", "", other)

    def __lshift__(self, other: KernelOperand) -> Value:
        return self._apply("shl", "", other)

    def __and__(self, other: KernelOperand) -> Value:
        return self._apply("and_", "", other)

    def __rshift__(self, other: KernelOperand) -> Value:
        return self._apply("ashr", "", other)

    def __rlshift__(self, other: int) -> Value:
        return Value(self.code, self.raw.type(other))._apply("shl", "", self)

    def __lt__(self, other: KernelOperand) -> Value:
        return self._apply("icmp_signed", "fcmp_ordered", other, "<")

    def __gt__(self, other: KernelOperand) -> Value:
        return self._apply("icmp_signed", "fcmp_ordered", other, ">")

    def __le__(self, other: KernelOperand) -> Value:
        return self._apply("icmp_signed", "fcmp_ordered", other, "<=")

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Value:
        """Support NumPy's `clip` and `where`, so that one formula serves arrays and kernels."""
        return {np.clip: Value.clip, np.where: Value.choose}[function](*arguments)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Value) -> Value:
        """Support NumPy's `exp`, `minimum` and `maximum`, and those functions that LLVM has, such as `rint`."""
        own: dict[str, Callable[..., Value]] = {"exp": Value.exp, "minimum": Value.min, "maximum": Value.max}
        return own.get(function.__name__, partial(self.code.intrinsic, function.__name__))(*operands)

    @property
    def dtype(self) -> np.dtype:
        name = self.raw.type.element.intrinsic_name  # such as f32
        return np.dtype(f"{name[0]}{int(name[1:]) // 8}")

    def view(self, dtype: DTypeLike) -> Value:
        """Reinterpret the same bits as lanes of another type."""
        count = self.raw.type.count * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(self.code, self._build.bitcast(self.raw, ir.VectorType(_llvm_type(np.dtype(dtype)), count)))

    def astype(self, dtype: DTypeLike, is_signed: bool = True) -> Value:
        """Convert each lane to `dtype`. `is_signed` says whether this vector's integers are signed."""
        source = self.raw.type
        target = ir.VectorType(_llvm_type(np.dtype(dtype)), source.count)
        if source == target:
            return self
        if _is_float(source) and np.dtype(dtype).kind != "f" and np.dtype(dtype).itemsize < 4:
            return self.astype(np.int32).astype(dtype)  # Converting 200.0 straight to 8 bits would be undefined.
        narrows = np.dtype(dtype).itemsize < self.dtype.itemsize
        if _is_float(source) and _is_float(target):
            conversion = "fptrunc" if narrows else "fpext"
        elif _is_float(source):
            conversion = "fptosi"
        elif _is_float(target):
            conversion = "sitofp" if is_signed else "uitofp"
        elif narrows:
            conversion = "trunc"
        else:
            conversion = "sext" if is_signed else "zext"
        return Value(self.code, getattr(self._build, conversion)(self.raw, target))

    def __abs__(self) -> Value:
        return self.code.intrinsic("fabs", self)

    def exp(self) -> Value:
        """Return e^x of float32 lanes, as 2^n * e^r with a small r. LLVM's own calls the C library for each lane."""
        assert self.dtype == np.float32
        x = self.clip(-104, 89)  # Beyond these, the result is 0 or infinite.
        n: Any = np.rint(x * math.log2(math.e))  # type: ignore[call-overload]
        short_ln2 = 355 / 512  # Its product with n is exact.
        r = x - n * short_ln2 - n * (math.log(2) - short_ln2)
        result = self._like(0)
        for power in reversed(range(8)):
            result = self._like(1 / math.factorial(power)).plus_product(result, r)
        half = np.rint(n * 0.5)
        for exponent in (half, n - half):  # 2^n itself may not fit a float32.
            result *= ((exponent.astype(np.int32) + 127) << 23).view(np.float32)
        return result

    def plus_product(self, a: Value, b: Value) -> Value:
        """Return `self + a * b`.

        Integer lanes of `a` and `b` are packed int16: each holds two values, and both products are added. Processors
        have a single instruction for that.
        """
        if _is_float(self.raw.type):
            return self.code.intrinsic("fmuladd", a, b, self)
        products = a.view(np.int16).astype(np.int32) * b.view(np.int16).astype(np.int32)
        count = 2 * self.code.lanes
        return self + (products.pick(range(0, count, 2)) + products.pick(range(1, count, 2)))

    def plus_dot4(self, unsigned: Value, signed: Value) -> Value:
        """Add to each lane the four products of its bytes in `unsigned` and `signed`. See `Processor.has_dot4`."""
        operands = self.raw, unsigned.view(np.int8).raw, signed.view(np.int8).raw
        return Value(self.code, self.code.call(f"x86.avx512.vpdpbusd.{32 * self.code.lanes}", self.raw.type, *operands))

    def any(self) -> Value:
        """For a comparison of vectors, tell whether it holds in any lane."""
        bits = self._build.bitcast(self.raw, ir.IntType(self.raw.type.count))
        return Value(self.code, self._build.icmp_unsigned("!=", bits, bits.type(0)))

    def is_nan(self) -> Value:
        return Value(self.code, self._build.fcmp_unordered("uno", self.raw, self.raw))

    def choose(self, if_true: Value, if_false: KernelOperand) -> Value:
        """Select between two values, like `np.where` with this value as the condition."""
        return Value(self.code, self._build.select(self.raw, if_true.raw, _raw(if_false, if_true.raw.type)))

    def min(self, other: KernelOperand) -> Value:
        """Return the smaller value, or `other` if either is NaN."""
        return (self < other).choose(self, other)

    def max(self, other: KernelOperand) -> Value:
        """Return the larger value, or `other` if either is NaN."""
        return (self._like(other) < self).choose(self, other)

    def maximum(self, other: Value) -> Value:
        """Return the larger value, or NaN if either is NaN."""
        return self.is_nan().choose(self, self.max(other))

    def clip(self, low: KernelOperand, high: KernelOperand) -> Value:
        """Clamp as `np.clip` does, so that a NaN stays."""
        return self._like(high).min(self._like(low).max(self))

    def _like(self, other: KernelOperand) -> Value:
        return Value(self.code, _raw(other, self.raw.type))

    def pick(self, lanes: Sequence[int], following: Value | None = None) -> Value:
        """Shuffle: return a vector of these lanes. The lanes of `following` are numbered after this vector's."""
        numbers = ir.VectorType(_LANE, len(lanes))(list(lanes))
        return Value(self.code, self._build.shuffle_vector(self.raw, (following or self).raw, numbers))


KernelOperand = Value | float


class Memory:
    """A pointer into an array. Indices count cells, and `vector` converts what it loads to the kernel's type."""

    def __init__(self, code: Code, raw: Any, dtype: np.dtype) -> None:
        self._code = code
        self._build = code.build
        self.raw = raw
        self.dtype = dtype
        self._cell = _llvm_type(dtype)
        self.cache_line = 64 // dtype.itemsize

    def _at(self, index: KernelOperand) -> Any:
        is_here = isinstance(index, int) and index == 0
        return self.raw if is_here else self._build.gep(self.raw, [_raw(index)], source_etype=self._cell)

    def __add__(self, index: KernelOperand) -> Memory:
        return Memory(self._code, self._at(index), self.dtype)

    @property
    def address(self) -> Value:
        return Value(self._code, self._build.ptrtoint(self.raw, _INDEX))

    def view(self, dtype: DTypeLike) -> Memory:
        """The same address, as a pointer to cells of another type."""
        return Memory(self._code, self.raw, np.dtype(dtype))

    def __getitem__(self, index: KernelOperand) -> Value:
        """Load one cell. In an array of int64, that is an index."""
        return Value(self._code, self._build.load(self._at(index), typ=self._cell))

    def __setitem__(self, index: KernelOperand, value: KernelOperand) -> None:
        self._build.store(_raw(value, self._cell), self._at(index))

    def vector(self, index: KernelOperand = 0, mask: Value | None = None, lanes: int = 0) -> Value:
        return self.load(index, mask, lanes).astype(self._code.dtype, is_signed=self.dtype.kind != "u")

    def load(self, index: KernelOperand, mask: Value | None = None, lanes: int = 0) -> Value:
        """Load a vector in the array's own type. Lanes outside the mask are not read, and hold 0."""
        vector_type = ir.VectorType(self._cell, lanes or self._code.lanes)
        if mask is None:
            raw = self._build.load(self._at(index), typ=vector_type, align=1)
        else:
            name = f"masked.load.{_intrinsic_suffix(vector_type)}.p0"
            raw = self._code.call(name, vector_type, self._at(index), _LANE(1), mask.raw, vector_type(None))
        return Value(self._code, raw)

    def splat(self, index: KernelOperand = 0) -> Value:
        """Load one cell into every lane."""
        return self._code.splat(self._build.load(self._at(index), typ=self._cell, align=1))

    def gather(self, indices: Value) -> Value:
        """Load the cell at each lane's index."""
        cells = ir.VectorType(self._cell, indices.raw.type.count)(ir.Undefined)
        for lane in map(_LANE, range(cells.type.count)):
            index = self._build.zext(self._build.extract_element(indices.raw, lane), _INDEX)
            cells = self._build.insert_element(cells, self[Value(self._code, index)].raw, lane)
        return Value(self._code, cells)

    def store(self, index: KernelOperand, vector: Value, mask: Value | None = None) -> None:
        vector = vector.astype(self.dtype)
        if mask is None:
            self._build.store(vector.raw, self._at(index), align=1)
        else:
            name = f"masked.store.{_intrinsic_suffix(vector.raw.type)}.p0"
            self._code.call(name, ir.VoidType(), vector.raw, self._at(index), _LANE(1), mask.raw)

    def prefetch(self, index: KernelOperand) -> None:
        """Ask for a cache line to be fetched. The index may lie outside the array, because nothing is read."""
        self._code.call("prefetch.p0", ir.VoidType(), self._at(index), _LANE(0), _LANE(2), _LANE(1))

    # Atomic access to a cell of int64. A thread that sees the new value also sees all that was written before it.

    def atomic_load(self, index: int) -> Value:
        return Value(self._code, self._build.load_atomic(self._at(index), "acquire", 8, typ=_INDEX))

    def atomic_store(self, index: int, value: Value) -> None:
        self._build.atomic_rmw("xchg", self._typed_at(index), value.raw, "acq_rel")

    def atomic_add(self, index: int, amount: int) -> None:
        self._build.atomic_rmw("add", self._typed_at(index), _INDEX(amount), "acq_rel")

    def compare_exchange(self, index: int, expected: Value, value: Value) -> Value:
        """Store `value` only if the cell still holds `expected`, and tell whether it did."""
        outcome = self._build.cmpxchg(self._typed_at(index), expected.raw, value.raw, "acq_rel", "acquire")
        return Value(self._code, self._build.extract_value(outcome, 1))

    def _typed_at(self, index: int) -> Any:
        return self._build.bitcast(self._at(index), _INDEX.as_pointer())  # llvmlite's atomics need a typed pointer.


class TableRows:
    """An `OffsetTable` as a kernel sees it. Iterating over it emits a loop over its rows."""

    def __init__(self, code: Code, cells: Memory, columns: int) -> None:
        self._code = code
        self._cells = cells
        self._columns = columns
        self.count = cells[-1]

    def __getitem__(self, row: Value) -> Value:
        """Load the first column of a row."""
        return self._cells[row if self._columns == 1 else row * self._columns]

    def row(self, row: Value) -> list[Value]:
        return [self._cells[row * self._columns + column] for column in range(self._columns)]

    def __iter__(self) -> Iterator[list[Value]]:
        return (self.row(row) for row in self._code.loop(0, self.count))


class Code:
    """The function that is being emitted. `dtype` is the type that it computes in."""

    def __init__(self, function: Any, dtype: np.dtype) -> None:
        self.build = ir.IRBuilder(function.append_basic_block())
        self.dtype = dtype
        self.cell = _llvm_type(dtype)
        self.lanes = lanes_of(dtype)

    def index(self, value: int) -> Value:
        return Value(self, _INDEX(value))

    def constant(self, value: float) -> Value:
        """Return a vector with `value` in every lane."""
        return Value(self, ir.VectorType(self.cell, self.lanes)(value or None))

    def splat(self, raw: Any) -> Value:
        blank = ir.VectorType(raw.type, self.lanes)(ir.Undefined)
        first = self.build.insert_element(blank, raw, _LANE(0))
        return Value(self, self.build.shuffle_vector(first, blank, ir.VectorType(_LANE, self.lanes)(None)))

    def loop(
        self,
        start: KernelOperand,
        stop: KernelOperand,
        step: KernelOperand = 1,
        carrying: dict[Any, Value] | None = None,
    ) -> Iterator[Value]:
        """Emit a loop, like `range`. The body of the Python `for` statement runs once, and emits the loop's body.

        `carrying` holds the variables that the loop changes. What the body stores there is seen by the next iteration,
        and after the loop.
        """
        build = self.build
        carrying = carrying or {}
        before = build.block
        head, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(head)
        build.position_at_end(head)
        index = build.phi(_INDEX)
        phis = {key: build.phi(value.raw.type) for key, value in carrying.items()}

        def enter_from(block: Any, next_index: Any) -> None:
            index.add_incoming(next_index, block)
            for key, phi in phis.items():
                phi.add_incoming(carrying[key].raw, block)
                carrying[key] = Value(self, phi)

        enter_from(before, _raw(start))
        build.cbranch(build.icmp_signed("<", index, _raw(stop)), body, after)
        build.position_at_end(body)
        yield Value(self, index)
        enter_from(build.block, build.add(index, _raw(step)))
        build.branch(head)
        build.position_at_end(after)

    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Emit an endless loop. It yields a function that emits `if condition: break`."""
        build = self.build
        body, after = build.append_basic_block(), build.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = build.append_basic_block()
            build.cbranch(condition.raw, after, rest)
            build.position_at_end(rest)

        build.branch(body)
        build.position_at_end(body)
        yield leave_if
        build.branch(body)
        build.position_at_end(after)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        """Emit an if without an else: `with code.when(condition): ...`."""
        return self.build.if_then(condition.raw, likely)

    @contextmanager
    def one_lane(self) -> Iterator[None]:
        """Inside this block, vectors have a single lane. So the code for vectors also serves the cells left over."""
        lanes, self.lanes = self.lanes, 1
        yield
        self.lanes = lanes

    def local(self, cells: int, dtype: DTypeLike = np.int64) -> Memory:
        """Reserve an array on the stack."""
        with self.build.goto_entry_block():
            self.build.position_at_start(self.build.block)
            raw = self.build.alloca(_llvm_type(np.dtype(dtype)), cells)
            raw.align = 64
            pointer = self.build.inttoptr(self.build.ptrtoint(raw, _INDEX), _POINTER)
        return Memory(self, pointer, np.dtype(dtype))

    def memory_at(self, address: Value, dtype: DTypeLike = np.int64) -> Memory:
        return Memory(self, self.build.inttoptr(address.raw, _POINTER), np.dtype(dtype))

    def call_at(self, address: Value, *arguments: Memory) -> None:
        """Call the function at an address."""
        signature = ir.FunctionType(ir.VoidType(), [_POINTER] * len(arguments))
        self.build.call(self.build.inttoptr(address.raw, signature.as_pointer()), [memory.raw for memory in arguments])

    def pause(self) -> None:
        """Tell the processor that this thread is spinning."""
        if binding.get_default_triple().startswith("x86"):
            self.call("x86.sse2.pause", ir.VoidType())

    def either(self, condition: Value) -> Iterator[bool]:
        """Emit an if and its else. The Python loop's body runs twice: with True for the first, and then with False."""
        with self.build.if_else(condition.raw) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def masks(self, *counts: Value) -> Iterator[Sequence[Value | None]]:
        """Yield, for each of the `counts`, a mask of that many lanes.

        Without AVX-512, masks are slow. The body is then emitted a second time for full vectors, with None as each
        mask.
        """
        if host().vector_bytes == 64:
            yield [self.mask(count) for count in counts]
            return
        for is_part in self.either(reduce(Value.min, counts) < self.lanes):
            yield [self.mask(count) if is_part else None for count in counts]

    def mask(self, count: Value) -> Value:
        """Return a mask of the first `count` lanes."""
        numbers = ir.VectorType(_LANE, self.lanes)(list(range(self.lanes)))
        limit = self.splat(self.build.trunc(count.min(self.lanes).raw, _LANE))
        return Value(self, self.build.icmp_signed("<", numbers, limit.raw))

    def intrinsic(self, name: str, *vectors: Value) -> Value:
        kind = vectors[0].raw.type
        return Value(self, self.call(f"{name}.{_intrinsic_suffix(kind)}", kind, *(vector.raw for vector in vectors)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        name = f"llvm.{name}"
        module = self.build.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.build.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


class Function(NamedTuple):
    """Compiled machine code. Its parameters are 64-bit integers, and calling it releases the GIL."""

    call: Callable[..., None]
    address: int
    engine: Any
    """It owns the machine code."""


def compiled(key: Hashable, emit: Callable[..., None], parameters: int, dtype: np.dtype) -> Function:
    """Compile `emit(code, *parameters)`, once for each `key` and processor. Each parameter arrives as a `Value`."""
    key = (host(), key)
    if key not in _functions:
        _functions[key] = with_lock(_compile_lock, lambda: _functions.get(key) or _compile(emit, parameters, dtype))
    return _functions[key]


def cached_machine_code(recipe: str, make: Callable[[], bytes]) -> bytes:
    """Return the machine code for `recipe` from the cache on disk, or else `make` it and store it there.

    `recipe` holds everything that the code depends on. A file that is damaged or cannot be written only costs time.
    """
    key = sha256(recipe.encode())
    path = _CACHE_FOLDER / f"kernel.{key.hexdigest()[:32]}.o"

    def checksum(code: bytes) -> bytes:
        return sha256(key.digest() + code).digest()

    with suppress(OSError):
        stored = path.read_bytes()
        code = stored[_DIGEST_BYTES:]
        if checksum(code) == stored[:_DIGEST_BYTES]:
            return code
    code = make()
    if not sys.dont_write_bytecode:
        with suppress(OSError):
            path.write_bytes(checksum(code) + code)
    return code


def _compile(emit: Callable[..., None], parameters: int, dtype: np.dtype) -> Function:
    module = ir.Module(context=ir.Context())
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_INDEX] * parameters), "kernel")
    code = Code(function, dtype)
    emit(code, *(Value(code, raw) for raw in function.args))
    code.build.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine(host().name, host().features, jit=True)
    text = str(module)

    def machine_code() -> bytes:
        # LLVM's scheduler would hoist loads until the sums no longer fit in the registers. The option applies to the
        # whole process, so it is restored afterwards.
        binding.set_option("convcli", "-enable-misched=false")
        object_code = machine.emit_object(binding.parse_assembly(text))
        binding.set_option("convcli", "-enable-misched=true")
        return object_code

    recipe = f"{binding.llvm_version_info} {machine.triple} {host().name} {host().features}\n{text}"
    loaded = binding.ObjectFileRef.from_data(cached_machine_code(recipe, machine_code))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(loaded)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return Function(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(address), address, engine)


def _llvm_type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def _intrinsic_suffix(vector: Any) -> str:
    """Return a vector type as it is written in the names of LLVM's intrinsics, such as v8f32."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _is_float(kind: Any) -> bool:
    return not isinstance(getattr(kind, "element", kind), ir.IntType)


def _raw(value: KernelOperand, kind: Any = _INDEX) -> Any:
    return value.raw if isinstance(value, Value) else kind(float(value) if _is_float(kind) else value)
