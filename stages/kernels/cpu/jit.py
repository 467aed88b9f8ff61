"""How CPU kernels are compiled and cached, and how they run on several threads.

Kernels run on torch's own OpenMP threads. A second pool would spin on the cores that the first
one needs, and Numba's `parallel=True` takes seconds to compile each loop.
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
from stages.kernels.cpu.vectors import Memory, Value
from stages.messages import PAGE_TOKENS
from stages.weights.formats import FORMATS

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Indices = NDArray[np.int32]

_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_TAKES_POINTER = ir.FunctionType(ir.VoidType(), [_POINTER])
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

    Each thread takes the next index as it comes free, so a slow core delays no more than one task.
    """
    compiled = helper(task)

    @intrinsic
    def run(typing: Any, count: Any, threads: Any, arguments: Any) -> Any:
        parameters = (types.int64, types.int64, *arguments)
        compiled.compile(parameters)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            count, threads, packed = values
            shared = cgutils.make_anonymous_struct(builder, [_INT64(0), _INT64(0), count, packed])
            worker = _worker(context, builder.module, compiled.overloads[parameters], shared.type)
            pointer = builder.bitcast(cgutils.alloca_once_value(builder, shared), _POINTER)
            several = [builder.icmp_signed(">", number, _INT64(1)) for number in (count, threads)]
            with builder.if_else(builder.and_(*several)) as (together, alone):
                # Always all threads: OpenMP ends those that a smaller team leaves out.
                with together:
                    signature = ir.FunctionType(
                        ir.VoidType(), [worker.type, _POINTER, _INT32, _INT32]
                    )
                    fork = cgutils.get_or_insert_function(builder.module, signature, _FORK)
                    builder.call(fork, [worker, pointer, builder.trunc(threads, _INT32), _INT32(0)])
                with alone:
                    builder.call(worker, [pointer])

        return types.void(types.int64, types.int64, arguments), generate

    return run


def _worker(context: Any, module: ir.Module, task: Any, shared_type: ir.Type) -> ir.Function:
    """Write what each thread runs, on (threads seen, tasks taken, count, arguments)."""
    worker = ir.Function(module, _TAKES_POINTER, module.get_unique_name("worker"))
    worker.linkage = "internal"
    worker.attributes.add("noinline")
    builder = ir.IRBuilder(worker.append_basic_block())
    shared = builder.bitcast(worker.args[0], shared_type.as_pointer())
    seen, taken, count, packed = (cgutils.gep_inbounds(builder, shared, 0, i) for i in range(4))
    thread = builder.atomic_rmw("add", seen, _INT64(1), "monotonic")
    count, arguments = builder.load(count), cgutils.unpack_tuple(builder, builder.load(packed))
    take, work, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        index = builder.atomic_rmw("add", taken, _INT64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", index, count), work, done)
    with builder.goto_block(work):
        context.add_linking_libs([task.library])
        values = [index, thread, *arguments]
        context.call_internal_no_propagate(builder, task.fndesc, task.signature, values)
        builder.branch(take)
    with builder.goto_block(done):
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
        builder.call(builder.inttoptr(values[0], _TAKES_POINTER.as_pointer()), [packed.raw])

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate
