"""NumPy-like values that write LLVM instructions, for the loops that Numba cannot vectorise.

A function over these values runs once, at compile time: its Python loops are unrolled, and only
`loop`, `while_true` and `when` reach the machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

SCALAR = 0  # as a number of lanes
_BYTE_POINTER, _INT64 = ir.IntType(8).as_pointer(), ir.IntType(64)
TAKES_POINTER = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER])


def _llvm_type(dtype: DTypeLike, lanes: int) -> ir.Type:
    kind = np.dtype(dtype)
    if kind.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType}[kind.itemsize]()
    else:
        element = ir.IntType(1 if kind.kind == "b" else 8 * kind.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _operator(unsigned: str, signed: str = "", floating: str = "") -> Callable[..., Value]:
    def apply(self: Value, other: Any) -> Value:
        name = {"i": signed, "f": floating}.get(self.dtype.kind) or unsigned
        raw = getattr(self.builder, name)(self.raw, self.like(other).raw)
        return Value(self.builder, raw, self.dtype)

    return apply


class Value:
    """A scalar or a vector in registers. Python numbers and lists take their partner's type."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, dtype: DTypeLike) -> None:
        self.builder, self.raw, self.dtype = builder, raw, np.dtype(dtype)
        self.lanes: int = getattr(raw.type, "count", SCALAR)

    __add__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __mul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("fdiv")
    __floordiv__ = _operator("udiv")  # of sizes, which are never negative
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr", signed="ashr")

    def __neg__(self) -> Value:
        return self.like(0) - self

    def __lt__(self, other: Any) -> Value:
        name = {"u": "icmp_unsigned", "i": "icmp_signed", "f": "fcmp_ordered"}[self.dtype.kind]
        raw = getattr(self.builder, name)("<", self.raw, self.like(other).raw)
        return Value(self.builder, raw, bool)

    def __gt__(self, other: Any) -> Value:
        return self.like(other) < self

    def __getitem__(self, lanes: slice | Sequence[int] | NDArray[Any]) -> Value:
        """Pick lanes, in any order and as often as wanted."""
        return self._shuffle(self, np.arange(self.lanes)[lanes])

    def equals(self, other: Any) -> Value:
        """Compare integers."""
        raw = self.builder.icmp_signed("==", self.raw, self.like(other).raw)
        return Value(self.builder, raw, bool)

    def like(self, other: Any) -> Value:
        """Return a constant of this shape and type; a short list is repeated."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, other, self.dtype, self.lanes)

    def item(self, lane: int | Value = 0) -> Value:
        index = lane.raw if isinstance(lane, Value) else ir.IntType(32)(lane)
        return Value(self.builder, self.builder.extract_element(self.raw, index), self.dtype)

    def as_vector(self) -> Value:
        empty = ir.Constant(_llvm_type(self.dtype, 1), None)
        raw = self.builder.insert_element(empty, self.raw, ir.IntType(32)(0))
        return Value(self.builder, raw, self.dtype)

    def stretch(self, lanes: int) -> Value:
        """Repeat each lane in place, up to `lanes` in all."""
        return self[np.arange(lanes) * self.lanes // lanes]

    def tile(self, times: int) -> Value:
        return self[list(range(self.lanes)) * times]

    def view(self, dtype: DTypeLike) -> Value:
        """Read the same bits as another type; `bool` gives a lane for each bit."""
        nbytes = self.lanes * self.dtype.itemsize
        lanes = 8 * nbytes if dtype is bool else nbytes // np.dtype(dtype).itemsize
        return Value(self.builder, self.builder.bitcast(self.raw, _llvm_type(dtype, lanes)), dtype)

    def astype(self, dtype: DTypeLike) -> Value:
        old, new = self.dtype, np.dtype(dtype)
        if "f" in (old.kind, new.kind) and old.kind != new.kind:
            name = {"f": "fptosi", "i": "sitofp", "u": "uitofp"}[old.kind]
        elif new.itemsize < old.itemsize:
            name = "fptrunc" if old.kind == "f" else "trunc"
        else:
            name = {"f": "fpext", "i": "sext", "u": "zext"}[old.kind]
        raw = getattr(self.builder, name)(self.raw, _llvm_type(new, self.lanes))
        return Value(self.builder, raw, new)

    def where(self, condition: Value, other: Any) -> Value:
        """Keep the lanes where `condition` holds, and take the rest from `other`."""
        raw = self.builder.select(condition.raw, self.raw, self.like(other).raw)
        return Value(self.builder, raw, self.dtype)

    def at_most(self, limit: Any) -> Value:
        return self.where(self < limit, limit)

    def at_least(self, limit: Any) -> Value:
        return self.where(self > limit, limit)

    def call(self, name: str, *arguments: Value | Memory) -> Value:
        """Call an LLVM intrinsic, or a C function, that returns this value's type."""
        signature = ir.FunctionType(self.raw.type, [argument.raw.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        raw = self.builder.call(function, [argument.raw for argument in arguments])
        return Value(self.builder, raw, self.dtype)

    def math(self, name: str, *others: Any) -> Value:
        """Apply one of LLVM's float32 functions, such as `fabs`."""
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        return self.call(f"llvm.{name}.{suffix}", self, *map(self.like, others))

    def times_plus(self, factor: Any, addend: Any) -> Value:
        return self.math("fmuladd", factor, addend)

    def fold(self, groups: int = 1, join: Callable[[Value, Value], Value] = __add__) -> Value:
        """Reduce each of `groups` runs of lanes, in an order that does not depend on `groups`."""
        value = self
        while value.lanes > groups:
            halves = np.arange(value.lanes).reshape(groups, 2, -1)
            value = join(value[halves[:, 0].ravel()], value[halves[:, 1].ravel()])
        return value

    def as_address(self) -> Memory:
        return Memory(self.builder, self.builder.inttoptr(self.raw, _BYTE_POINTER))

    def variable(self) -> Variable:
        return Variable(self)

    def spill(self) -> Memory:
        """Put the lanes in memory: loads fetch single ones more cheaply than shuffles do."""
        memory = Memory.at(self.builder, cgutils.alloca_once_value(self.builder, self.raw))
        # An empty instruction that may change them, lest LLVM turn the loads back into shuffles.
        self.builder.asm(TAKES_POINTER, "", "r,~{memory}", [memory.raw], side_effect=True)
        return memory

    def _shuffle(self, other: Value, lanes: NDArray[Any]) -> Value:
        mask = constant(self.builder, lanes, np.int32, len(lanes))
        raw = self.builder.shuffle_vector(self.raw, other.raw, mask.raw)
        return Value(self.builder, raw, self.dtype)


def constant(builder: ir.IRBuilder, values: Any, dtype: DTypeLike, lanes: int) -> Value:
    numbers = np.resize(np.asarray(values).astype(dtype), lanes or ()).tolist()
    return Value(builder, ir.Constant(_llvm_type(dtype, lanes), numbers), dtype)


def concat(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    middle = (len(parts) + 1) // 2
    left, right = concat(parts[:middle]), concat(parts[middle:])
    lanes = np.arange(left.lanes + right.lanes)
    if right.lanes < left.lanes:
        right = right[np.arange(left.lanes) % right.lanes]
    return left._shuffle(right, lanes)


class Variable:
    """Carries a value from one turn of a loop to the next."""

    def __init__(self, first: Value) -> None:
        self._builder, self._dtype = first.builder, first.dtype
        self._slot = cgutils.alloca_once_value(first.builder, first.raw)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot), self._dtype)

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)

    def add_product(self, left: Value, right: Value) -> None:
        self.set(left.times_plus(right, self.get()))


