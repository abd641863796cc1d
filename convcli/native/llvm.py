"""The small language that kernels are written in, and its compiler. No other module uses LLVM's IR.

A kernel is a Python function that runs once, to emit its machine code. Its `Value`s stand for what the machine will
compute later. So a Python loop in a kernel is unrolled, while `for i in code.loop(...)` emits a loop that runs in the
machine code. A *lane* is one element of a SIMD vector.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from hashlib import sha256
from importlib.util import cache_from_source
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numpy.typing import DTypeLike

from convcli.forks import with_lock
from convcli.native.tables import OffsetTable

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_POINTER = ir.PointerType()
# Machine code is cached where Python caches this package's bytecode, and only if Python may write that.
_CACHE_FOLDER = Path(cache_from_source(__file__)).parent
_DIGEST_BYTES = 32
_compile_lock = RLock()


class Processor(NamedTuple):
    name: str
    features: str
    vector_bytes: int
    registers: int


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
    return Processor(binding.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def lanes_of(dtype: np.dtype) -> int:
    """Return how many values of this type fit in one vector."""
    return host().vector_bytes // dtype.itemsize


def registers() -> int:
    """Return the number of vector registers."""
    return host().registers


class Value:
    """An index, a vector, or the result of a comparison. In integer arithmetic, such a result counts as 0 or 1."""

    def __init__(self, code: Code, raw: Any) -> None:
        self._code = code
        self._build = code.build
        self.raw = raw

    def _apply(self, for_integers: str, for_floats: str, other: KernelOperand, *predicate: str) -> Value:
        """Emit a binary instruction, given the names of its integer and float forms."""
        operation = getattr(self._build, for_floats if _is_float(self.raw.type) else for_integers)
        raw = _raw(other, self.raw.type)
        if raw.type != self.raw.type:
            raw = self._build.zext(raw, self.raw.type)
        return Value(self._code, operation(*predicate, self.raw, raw))

    def __add__(self, other: KernelOperand) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: KernelOperand) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: KernelOperand) -> Value:
        return self._apply("mul", "fmul", other)

    def __and__(self, other: KernelOperand) -> Value:
        return self._apply("and_", "", other)

    def __rshift__(self, other: KernelOperand) -> Value:
        return self._apply("ashr", "", other)

    def __rlshift__(self, other: int) -> Value:
        return Value(self._code, self.raw.type(other))._apply("shl", "", self)

    def __lt__(self, other: KernelOperand) -> Value:
        return self._apply("icmp_signed", "fcmp_ordered", other, "<")

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Value) -> Value:
        """Support NumPy's `rint`, `trunc`, `minimum` and `maximum`, so that one formula serves arrays and kernels."""
        if function.nin == 1:
            return self._code.intrinsic(function.__name__, self)
        return {"minimum": Value.min, "maximum": Value.max}[function.__name__](*operands)

    @property
    def dtype(self) -> np.dtype:
        name = self.raw.type.element.intrinsic_name  # such as f32
        return np.dtype(f"{name[0]}{int(name[1:]) // 8}")

    def view(self, dtype: DTypeLike) -> Value:
        """Reinterpret the same bits as lanes of another type."""
        count = self.raw.type.count * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(self._code, self._build.bitcast(self.raw, ir.VectorType(_llvm_type(np.dtype(dtype)), count)))

    def astype(self, dtype: DTypeLike, is_signed: bool = True) -> Value:
        """Convert each lane to `dtype`. `is_signed` says whether this vector's integers are signed."""
        source = self.raw.type
        target = ir.VectorType(_llvm_type(np.dtype(dtype)), source.count)
        if source == target:
            return self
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
        return Value(self._code, getattr(self._build, conversion)(self.raw, target))

    def __abs__(self) -> Value:
        return self._code.intrinsic("fabs", self)

    def plus_product(self, a: Value, b: Value) -> Value:
        """Return `self + a * b`.

        Integer lanes of `a` and `b` are packed int16: each holds two values, and both products are added. Processors
        have a single instruction for that.
        """
        if _is_float(self.raw.type):
            return self._code.intrinsic("fmuladd", a, b, self)
        products = a.view(np.int16).astype(np.int32) * b.view(np.int16).astype(np.int32)
        count = 2 * self._code.lanes
        return self + (products.pick(range(0, count, 2)) + products.pick(range(1, count, 2)))

    def is_nan(self) -> Value:
        return Value(self._code, self._build.fcmp_unordered("uno", self.raw, self.raw))

    def choose(self, if_true: Value, if_false: KernelOperand) -> Value:
        """Select between two values, like `np.where` with this value as the condition."""
        return Value(self._code, self._build.select(self.raw, if_true.raw, _raw(if_false, if_true.raw.type)))

    def min(self, other: KernelOperand) -> Value:
        """Return the smaller value, or `other` if either is NaN."""
        return (self < other).choose(self, other)

    def max(self, other: Value) -> Value:
        """Return the larger value, or `other` if either is NaN."""
        return (other < self).choose(self, other)

    def pick(self, lanes: Sequence[int], following: Value | None = None) -> Value:
        """Shuffle: return a vector of these lanes. The lanes of `following` are numbered after this vector's."""
        numbers = ir.VectorType(_LANE, len(lanes))(list(lanes))
        return Value(self._code, self._build.shuffle_vector(self.raw, (following or self).raw, numbers))


