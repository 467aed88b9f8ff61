"""Instructions in which threads work together, each with a twin for Triton's interpreter."""

import triton
import triton.language as tl

from stages.kernels.gpu.intrinsics import NATIVE, half, several, stack


@triton.jit
def multiply_tile(a: tl.tuple, b: tl.tuple, x: tl.tuple, totals: tl.tuple) -> tl.tuple:
    """Multiply 16 rows of weights by 8 inputs in each warp, on the tensor cores.

    Thread 4g + c holds the c-th quarter of row g of `a`, of `b` and of `x`, as words of two
    float16. Its totals are its row of `a` by inputs 2c and 2c + 1, and then its row of `b` by them.
    """
    if NATIVE:
        TEXT: tl.constexpr = (
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        TYPES: tl.constexpr = several(tl.float32, 4)
        for i in tl.static_range(0, len(x), 2):
            args = (a[i], b[i], a[i + 1], b[i + 1], x[i], x[i + 1]) + totals  # noqa: RUF005
            totals = tl.inline_asm_elementwise(
                TEXT, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", args, TYPES, False, 1
            )
    else:
        first, second = _by_rows(a, x), _by_rows(b, x)
        totals = [totals[i] + (first + second)[i] for i in (0, 1, 2, 3)]
    return totals


@triton.jit
def await_product(total: tl.tensor) -> tl.tensor:
    """Finish a `tl.dot` whose left operand is in registers, within its round of a loop.

    On Hopper, Triton 3.6 would let it run on while the next round overwrites those registers.
    """
    if NATIVE:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total


@triton.jit
def _by_rows(weights: tl.tuple, x: tl.tuple) -> tl.tuple:
    THREADS: tl.constexpr = x[0].shape[0]
    left = _as_floats(weights).reshape(THREADS // 32, 8, 1, 8 * len(x))
    right = _as_floats(x).reshape(THREADS // 32, 1, 8, 8 * len(x))
    return tl.sum(left * right, 3).reshape(THREADS, 2).split()


@triton.jit
def _as_floats(words: tl.tuple) -> tl.tensor:
    stacked = stack(words)
    return tl.join(half(stacked), half(stacked >> 16))


@triton.jit
def swap_lanes(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Return the float32 of the warp's thread whose number differs in one bit."""
    if NATIVE:
        TEXT: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
        other = tl.inline_asm_elementwise(
            TEXT, "=f,f,r", [x, tl.cast(DISTANCE, tl.int32)], tl.float32, False, 1
        )
    else:
        other = tl.gather(x, tl.arange(0, x.shape[0]) ^ DISTANCE, 0)
    return other


@triton.constexpr_function
def _buffer_text(nbytes: int) -> str:
    return f"{{ .shared .align 16 .b8 buffer[{nbytes}]; mov.u32 $0, buffer; }}"


@triton.jit
def shared_buffer(BYTES: tl.constexpr) -> tl.tensor:
    """Return the address of new shared memory, for `sum_warps`."""
    address = tl.cast(0, tl.uint32)
    if NATIVE:
        address = tl.inline_asm_elementwise(_buffer_text(BYTES), "=r", [], tl.uint32, False, 1)
    return address


@triton.constexpr_function
def _sum_text(count: int, warps: int) -> str:
    def vector(prefix: str, first: int = 0) -> str:
        return "{" + ", ".join(f"{prefix}{first + i}" for i in range(count)) + "}"

    place, leads = f"${2 * count}", f"${2 * count + 1}"
    text = f"{{ .reg .pred p; .reg .f32 t<{count}>; setp.ne.u32 p, {leads}, 0;"
    text += f"st.shared.v{count}.f32 [{place}], {vector('$', count)}; bar.sync 0;"
    text += "".join(f"mov.f32 ${i}, ${count + i};" for i in range(count)) + "@!p bra done;"
    for warp in range(1, warps):
        text += f"ld.shared.v{count}.f32 {vector('t')}, [{place} + {128 * count * warp}];"
        text += "".join(f"add.f32 ${i}, ${i}, t{i};" for i in range(count))
    return text + "done: }"


@triton.jit
def sum_warps(values: tl.tuple, buffer: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Add 2 or 4 float32 a thread over each run of warps, into the run's first warp.

    The buffer has room for all values. Triton's own sum takes three barriers, and a tenth of a
    product's time.
    """
    COUNT: tl.constexpr = len(values)
    THREADS: tl.constexpr = values[0].shape[0]
    if NATIVE and WARPS > 1:
        thread = tl.arange(0, THREADS)
        args = values + (buffer + 4 * COUNT * thread, (thread // 32 % WARPS == 0).to(tl.int32))  # noqa: RUF005
        TYPES: tl.constexpr = several(tl.float32, COUNT)
        KINDS: tl.constexpr = "=&f," * COUNT + "f," * COUNT + "r,r"
        values = tl.inline_asm_elementwise(_sum_text(COUNT, WARPS), KINDS, args, TYPES, False, 1)
    elif WARPS > 1:
        runs = [value.reshape(THREADS // (32 * WARPS), WARPS, 32) for value in values]
        values = [(tl.sum(run, 1, keep_dims=True) + 0 * run).reshape(THREADS) for run in runs]
    return values


@triton.jit
def is_warp_below(count: tl.constexpr, PERIOD: tl.constexpr) -> tl.tensor:
    """Return a scalar on which whole warps can branch. The interpreter takes every branch."""
    if NATIVE:
        thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.uint32, True, 1)
        below = thread // 32 % PERIOD < count
    else:
        below = True
    return below
