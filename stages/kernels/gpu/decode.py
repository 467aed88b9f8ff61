"""The one place where the GPU decodes each format.

`fetch` loads a unit's bits. `decode` turns a quantized unit into eight words of four unsigned
codes, with a scale and a bias for each half: weight = (code - zero) * scale + bias. Some formats
keep the signs apart. Units are numbered as they lie in the planes.
"""

import triton
import triton.language as tl

from stages.kernels.gpu.intrinsics import (
    bytes_to_halves,
    half,
    join_halves,
    load_bytes,
    look_up,
    parity,
    pick_bytes,
    signed_byte,
)

_ONES = tl.constexpr(0x01010101)


@triton.jit
def fetch(
    C: tl.constexpr,
    matrix: tl.tensor,
    blocks: tl.tensor,
    unit: tl.tensor,
    later: tl.tensor,
    masks: tl.tuple,
) -> tl.tuple:
    """Return the words of unit number `unit + later` for each field; zeros outside the masks.

    `matrix` points to planes of `blocks` blocks. What is constant costs no instruction.
    """
    raw: tl.tuple = ()
    for field in tl.static_range(tl.constexpr(C.field_count)):
        index = (unit + later % C.sharers(field)).to(tl.uint32) // C.sharers(field)
        plane = matrix + tl.cast(blocks, tl.int64) * C.offset(field)
        share = plane + index.to(tl.int64) * C.unit_bytes(field)
        share += later // C.sharers(field) * C.unit_bytes(field)
        raw += (load_bytes(share, C.unit_bytes(field), masks),)
    return raw


