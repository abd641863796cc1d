"""The words that kernels are written in. No other module knows LLVM.

A kernel is a Python function that runs once, to write its machine code. Its `Value`s stand for what the machine will
compute, so Python's own loops unroll, and `code.loop` makes one that turns at run time.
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
from convcli.native.tables import Table

_INDEX, _LANE, _POINTER = ir.IntType(64), ir.IntType(32), ir.PointerType()
_compiling = RLock()


class Processor(NamedTuple):
    name: str
    features: str
    vector_bytes: int
    registers: int


@cache
def host() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    has = binding.get_host_cpu_features()
    vector_bytes = 64 if has.get("avx512f") else 32 if has.get("avx2") else 16
    registers = 32 if has.get("avx512f") or has.get("neon") else 16
    return Processor(binding.get_host_cpu_name(), has.flatten(), vector_bytes, registers)


def lanes_of(dtype: np.dtype) -> int:
    return host().vector_bytes // dtype.itemsize


def registers() -> int:
    return host().registers


def _type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def _name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _is_float(kind: Any) -> bool:
    return not isinstance(getattr(kind, "element", kind), ir.IntType)


class Value:
    """An index, a vector, or the outcome of comparing two of either. Among integers, an outcome counts as 0 or 1."""

    def __init__(self, code: Code, raw: Any) -> None:
        self._code, self._build, self.raw = code, code.build, raw

    def _apply(self, for_integers: str, for_floats: str, other: Operand, *first: str) -> Value:
        operation = getattr(self._build, for_floats if _is_float(self.raw.type) else for_integers)
        raw = _raw(other, self.raw.type)
        if raw.type != self.raw.type:
            raw = self._build.zext(raw, self.raw.type)
        return Value(self._code, operation(*first, self.raw, raw))

    def __add__(self, other: Operand) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", "fmul", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("and_", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._apply("ashr", "", other)

    def __rlshift__(self, other: int) -> Value:
        return Value(self._code, self.raw.type(other))._apply("shl", "", self)

    def __lt__(self, other: Operand) -> Value:
        return self._apply("icmp_signed", "fcmp_ordered", other, "<")

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Value) -> Value:
        """NumPy's `rint`, `trunc`, `minimum` and `maximum`, so that one formula serves arrays and kernels."""
        if function.nin == 1:
            return self._code.intrinsic(function.__name__, self)
        return {"minimum": Value.min, "maximum": Value.max}[function.__name__](*operands)

    @property
    def dtype(self) -> np.dtype:
        name = self.raw.type.element.intrinsic_name  # such as f32
        return np.dtype(f"{name[0]}{int(name[1:]) // 8}")

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits, as lanes of another type."""
        count = self.raw.type.count * self.dtype.itemsize // np.dtype(dtype).itemsize
        return Value(self._code, self._build.bitcast(self.raw, ir.VectorType(_type(np.dtype(dtype)), count)))

    def astype(self, dtype: DTypeLike, is_signed: bool = True) -> Value:
        """`is_signed` says how to read its own integers."""
        own, wanted = self.raw.type, ir.VectorType(_type(np.dtype(dtype)), self.raw.type.count)
        if own == wanted:
            return self
        narrows = np.dtype(dtype).itemsize < self.dtype.itemsize
        if _is_float(own) and _is_float(wanted):
            conversion = "fptrunc" if narrows else "fpext"
        elif _is_float(own) or _is_float(wanted):
            conversion = "fptosi" if _is_float(own) else "sitofp" if is_signed else "uitofp"
        else:
            conversion = "trunc" if narrows else "sext" if is_signed else "zext"
        return Value(self._code, getattr(self._build, conversion)(self.raw, wanted))

    def __abs__(self) -> Value:
        return self._code.intrinsic("fabs", self)

    def plus_product(self, a: Value, b: Value) -> Value:
        """An int32 holds two int16s, whose products are both added. Processors have one instruction for that."""
        if _is_float(self.raw.type):
            return self._code.intrinsic("fmuladd", a, b, self)
        products, count = a.view(np.int16).astype(np.int32) * b.view(np.int16).astype(np.int32), 2 * self._code.lanes
        return self + (products.pick(range(0, count, 2)) + products.pick(range(1, count, 2)))

    def is_nan(self) -> Value:
        return Value(self._code, self._build.fcmp_unordered("uno", self.raw, self.raw))

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        return Value(self._code, self._build.select(self.raw, if_true.raw, _raw(if_false, if_true.raw.type)))

    def min(self, other: Operand) -> Value:
        """`other`, if either is NaN. So too for `max`."""
        return (self < other).choose(self, other)

    def max(self, other: Value) -> Value:
        return (other < self).choose(self, other)

    def pick(self, lanes: Sequence[int], following: Value | None = None) -> Value:
        """A vector of these lanes. Those of `following` are numbered on from this one's."""
        numbers = ir.VectorType(_LANE, len(lanes))(list(lanes))
        return Value(self._code, self._build.shuffle_vector(self.raw, (following or self).raw, numbers))


Operand = Value | float


def _raw(value: Operand, kind: Any = _INDEX) -> Any:
    return value.raw if isinstance(value, Value) else kind(value)


class Memory:
    """A place in an array. Indices count its cells, and what is read has the kernel's type."""

    def __init__(self, code: Code, raw: Any, dtype: np.dtype) -> None:
        self._code, self._build, self.raw, self._dtype, self._cell = code, code.build, raw, dtype, _type(dtype)
        self.cache_line = 64 // dtype.itemsize

    def _at(self, index: Operand) -> Any:
        is_here = isinstance(index, int) and index == 0
        return self.raw if is_here else self._build.gep(self.raw, [_raw(index)], source_etype=self._cell)

    def __add__(self, index: Operand) -> Memory:
        return Memory(self._code, self._at(index), self._dtype)

    def vector(self, index: Operand = 0, mask: Value | None = None, lanes: int = 0) -> Value:
        return self.own(index, mask, lanes).astype(self._code.dtype, is_signed=self._dtype.kind != "u")

    def own(self, index: Operand, mask: Value | None = None, lanes: int = 0) -> Value:
        """A vector in the array's own type. Lanes outside the mask are not read, and hold 0."""
        kind = ir.VectorType(self._cell, lanes or self._code.lanes)
        if mask is None:
            raw = self._build.load(self._at(index), typ=kind, align=1)
        else:
            raw = self._code.call(
                f"masked.load.{_name(kind)}.p0", kind, self._at(index), _LANE(1), mask.raw, kind(None)
            )
        return Value(self._code, raw)

    def splat(self, index: Operand = 0) -> Value:
        """One cell, in every lane."""
        return self._code.splat(self._build.load(self._at(index), typ=self._cell))

    def store(self, index: Operand, vector: Value, mask: Value | None = None) -> None:
        vector = vector.astype(self._dtype)
        if mask is None:
            self._build.store(vector.raw, self._at(index), align=1)
        else:
            name = f"masked.store.{_name(vector.raw.type)}.p0"
            self._code.call(name, ir.VoidType(), vector.raw, self._at(index), _LANE(1), mask.raw)

    def prefetch(self, index: Operand) -> None:
        """Ask for a line to be brought near. It may lie anywhere, as nothing is read."""
        self._code.call("prefetch.p0", ir.VoidType(), self._at(index), _LANE(0), _LANE(2), _LANE(1))


class Rows:
    """A `Table`, as a kernel sees it."""

    def __init__(self, code: Code, raw: Any, columns: int) -> None:
        self._code, self._raw, self._columns = code, raw, columns
        self.count = self._cell(-1)

    def _cell(self, index: Operand) -> Value:
        build = self._code.build
        return Value(self._code, build.load(build.gep(self._raw, [_raw(index)], source_etype=_INDEX), typ=_INDEX))

    def __getitem__(self, row: Value) -> Value:
        """The first column."""
        return self._cell(row if self._columns == 1 else row * self._columns)

    def row(self, row: Value) -> list[Value]:
        return [self._cell(row * self._columns + column) for column in range(self._columns)]

    def __iter__(self) -> Iterator[list[Value]]:
        return (self.row(row) for row in self._code.loop(0, self.count))


class Code:
    """The function that is being written."""

    def __init__(self, function: Any, dtype: np.dtype) -> None:
        self.build = ir.IRBuilder(function.append_basic_block())
        self.dtype, self.cell, self.lanes = dtype, _type(dtype), lanes_of(dtype)

    def index(self, value: int) -> Value:
        return Value(self, _INDEX(value))

    def constant(self, value: float) -> Value:
        return Value(self, ir.VectorType(self.cell, self.lanes)(value or None))

    def splat(self, raw: Any) -> Value:
        blank = ir.VectorType(raw.type, self.lanes)(ir.Undefined)
        first = self.build.insert_element(blank, raw, _LANE(0))
        return Value(self, self.build.shuffle_vector(first, blank, ir.VectorType(_LANE, self.lanes)(None)))

    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carrying: dict[Any, Value] | None = None
    ) -> Iterator[Value]:
        """What the body puts in `carrying` is there in the next turn, and after the last."""
        build, carrying = self.build, carrying or {}
        before = build.block
        head, body, after = (build.append_basic_block() for _ in range(3))
        build.branch(head)
        build.position_at_end(head)
        index, held = build.phi(_INDEX), {key: build.phi(value.raw.type) for key, value in carrying.items()}

        def arrive(block: Any, at: Any) -> None:
            index.add_incoming(at, block)
            for key, phi in held.items():
                phi.add_incoming(carrying[key].raw, block)
                carrying[key] = Value(self, phi)

        arrive(before, _raw(start))
        build.cbranch(build.icmp_signed("<", index, _raw(stop)), body, after)
        build.position_at_end(body)
        yield Value(self, index)
        arrive(build.block, build.add(index, _raw(step)))
        build.branch(head)
        build.position_at_end(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """Writes the body twice: for where the condition holds, and for where it does not."""
        with self.build.if_else(condition.raw) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def masks(self, *counts: Value) -> Iterator[Sequence[Value | None]]:
        """Masks for the first `count` lanes. Below AVX-512 they are slow, so whole vectors get a body without."""
        if host().vector_bytes == 64:
            yield [self.mask(count) for count in counts]
            return
        for is_part in self.either(reduce(Value.min, counts) < self.lanes):
            yield [self.mask(count) if is_part else None for count in counts]

    def mask(self, count: Value) -> Value:
        numbers = ir.VectorType(_LANE, self.lanes)(list(range(self.lanes)))
        limit = self.splat(self.build.trunc(count.min(self.lanes).raw, _LANE))
        return Value(self, self.build.icmp_signed("<", numbers, limit.raw))

    def intrinsic(self, name: str, *vectors: Value) -> Value:
        kind = vectors[0].raw.type
        return Value(self, self.call(f"{name}.{_name(kind)}", kind, *(vector.raw for vector in vectors)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        name = f"llvm.{name}"
        module, signature = self.build.module, ir.FunctionType(result, [each.type for each in arguments])
        return self.build.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def kernel(write: Callable[..., None]) -> Callable[..., None]:
    """`write(code, *arguments, **constants)` becomes `run(dtype, *arguments, **constants)`, which releases the GIL.

    An array arrives as `Memory`, a `Table` as `Rows` and an integer as a `Value`. Each set of types and constants is
    compiled once.
    """
    made: dict[Any, Any] = {}

    def run(dtype: np.dtype, *arguments: Any, **constants: Any) -> None:
        kinds, numbers = zip(*map(_kind_and_number, arguments), strict=True)
        key = (host(), dtype, kinds, *constants.values())
        if key not in made:
            made[key] = with_lock(_compiling, lambda: made.get(key) or _compile(write, dtype, kinds, constants))
        made[key](*numbers)

    return run


def _kind_and_number(argument: Any) -> tuple[Any, int]:
    if isinstance(argument, np.ndarray):
        return argument.dtype.str, argument.ctypes.data
    return (argument.columns, argument.address) if isinstance(argument, Table) else (None, argument)


def _compile(write: Callable[..., None], dtype: np.dtype, kinds: Sequence[Any], constants: dict[str, Any]) -> Any:
    module = ir.Module(context=ir.Context())
    signature = ir.FunctionType(ir.VoidType(), [_INDEX if kind is None else _POINTER for kind in kinds])
    function = ir.Function(module, signature, "kernel")
    code = Code(function, dtype)

    def parameter(kind: Any, raw: Any) -> Value | Memory | Rows:
        if kind is None:
            return Value(code, raw)
        return Rows(code, raw, kind) if isinstance(kind, int) else Memory(code, raw, np.dtype(kind))

    write(code, *map(parameter, kinds, function.args, strict=False), **constants)
    code.build.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine(host().name, host().features, jit=True)
    text = str(module)

    def machine_code() -> bytes:
        # LLVM's scheduler would hoist loads until the sums no longer fit in the registers. The option is the process's.
        binding.set_option("convcli", "-enable-misched=false")
        made = machine.emit_object(binding.parse_assembly(text))
        binding.set_option("convcli", "-enable-misched=true")
        return made

    recipe = f"{binding.llvm_version_info} {machine.triple} {host().name} {host().features}\n{text}"
    loaded = binding.ObjectFileRef.from_data(kept(recipe, machine_code))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(loaded)
    engine.finalize_object()
    call: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kinds))(engine.get_function_address("kernel"))
    call.engine = engine  # It owns the machine code.
    return call


# Machine code, kept between runs where Python keeps this package's bytecode, and on the same terms.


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
