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
    await_earlier(PDL)


@triton.jit
def await_earlier(PDL: tl.constexpr) -> None:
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
def several(kind: tl.dtype, count: int) -> tuple[tl.dtype, ...]:
    """Return the types of an instruction's results."""
    return (kind,) * count


@triton.constexpr_function
def _load_text(kind: str, count: int, masked: bool) -> str:
    targets = [f"${i}" for i in range(count)]
    vector = f".v{count}" if count > 1 else ""
    load = f"ld.global{vector}.{kind} {{{', '.join(targets)}}}, [${count}];"
    if not masked:
        return load
    zeros = "".join(f"mov.b32 {target}, 0; " for target in targets)
    return f"{{ .reg .pred p; setp.ne.u32 p, ${count + 1}, 0; {zeros}@p {load} }}"


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    TEXT: tl.constexpr = _load_text(KIND, COUNT, mask is not None)
    TYPES: tl.constexpr = several(tl.uint32, COUNT)
    if mask is None:
        words = tl.inline_asm_elementwise(
            TEXT, "=r," * COUNT + "l", [pointer.to(tl.int64)], TYPES, False, 1
        )
    else:
        args = [pointer.to(tl.int64), mask.to(tl.int32)]
        words = tl.inline_asm_elementwise(TEXT, "=r," * COUNT + "l,r", args, TYPES, False, 1)
    return words


@triton.jit
def load_bytes(pointer: tl.tensor, BYTES: tl.constexpr, masks: tl.tuple) -> tl.tuple:
    """Load BYTES a thread as uint32 words, from an address aligned to them (or to 16 bytes).

    Threads outside the masks, of which there may be two, get zeros.
    """
    TYPE: tl.constexpr = tl.uint8 if BYTES == 1 else tl.uint16 if BYTES == 2 else tl.uint32
    COUNT: tl.constexpr = max(BYTES // 4, 1)
    WIDTH: tl.constexpr = 4 if COUNT % 4 == 0 else 2 if COUNT % 2 == 0 else 1
    pointer = pointer.to(tl.pointer_type(TYPE))
    mask = masks[0] & masks[len(masks) - 1] if len(masks) else None
    words: tl.tuple = ()
    for i in tl.static_range(0, COUNT, WIDTH if NATIVE else 1):
        if NATIVE:
            words += _load(
                pointer + i, mask, "u8" if BYTES == 1 else "u16" if BYTES == 2 else "b32", WIDTH
            )
        else:
            words += (tl.load(pointer + i, mask, None if mask is None else 0).to(tl.uint32),)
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
def store_float(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """In a long kernel, Triton takes a tenth of a second to lay out each store of its own."""
    if NATIVE:
        TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.global.f32 [$1], $2; }"
        args = [pointer.to(tl.int64), value, mask.to(tl.int32)]
        tl.inline_asm_elementwise(TEXT + " // $0", "=r,l,f,r", args, tl.uint32, False, 1)
    else:
        tl.store(pointer, value, mask)


@triton.jit
def signed_byte(word: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return (word << (24 - 8 * index)).to(tl.int32, bitcast=True) >> 24


@triton.jit
def half(word: tl.tensor) -> tl.tensor:
    """Return the float16 in a word's low bits as a float32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def split_halves(words: tl.tuple) -> tl.tuple:
    """Return each word's two float16."""
    TEXT: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    TYPES: tl.constexpr = several(tl.float16, 2)
    halves: tl.tuple = ()
    for i in tl.static_range(len(words)):
        if NATIVE:
            halves += tl.inline_asm_elementwise(TEXT, "=h,=h,r", [words[i]], TYPES, True, 1)
        else:
            halves += (half(words[i]).to(tl.float16), half(words[i] >> 16).to(tl.float16))
    return halves


@triton.jit
def join_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Round two float32 into one word of float16."""
    if NATIVE:
        TEXT: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
        word = tl.inline_asm_elementwise(TEXT, "=r,r,r", [low, high], tl.uint32, True, 1)
    else:
        word = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        word |= high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
    return word


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Build a word from the eight bytes of two, by the selector's four low nibbles.

    A nibble of 8 or more gives zero. It must point to a byte below 128.
    """
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    selector = tl.cast(selector, tl.uint32)
    if NATIVE:
        TEXT: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        word = tl.inline_asm_elementwise(
            TEXT, "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    else:
        low, high = tl.broadcast(low, high + selector * 0)
        place = tl.arange(0, 4).to(tl.uint32)[None, :]
        index = ((selector + low * 0)[:, None] >> 4 * place) & 15
        picked = (tl.where(index < 4, low[:, None], high[:, None]) >> 8 * (index & 3)) & 255
        word = tl.sum(tl.where(index < 8, picked, 0) << 8 * place, 1)
    return word


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Load a word of a table whose addresses share their upper half, which saves the carry."""
    if NATIVE:
        TEXT: tl.constexpr = """{
            .reg .b32 low, high; .reg .b64 address;
            mov.b64 {low, high}, $1; mad.lo.u32 low, $2, 4, low; mov.b64 address, {low, high};
            ld.global.b32 $0, [address];
        }"""
        args = [table.to(tl.int64), index]
        word = tl.inline_asm_elementwise(TEXT, "=r,l,r", args, tl.uint32, False, 1)
    else:
        word = tl.load(table + index).to(tl.uint32, bitcast=True)
    return word


@triton.jit
def parity(byte: tl.tensor) -> tl.tensor:
    """Return a small number that is odd if the byte has an odd number of ones."""
    if NATIVE:
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [byte], tl.uint32, True, 1)
    else:
        count = (0x6996 >> ((byte ^ (byte >> 4)) & 15)) & 1
    return count


@triton.jit
def _on_halves(OPERATION: tl.constexpr, words: tl.tuple) -> tl.tensor:
    TEXT: tl.constexpr = OPERATION + ".rn.f16x2 $0, $1, $2" + (", $3;" if len(words) > 2 else ";")
    return tl.inline_asm_elementwise(TEXT, "=r" + ",r" * len(words), words, tl.uint32, True, 1)


@triton.jit
def bytes_to_halves(
    word: tl.tensor, zero: tl.constexpr, scale: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Return (byte - zero) * scale + bias for a word's four bytes. All are pairs of float16."""
    if NATIVE:
        # Under the exponent 0x64 a byte reads as 1024 + byte, with no conversion instruction.
        pairs = [pick_bytes(word, 0x64, 0x4140), pick_bytes(word, 0x64, 0x4342)]
        offset = tl.full(word.shape, (0xE400 + zero) * 0x10001, tl.uint32)
        if zero == 0 and bias is None:  # -1024 times the scale is exact
            bias = _on_halves("mul", (offset, scale))
        else:
            pairs = [_on_halves("add", (pair, offset)) for pair in pairs]
        if bias is None:
            pairs = [_on_halves("mul", (pair, scale)) for pair in pairs]
        else:
            pairs = [_on_halves("fma", (pair, scale, bias)) for pair in pairs]
    else:
        codes = (word[:, None] >> 8 * tl.arange(0, 4).to(tl.uint32)[None, :]) & 255
        values = (codes.to(tl.float32) - zero) * half(scale)[:, None]
        if bias is not None:
            values += half(bias)[:, None]
        low, high = values.reshape(word.shape[0], 2, 2).split()
        pairs = join_halves(low, high).split()
    return pairs[0], pairs[1]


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
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def to_half(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -65504.0, 65504.0).to(tl.float16)
