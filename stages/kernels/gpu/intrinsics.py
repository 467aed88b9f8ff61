"""Single GPU instructions, each with a portable twin for Triton's interpreter.

The kernels on packed weights work on flat tensors of one element a thread, and keep a thread's
several words in a tuple. Triton then has no layouts to convert between.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

NATIVE = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    """Let the next kernel start loading its weights while this one runs."""
    if PDL and NATIVE:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for the earlier kernels. Until then, read only what they do not write; write nothing."""
    release_next(PDL)
    if PDL and NATIVE:
        gdc_wait()


@triton.jit
def fence_system() -> None:
    """Order this thread's memory accesses as the host sees them."""
    if NATIVE:
        tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def issue_loads() -> None:
    """Keep the assembler from putting off the loads above, which it would to save registers."""
    if NATIVE:
        tl.inline_asm_elementwise("bar.warp.sync 0xffffffff; // $0", "=r", [], tl.int32, False, 1)


@triton.constexpr_function
def _load_text(count: int) -> str:
    targets = ", ".join(f"${i}" for i in range(count))
    if count == 1:
        return "ld.global.b32 $0, [$1];"
    return f"ld.global.v{count}.b32 {{{targets}}}, [${count}];"


@triton.jit
def load_words(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Load COUNT uint32 words a thread, from an address aligned to them (or to 16 bytes)."""
    pointer = pointer.to(tl.pointer_type(tl.uint32))
    WIDTH: tl.constexpr = 4 if COUNT % 4 == 0 else 2 if COUNT % 2 == 0 else 1
    words: tl.tuple = ()
    for i in tl.static_range(0, COUNT, WIDTH if NATIVE else 1):
        if NATIVE:
            words += tl.inline_asm_elementwise(
                _load_text(WIDTH),
                "=r," * WIDTH + "l",
                [(pointer + i).to(tl.int64)],
                dtype=(tl.uint32, tl.uint32, tl.uint32, tl.uint32)[:WIDTH],
                is_pure=False,
                pack=1,
            )
        else:
            words += (tl.load(pointer + i),)
    return words


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Start a line's way into the L2 cache."""
    if NATIVE:
        TEXT: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(TEXT, "=r,l", [pointer.to(tl.int64)], tl.uint32, False, 1)


@triton.jit
def store_words(pointer: tl.tensor, words: tl.tuple) -> None:
    """Store a multiple of four words a thread, at an address aligned to 16 bytes."""
    TEXT: tl.constexpr = "st.global.v4.b32 [$1], {$2, $3, $4, $5}; // $0"
    pointer = pointer.to(tl.pointer_type(tl.uint32))
    for i in tl.static_range(0, len(words), 4 if NATIVE else 1):
        if NATIVE:
            args = [(pointer + i).to(tl.int64), words[i], words[i + 1], words[i + 2], words[i + 3]]
            tl.inline_asm_elementwise(TEXT, "=r,l,r,r,r,r", args, tl.uint32, False, 1)
        else:
            tl.store(pointer + i, words[i])


@triton.jit
def load_narrow(pointer: tl.tensor) -> tl.tensor:
    """Load a uint8 or uint16 a thread, as a uint32."""
    if NATIVE:
        BYTE: tl.constexpr = pointer.dtype.element_ty == tl.uint8
        TEXT: tl.constexpr = "ld.global.u8 $0, [$1];" if BYTE else "ld.global.u16 $0, [$1];"
        value = tl.inline_asm_elementwise(TEXT, "=r,l", [pointer.to(tl.int64)], tl.uint32, False, 1)
    else:
        value = tl.load(pointer).to(tl.uint32)
    return value


@triton.jit
def signed_byte(word: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return (word << (24 - 8 * index)).to(tl.int32, bitcast=True) >> 24


@triton.jit
def half(word: tl.tensor) -> tl.tensor:
    """Return the float16 in a word's low bits as a float32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def dot_bytes(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add the products of four signed bytes to an int32."""
    if NATIVE:
        TEXT: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for i in tl.static_range(4):
            total += signed_byte(a, i) * signed_byte(b, i)
    return total


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Build a word from the eight bytes of two, by the selector's four low nibbles (each < 8)."""
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    if NATIVE:
        TEXT: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        word = tl.inline_asm_elementwise(
            TEXT, "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    else:
        word = selector & 0
        for i in tl.static_range(4):
            index = (selector >> 4 * i) & 7
            word |= ((tl.where(index < 4, low, high) >> 8 * (index & 3)) & 255) << 8 * i
    return word


@triton.jit
def bytes_to_halves(
    word: tl.tensor, zero: tl.constexpr, scale: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Return (byte - zero) * scale + bias in float16, for a word's four unsigned bytes."""
    if NATIVE:
        # Under the exponent 0x64 a byte reads as 1024 + byte, with no conversion instruction.
        TEXT: tl.constexpr = """{
            .reg .b32 a, b, s, m;
            mov.b32 s, {$6, $6}; mov.b32 m, {$7, $7};
            prmt.b32 a, $4, 0x64646464, 0x4140; prmt.b32 b, $4, 0x64646464, 0x4342;
            sub.f16x2 a, a, $5; sub.f16x2 b, b, $5;
            fma.rn.f16x2 a, a, s, m; fma.rn.f16x2 b, b, s, m;
            mov.b32 {$0, $1}, a; mov.b32 {$2, $3}, b;
        }"""
        offset = tl.full(word.shape, (0x6400 + zero) * 0x10001, tl.uint32)
        halves = tl.inline_asm_elementwise(
            TEXT,
            "=h,=h,=h,=h,r,r,h,h",
            [word, offset, scale, bias],
            dtype=(tl.float16, tl.float16, tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
    else:
        halves = ()
        for i in tl.static_range(4):
            code = ((word >> 8 * i) & 255).to(tl.float32) - zero
            halves += ((code * scale + bias).to(tl.float16),)
    return halves


@triton.jit
def stack(parts: tl.tuple) -> tl.tensor:
    """Join a power of two of flat tensors into [threads, parts], moving nothing."""
    COUNT: tl.constexpr = len(parts)
    THREADS: tl.constexpr = parts[0].shape[0]
    for level in tl.static_range(1, 8):
        if COUNT >> level:
            joined: tl.tuple = ()
            for i in tl.static_range(COUNT >> level):
                joined += (tl.join(parts[i], parts[i + (COUNT >> level)]),)
            parts = joined
    return parts[0].reshape(THREADS, COUNT)


@triton.jit
def sum_lanes(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Sum each run of LANES threads."""
    return tl.sum(x.reshape(x.shape[0] // LANES, LANES), 1)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def to_half(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -65504.0, 65504.0).to(tl.float16)