@triton.jit
def _code_bits(words: tl.tuple, BITS: tl.constexpr, i: tl.constexpr) -> tl.tensor:
    """Return a field's bits of weights 4i to 4i + 3, one in each byte."""
    return (words[i * BITS // 8] >> (i * BITS % 8)) & (((1 << BITS) - 1) * _ONES)


@triton.jit
def _even_codes(C: tl.constexpr, raw: tl.tuple) -> tl.tuple:
    LOW: tl.constexpr = C.index("low")
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        word = _code_bits(raw[LOW], C.bits(LOW), i)
        if C.has("high"):
            word |= _code_bits(raw[C.index("high")], C.bits(C.index("high")), i) << C.bits(LOW)
        codes += (word ^ 0x80808080 if C.name == "Q8_0" else word,)
    return codes


@triton.jit
def _level_codes(C: tl.constexpr, raw: tl.tuple) -> tl.tuple:
    codes: tl.tuple = ()
    for i in tl.static_range(8):
        word = raw[C.index("low")][i // 2]
        # Half of the levels are negative. Each lookup gives zero for the other's codes.
        lower = pick_bytes(C.level_word(0), C.level_word(1), word >> 16 * (i % 2))
        upper = pick_bytes(C.level_word(2), C.level_word(3), (word ^ 0x88888888) >> 16 * (i % 2))
        codes += (0x80808080 + (lower - upper if C.name == "MXFP4" else upper - lower),)
    return codes


@triton.jit
def _byte(words: tl.tuple, i: tl.constexpr) -> tl.tensor:
    return pick_bytes(words[i // 4], 0, 0x4440 + i % 4)


@triton.jit
def _grid_index(C: tl.constexpr, raw: tl.tuple, i: tl.constexpr) -> tl.tensor:
    """Return the unit's i-th codebook index."""
    words = raw[C.index("index")]
    if C.has("index_high"):
        high = raw[C.index("index_high")][0]
    if C.name == "IQ2_XS":
        index = (words[i // 2] >> 16 * (i % 2)) & 511
    elif C.name == "IQ3_S" or C.name == "IQ2_S":
        # The high bits of four indices are spread to a byte each.
        if C.name == "IQ3_S":
            high = ((high >> 4 * (i // 4)) & 15) * 0x204081 & _ONES
        else:
            high = (high * 0x1001 & 0xF000F) * 0x41 & 3 * _ONES
        index = pick_bytes(words[i // 4], high, 0xCC40 + 0x11 * (i % 4))
    elif C.has("index_high"):
        index = _byte(words, i) | ((high >> (3 if C.name == "IQ1_S" else 4) * i) & 7) << 8
    else:
        index = _byte(words, i)
    return index


@triton.jit
def _sign_bits(C: tl.constexpr, raw: tl.tuple, i: tl.constexpr) -> tl.tensor:
    """Return the signs of weights 8i to 8i + 7, in the low bits."""
    if C.name == "IQ2_S" or C.name == "IQ3_S":
        signs = _byte(raw[C.index("signs")], i)
    else:
        if C.name == "IQ2_XS":
            signs = raw[C.index("index")][i // 2] >> (16 * (i % 2) + 9)
        else:
            signs = _last_word(raw) >> 7 * i
        # Seven are stored; the eighth makes the number of negative weights even.
        signs &= 127
        signs += parity(signs) * 128
    return signs


@triton.jit
def _last_word(raw: tl.tuple) -> tl.tensor:
    """The XXS formats end each unit with a word of 28 signs and a 4-bit scale."""
    words = raw[len(raw) - 1]
    return words[len(words) - 1]


@triton.jit
def _grid_codes(C: tl.constexpr, raw: tl.tuple, grids: tl.tensor) -> tl.tuple:
    grid = grids + C.grid_start()
    codes: tl.tuple = ()
    for i in tl.static_range(4):
        if C.name == "IQ3_S" or C.name == "IQ3_XXS":
            first = look_up(grid, _grid_index(C, raw, 2 * i))
            second = look_up(grid, _grid_index(C, raw, 2 * i + 1))
        else:
            ranks, values = look_up(grid, _grid_index(C, raw, i)), 0x2B1908
            if C.name == "IQ1_S" or C.name == "IQ1_M":
                # Eight times (-1, 0, 1), shifted down or up by one.
                down = raw[C.index("index_high")][0] >> (15 if C.name == "IQ1_S" else 4 * i + 3)
                values = tl.where((down & 1) > 0, 0x877F77, 0x898179)
            first, second = pick_bytes(0, values, ranks), pick_bytes(0, values, ranks >> 16)
        codes += (first, second)
    return codes


@triton.jit
def _six_bits(low: tl.tensor, top: tl.tensor, sub: tl.tensor) -> tl.tensor:
    """Q4_K's and Q5_K's scale or min: four whole in `low`, four split between it and `top`."""
    word = tl.where(sub < 4, low, (top & 0x0F0F0F0F) | ((low >> 2) & 0x30303030))
    return ((word >> 8 * (sub & 3)) & 63).to(tl.float32)


@triton.jit
def _half_scale(C: tl.constexpr, raw: tl.tuple, sub: tl.tensor, h: tl.constexpr) -> tl.tensor:
    """Return the factor on the block's scale for half h of its unit number `sub`."""
    if C.has("scales"):
        words = raw[C.index("scales")]
    if C.name == "Q2_K":
        factor = (words[0] >> 8 * h) & 15
    elif C.name == "Q3_K":
        i = 2 * sub + h
        low = tl.where((i & 4) > 0, words[1], words[0]) >> (8 * (i & 3) + 4 * (i >> 3))
        high = words[2] >> (8 * (i & 3) + 2 * (i >> 2))
        factor = ((low & 15) | (high & 3) << 4).to(tl.int32) - 32
    elif C.name == "Q4_K" or C.name == "Q5_K":
        factor = _six_bits(words[0], words[2], sub)
    elif C.name == "Q6_K":
        factor = signed_byte(words[0], h)
    elif C.name == "IQ4_XS":
        high = raw[C.index("scales_high")][0] >> 2 * sub
        factor = ((words[0] >> 4 * sub) & 15 | (high & 3) << 4).to(tl.int32) - 32
    elif C.name == "IQ1_S":
        factor = (2 * ((raw[C.index("index_high")][0] >> 12) & 7) + 1) * 0.125
    elif C.name == "IQ1_M":
        word = tl.where(sub < 4, words[0], words[1]) >> (8 * (sub & 2) + 6 * (sub & 1) + 3 * h)
        factor = (2 * (word & 7) + 1) * 0.125
    elif C.name == "IQ2_XXS" or C.name == "IQ3_XXS":
        factor = (2 * (_last_word(raw) >> 28) + 1) * (0.125 if C.name == "IQ2_XXS" else 0.25)
    elif C.name == "IQ2_XS" or C.name == "IQ2_S":
        factor = (words[0] & 15 << 4 * h) * (0.25 / 16**h) + 0.125
    elif C.name == "IQ3_S":
        factor = 2 * ((words[0] >> 4 * sub) & 15) + 1
    else:
        factor = 1.0
    return factor.to(tl.float32)


@triton.jit
def _block_scale(C: tl.constexpr, raw: tl.tuple) -> tl.tensor:
    if C.name == "MXFP4":
        exponent = raw[C.index("exponent")][0]
        bits = tl.where(exponent < 2, 0x00200000 << (exponent & 1), (exponent - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    elif C.name == "IQ1_M":
        first, second = raw[C.index("scales")]
        low = (first >> 12) & 0xF | (first >> 24) & 0xF0
        scale = half(low | (second >> 4) & 0xF00 | (second >> 16) & 0xF000)
    else:
        scale = half(raw[C.index("d")][0])
    return scale


@triton.jit
def _half_bias(C: tl.constexpr, raw: tl.tuple, sub: tl.tensor, h: tl.constexpr) -> tl.tensor:
    bias = tl.zeros(sub.shape, tl.float32)
    if C.has_min:
        bias = half(raw[C.index("dmin")][0])
    if C.name == "Q2_K":
        bias *= -((raw[C.index("scales")][0] >> (8 * h + 4)) & 15).to(tl.float32)
    elif C.name == "Q4_K" or C.name == "Q5_K":
        words = raw[C.index("scales")]
        bias *= -_six_bits(words[1], words[2] >> 4, sub)
    return bias


@triton.jit
def decode(C: tl.constexpr, raw: tl.tuple, unit: tl.tensor, grids: tl.tensor) -> tl.tuple:
    """Return (codes, scales, biases, signs); for a float format, just its words."""
    if C.is_float:
        decoded = raw
    else:
        if C.has_grid:
            codes = _grid_codes(C, raw, grids)
        elif C.has_levels:
            codes = _level_codes(C, raw)
        else:
            codes = _even_codes(C, raw)
        sub, d = unit.to(tl.uint32) % C.block_units, _block_scale(C, raw)
        scales = d * _half_scale(C, raw, sub, 0), d * _half_scale(C, raw, sub, 1)
        biases = _half_bias(C, raw, sub, 0), _half_bias(C, raw, sub, 1)
        signs: tl.tuple = ()
        for i in tl.static_range(4 if C.has_signs else 0):
            signs += (_sign_bits(C, raw, i),)
        decoded = codes, scales, biases, signs
    return decoded


@triton.jit
def to_floats(C: tl.constexpr, decoded: tl.tuple) -> tl.tuple:
    """Return the unit's exact weights in float32."""
    weights: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(C.unit_weights)):
        if C.name == "F32":
            weight = decoded[0][i].to(tl.float32, bitcast=True)
        elif C.name == "F16":
            weight = half(decoded[0][i // 2] >> 16 * (i % 2))
        elif C.name == "BF16":
            weight = (decoded[0][i // 2] >> 16 * (i % 2) << 16).to(tl.float32, bitcast=True)
        else:
            weight = (_byte(decoded[0], i).to(tl.int32) - C.zero) * decoded[1][i // 16]
            if C.has_min:
                weight += decoded[2][i // 16]
            if C.has_signs:
                weight = tl.where((decoded[3][i // 8] & 1 << i % 8) > 0, -weight, weight)
        weights += (weight,)
    return weights


@triton.jit
def to_halves(C: tl.constexpr, decoded: tl.tuple) -> tl.tuple:
    """Return the unit's weights as words of two float16, for tensor cores."""
    words: tl.tuple = ()
    if C.name == "F16":
        words = decoded[0]
    elif C.is_float:
        floats = to_floats(C, decoded)
        for i in tl.static_range(0, len(floats), 2):
            words += (join_halves(floats[i], floats[i + 1]),)
    else:
        codes, scales, biases, signs = decoded
        for i in tl.static_range(8):
            scale = join_halves(scales[i // 4], scales[i // 4])
            bias = join_halves(biases[i // 4], biases[i // 4]) if C.has_min else None
            words += bytes_to_halves(codes[i], C.zero, scale, bias)
        if C.has_signs:
            unsigned, words = words, ()
            for i in tl.static_range(16):
                # The product puts two neighbouring bits at the top of each half.
                moved = signs[i // 4] * (0x8001 << 15 - 2 * (i % 4))
                words += (unsigned[i] ^ (moved & 0x80008000),)
    return words