KernelOperand = Value | float


class Memory:
    """A pointer into an array. Indices count cells, and `vector` converts what it loads to the kernel's type."""

    def __init__(self, code: Code, raw: Any, dtype: np.dtype) -> None:
        self._code = code
        self._build = code.build
        self.raw = raw
        self._dtype = dtype
        self._cell = _llvm_type(dtype)
        self.cache_line = 64 // dtype.itemsize

    def _at(self, index: KernelOperand) -> Any:
        is_here = isinstance(index, int) and index == 0
        return self.raw if is_here else self._build.gep(self.raw, [_raw(index)], source_etype=self._cell)

    def __add__(self, index: KernelOperand) -> Memory:
        return Memory(self._code, self._at(index), self._dtype)

    def vector(self, index: KernelOperand = 0, mask: Value | None = None, lanes: int = 0) -> Value:
        return self.load(index, mask, lanes).astype(self._code.dtype, is_signed=self._dtype.kind != "u")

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
        return self._code.splat(self._build.load(self._at(index), typ=self._cell))

    def store(self, index: KernelOperand, vector: Value, mask: Value | None = None) -> None:
        vector = vector.astype(self._dtype)
        if mask is None:
            self._build.store(vector.raw, self._at(index), align=1)
        else:
            name = f"masked.store.{_intrinsic_suffix(vector.raw.type)}.p0"
            self._code.call(name, ir.VoidType(), vector.raw, self._at(index), _LANE(1), mask.raw)

    def prefetch(self, index: KernelOperand) -> None:
        """Ask for a cache line to be fetched. The index may lie outside the array, because nothing is read."""
        self._code.call("prefetch.p0", ir.VoidType(), self._at(index), _LANE(0), _LANE(2), _LANE(1))


class TableRows:
    """An `OffsetTable` as a kernel sees it. Iterating over it emits a loop over its rows."""

    def __init__(self, code: Code, raw: Any, columns: int) -> None:
        self._code = code
        self._raw = raw
        self._columns = columns
        self.count = self._cell(-1)

    def _cell(self, index: KernelOperand) -> Value:
        build = self._code.build
        return Value(self._code, build.load(build.gep(self._raw, [_raw(index)], source_etype=_INDEX), typ=_INDEX))

    def __getitem__(self, row: Value) -> Value:
        """Load the first column of a row."""
        return self._cell(row if self._columns == 1 else row * self._columns)

    def row(self, row: Value) -> list[Value]:
        return [self._cell(row * self._columns + column) for column in range(self._columns)]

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


def kernel(emit: Callable[..., None]) -> Callable[..., None]:
    """Decorate a function that emits code, so that calling it compiles and runs that code without the GIL.

    `emit(code, *arguments, **constants)` becomes `run(dtype, *arguments, **constants)`. In `emit`, an array arrives as
    `Memory`, an `OffsetTable` as `TableRows` and an integer as a `Value`. Each combination of types and constants is
    compiled once.
    """
    compiled: dict[Any, Any] = {}

    def run(dtype: np.dtype, *arguments: Any, **constants: Any) -> None:
        kinds, numbers = zip(*map(_kind_and_number, arguments), strict=True)
        key = (host(), dtype, kinds, *constants.values())
        if key not in compiled:
            compiled[key] = with_lock(
                _compile_lock, lambda: compiled.get(key) or _compile(emit, dtype, kinds, constants)
            )
        compiled[key](*numbers)

    return run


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


def _kind_and_number(argument: Any) -> tuple[Any, int]:
    """Return what the code depends on (an array's type, a table's width, or None), and the integer to pass to it."""
    if isinstance(argument, np.ndarray):
        return argument.dtype.str, argument.ctypes.data
    if isinstance(argument, OffsetTable):
        return argument.columns, argument.address
    return None, argument


def _compile(emit: Callable[..., None], dtype: np.dtype, kinds: Sequence[Any], constants: dict[str, Any]) -> Any:
    module = ir.Module(context=ir.Context())
    signature = ir.FunctionType(ir.VoidType(), [_INDEX if kind is None else _POINTER for kind in kinds])
    function = ir.Function(module, signature, "kernel")
    code = Code(function, dtype)

    def parameter(kind: Any, raw: Any) -> Value | Memory | TableRows:
        if kind is None:
            return Value(code, raw)
        return TableRows(code, raw, kind) if isinstance(kind, int) else Memory(code, raw, np.dtype(kind))

    emit(code, *map(parameter, kinds, function.args, strict=False), **constants)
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
    call: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kinds))(engine.get_function_address("kernel"))
    call.engine = engine  # It owns the machine code.
    return call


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
    return value.raw if isinstance(value, Value) else kind(value)
