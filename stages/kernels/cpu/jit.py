"""How CPU kernels are compiled and cached, and how they run on several threads.

A CPU stage's kernels run on torch's own OpenMP threads. A second pool would spin on the cores that
the first one needs, and Numba's `parallel=True` takes seconds to compile each loop.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from stages.batch import Span
from stages.kernels.cpu.team import APART_BYTES, lead
from stages.kernels.cpu.vectors import TAKES_POINTER, Memory, Value, loop, when, while_true
from stages.messages import PAGE_TOKENS
from stages.weights.formats import FORMATS

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Indices = NDArray[np.int32]

_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_MOST_SHARES = 32
_FORK = "strata_fork_threads"
_torch_fork = ctypes.CDLL(torch._C.__file__).GOMP_parallel
binding.add_symbol(_FORK, ctypes.cast(_torch_fork, ctypes.c_void_p).value)

_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_COMPILED_IN = repr((_SOURCES, FORMATS, PAGE_TOKENS, Span._fields))
_VERSION = hashlib.sha256(_COMPILED_IN.encode()).hexdigest()[:12]


def name_in_cache(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Give a function its own cache files, which a change to any source of the kernels outdates.

    Numba watches only the function's own file. It also numbers the variants of one name without a
    lock, so stages that compile at once could swap them: each name must have one signature.
    """
    function.__qualname__ = f"{name}_{_VERSION}"
    return function


def kernel(function: Callable[..., Any]) -> Any:
    """Compile, on first use, a function that Python calls. Its arrays must be contiguous."""
    named = name_in_cache(function, function.__name__)
    return numba.njit(nogil=True, cache=True, no_cfunc_wrapper=True, **_OPTIONS)(named)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel. It cannot allocate, so threads share no reference counts."""
    bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**bare, **_OPTIONS)(function)


def parallel(task: Callable[..., None]) -> Any:
    """Turn `task(index, thread, *arguments)` into `run(count, threads, arguments)`, for kernels.

    Each thread goes through its own share of the indices in order, so that what a task prefetches
    serves the next. Then it helps the others: a slow core delays no more than one task. A fourth
    argument, unless 0, is the address of the board of a `team` that runs the tasks.
    """
    compiled = helper(task)

    @intrinsic
    def run(typing: Any, count: Any, threads: Any, arguments: Any, board: Any = None) -> Any:
        parameters = (types.int64, types.int64, *arguments)
        compiled.compile(parameters)
        has_board = isinstance(board, types.Integer)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            count, threads = (Value(builder, value, np.int64) for value in values[:2])
            shares = threads.at_most(count).at_most(_MOST_SHARES)
            parts = [_counters(shares).raw, shares.raw, count.raw, values[2]]
            shared = cgutils.make_anonymous_struct(builder, parts)
            worker = _worker(context, builder.module, compiled.overloads[parameters], shared.type)
            data = Memory.at(builder, cgutils.alloca_once_value(builder, shared))
            board = Value(builder, values[3], np.int64) if has_board else count.like(0)
            with builder.if_else((shares > 1).raw) as (together, alone):
                with together:
                    _fork(Memory.at(builder, worker), data, threads, board)
                with alone:
                    builder.call(worker, [data.raw])

        return types.void(types.int64, types.int64, arguments, board or types.none), generate

    return run


def _counters(shares: Value) -> Memory:
    """The first counts the threads that came, and each other one the tasks taken from a share."""
    builder = shares.builder
    lines = cgutils.alloca_once(builder, ir.IntType(8), (_MOST_SHARES + 1) * APART_BYTES)
    lines.align = APART_BYTES
    counters = Memory(builder, lines)
    with loop(0, shares + 1) as line:
        (counters + line * APART_BYTES).store(line.like(0))
    return counters


def _fork(worker: Memory, data: Memory, threads: Value, board: Value) -> None:
    builder = threads.builder
    with builder.if_else(board.equals(0).raw) as (on_openmp, on_team):
        # Always all threads: OpenMP ends those that a smaller team leaves out.
        with on_openmp:
            signature = ir.FunctionType(ir.VoidType(), [_POINTER, _POINTER, _INT32, _INT32])
            fork = cgutils.get_or_insert_function(builder.module, signature, _FORK)
            builder.call(fork, [worker.raw, data.raw, threads.astype(np.int32).raw, _INT32(0)])
        with on_team:
            lead(board, threads, worker, data)


def _worker(context: Any, module: ir.Module, task: Any, shared_type: ir.Type) -> ir.Function:
    """Write what each thread runs, on (counters, shares, count, arguments)."""
    worker = ir.Function(module, TAKES_POINTER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    shared = builder.load(builder.bitcast(worker.args[0], shared_type.as_pointer()))
    lines, *numbers, packed = cgutils.unpack_tuple(builder, shared, 4)
    counters, arguments = Memory(builder, lines), cgutils.unpack_tuple(builder, packed)
    shares, count = (Value(builder, number, np.int64) for number in numbers)
    thread = counters.count_up()
    with loop(thread, thread + shares) as turn:
        share = turn % shares
        taken = counters + (share + 1) * APART_BYTES
        first, stop = count * share // shares, count * (share + 1) // shares
        # Looking first leaves the line of a finished share in every core's cache.
        with while_true(lambda: first + taken.peek() < stop):
            index = first + taken.count_up()
            with when(index < stop):
                context.add_linking_libs([task.library])
                values = [index.raw, thread.raw, *arguments]
                context.call_internal_no_propagate(builder, task.fndesc, task.signature, values)
    builder.ret_void()
    return worker


def inline(emit: Callable[..., Value | None]) -> Any:
    """Let kernels call a function over `vectors`, on a tuple of numbers and addresses."""

    @intrinsic
    def expand(typing: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            raws = cgutils.unpack_tuple(builder, values[0])
            kinds = [str(types.unliteral(kind)) for kind in arguments]
            emit(*(Value(builder, raw, kind) for raw, kind in zip(raws, kinds, strict=True)))

        return types.void(arguments), generate

    return expand


def elementwise(emit: Callable[[Value], Value]) -> Any:
    """Let kernels call a function of one float32, in a form that LLVM vectorises with the loop."""

    @intrinsic
    def expand(typing: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(Value(builder, values[0], np.float32)).raw

        return types.float32(types.float32), generate

    return expand


@intrinsic
def address(typing: Any, array: Any) -> Any:
    """Return where an array starts. Numba frees an array after its last use by name."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _INT64)

    return types.int64(array), generate


@intrinsic
def call(typing: Any, routine: Any, arguments: Any) -> Any:
    """Call the routine at an address with a tuple of integers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        packed = Memory.at(builder, cgutils.alloca_once_value(builder, values[1]))
        Value(builder, values[0], np.int64).as_address().run(packed)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate
