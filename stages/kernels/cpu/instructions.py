"""The few operations that depend on the processor. Each has a branch that runs on any."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from stages.kernels.cpu.vectors import SCALAR, Memory, Value, concat, constant

# What Numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise.
_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {name[1:] for name in _FEATURE_LIST.split(",") if name.startswith("+")}
_AVX2 = "avx2" in _FEATURES
VNNI = "avxvnni" in _FEATURES or {"avx512vnni", "avx512vl"} <= _FEATURES
# Without the instructions LLVM would call a library that Numba does not link.
_CONVERTS_HALVES = "f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))
# Xeons since Sapphire Rapids. AMD's gathers, and older Intel ones, are slower than single loads.
_GATHERS = "avx512fp16" in _FEATURES

# 512 bits pay on AMD's cores, which alone have SSE4a. For Intel's, see `keep_to_256_bits`.
DOT_BYTES = 64 if {"avx512vnni", "avx512bw", "sse4a"} <= _FEATURES else 32
FLOAT_LANES = 16 if "avx512f" in _FEATURES else 8
# Rows of weights and of inputs whose sums, with the operands, just fill the registers.
FLOAT_TILE = (6, 4) if "avx512f" in _FEATURES else (4, 3)


def keep_to_256_bits(builder: ir.IRBuilder) -> None:
    """Have LLVM split this function's wider vectors.

    On Intel's cores one 512-bit instruction closes a vector port to those around it, and small
    loads from the upper half of a 512-bit store wait until it has reached the cache.
    """
    attributes = builder.function.attributes
    attributes.add("noinline")
    for name in ("prefer-vector-width", "min-legal-vector-width"):
        set.add(attributes, f'"{name}"="256"')  # llvmlite's own `add` knows only plain names


def pause(builder: ir.IRBuilder) -> None:
    """Leave the core to its other hardware thread for a moment."""
    if _TRIPLE.startswith("x86"):
        signature = ir.FunctionType(ir.VoidType(), [])
        builder.call(get_or_insert_function(builder.module, signature, "llvm.x86.sse2.pause"), [])


def dot_bytes(codes: Value, inputs: Value) -> Value:
    """Multiply 32 or `DOT_BYTES` codes by int8 inputs above -128, and sum each four.

    With `VNNI` the codes are uint8. Without, they are int8, or uint8 below 128.
    """
    if not _AVX2:
        return (codes.astype(np.int16) * inputs.astype(np.int16)).astype(np.int32).fold(8)
    sums = constant(codes.builder, 0, np.int32, codes.lanes // 4)
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * codes.lanes}"
        return sums.call(name, sums, codes.view(np.int32), inputs.view(np.int32))
    if codes.dtype == np.int8:  # x86 multiplies unsigned by signed
        inputs = inputs.call("llvm.x86.avx2.psign.b", inputs, codes)
        codes = (-codes).where(codes < 0, codes)
    ones = constant(codes.builder, 1, np.int16, 16)
    pairs = ones.call("llvm.x86.avx2.pmadd.ub.sw", codes, inputs)
    return sums.call("llvm.x86.avx2.pmadd.wd", pairs, ones)


def look_up(levels: NDArray[np.int8], codes: Value) -> Value:
    """Return the level of each of 32 or `DOT_BYTES` four-bit codes."""
    table = constant(codes.builder, levels, np.int8, codes.lanes if _AVX2 else 16)
    if _AVX2:
        name = "avx2.pshuf.b" if codes.lanes == 32 else "avx512.pshuf.b.512"
        return table.call(f"llvm.x86.{name}", table, codes)
    return concat([table.item(codes.item(lane)).as_vector() for lane in range(32)])


def gather(table: Memory, index: Value, entry_bytes: int) -> Callable[[int], Value]:
    """Look up entries of 4 or 8 bytes. The result takes a number, and gives those 32 bytes."""
    count, dtype = 32 // entry_bytes, f"u{entry_bytes}"
    if _GATHERS:
        spilled = index.astype(np.uint16).spill()
        name = f"llvm.x86.avx2.gather.d.{'d' if entry_bytes == 4 else 'q'}.256"
        zeros, scale = (
            constant(table.builder, 0, dtype, count),
            constant(table.builder, entry_bytes, np.int8, SCALAR),
        )

        def together(part: int) -> Value:
            numbers = (spilled + 2 * count * part).load(np.uint16, count).astype(np.int32)
            return zeros.call(name, zeros, table, numbers, zeros - 1, scale)

        return together
    offsets = (index.astype(np.uint16) * entry_bytes).spill()

    def singly(part: int) -> Value:
        numbers = range(part * count, (part + 1) * count)
        places = [table + (offsets + 2 * number).load(np.uint16) for number in numbers]
        return concat([place.load(dtype, 1) for place in places])

    return singly


def from_half(bits: Value) -> Value:
    """Widen finite float16 numbers, given as uint16."""
    if _CONVERTS_HALVES:
        return bits.view(np.float16).astype(np.float32)
    wide = bits.astype(np.uint32)
    return ((wide & 0x8000) << 16 | (wide & 0x7FFF) << 13).view(np.float32) * 2.0**112


def to_half(x: Value) -> Value:
    """Round to the nearest finite float16, and return it as uint16."""
    x = x.at_most(65504.0).at_least(-65504.0)
    if _CONVERTS_HALVES:
        return x.astype(np.float16).view(np.uint16)
    bits = x.view(np.uint32)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.view(np.float32) * 2.0**24).math("rint").astype(np.uint32)
    return (subnormal.where(size < 113 << 23, normal) | bits >> 16 & 0x8000).astype(np.uint16)