@dataclass(frozen=True)
class Memory:
    """An address. Offsets count bytes, and nothing need be aligned."""

    builder: ir.IRBuilder
    raw: ir.Value

    @staticmethod
    def at(builder: ir.IRBuilder, pointer: ir.Value) -> Memory:
        return Memory(builder, builder.bitcast(pointer, _BYTE_POINTER))

    @staticmethod
    def table(builder: ir.IRBuilder, name: str, values: NDArray[Any]) -> Memory:
        """Return the address of constants that are kept with the code."""
        variable = builder.module.globals.get(name)
        if variable is None:
            data = cgutils.make_bytearray(values.tobytes())
            variable = cgutils.global_constant(builder, name, data)
            variable.align = 64
        return Memory.at(builder, variable)

    def __add__(self, offset: int | Value) -> Memory:
        index = offset.astype(np.int64).raw if isinstance(offset, Value) else _INT64(offset)
        return Memory(self.builder, self.builder.gep(self.raw, [index]))

    def load(self, dtype: DTypeLike, lanes: int = SCALAR) -> Value:
        pointer = self.builder.bitcast(self.raw, _llvm_type(dtype, lanes).as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1), dtype)

    def store(self, value: Value | Memory) -> None:
        pointer = self.builder.bitcast(self.raw, value.raw.type.as_pointer())
        self.builder.store(value.raw, pointer, align=1)

    def peek(self) -> Value:
        """Read an aligned int64 that other threads change."""
        pointer = self.builder.bitcast(self.raw, _INT64.as_pointer())
        return Value(self.builder, self.builder.load_atomic(pointer, "seq_cst", 8), np.int64)

    def publish(self, value: Value) -> None:
        """Write an int64 for `peek`, after all that this thread wrote and before all it reads."""
        pointer = self.builder.bitcast(self.raw, _INT64.as_pointer())
        self.builder.store_atomic(value.raw, pointer, "seq_cst", 8)

    def count_up(self) -> Value:
        """Add one to an aligned int64 that other threads change, and return what it was."""
        pointer = self.builder.bitcast(self.raw, _INT64.as_pointer())
        before = self.builder.atomic_rmw("add", pointer, _INT64(1), "monotonic")
        return Value(self.builder, before, np.int64)

    def run(self, argument: Memory) -> None:
        """Call the function at this address."""
        self.builder.call(
            self.builder.bitcast(self.raw, TAKES_POINTER.as_pointer()), [argument.raw]
        )

    def prefetch(self) -> None:
        """Start reading a cache line. Any address is safe."""
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, "llvm.prefetch.p0"
        )
        self.builder.call(function, [self.raw, int32(0), int32(3), int32(1)])


@contextmanager
def loop(start: int | Value, stop: Value, step: int = 1) -> Iterator[Value]:
    builder, first, stride = stop.builder, stop.like(start), stop.like(step)
    with cgutils.for_range_slice(builder, first.raw, stop.raw, stride.raw) as (index, _):
        yield Value(builder, index, stop.dtype)


def strips(width: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Loop over columns, `lanes` at a time, then 8, then one. Give the first, and how many."""
    start = width.like(0)
    for step in (lanes, 8, 1):
        stop = width & -step
        with loop(start, stop, step) as column:
            yield column, step
        start = stop


@contextmanager
def while_true(condition: Callable[[], Value]) -> Iterator[None]:
    first = condition()
    builder = first.builder
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(first.raw, body, end)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().raw, body, end)
    builder.position_at_end(end)


def when(condition: Value) -> AbstractContextManager[None]:
    return condition.builder.if_then(condition.raw)
