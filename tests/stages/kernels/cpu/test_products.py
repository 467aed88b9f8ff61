"""Decoding, products and experts on packed weights, against libggml and the reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.kernels.cpu import CpuKernels
from stages.kernels.cpu.products import FEW_ROWS
from stages.kernels.operands import MlpWeights, MoeWeights
from stages.kernels.reference import Kernels
from stages.weights.formats import FORMATS, Packed
from stages.weights.spec import MoeSpec
from tests.support.blocks import libggml_blocks, random_packed

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, exact=True)


def fast(exact=False, threads=2):
    return CpuKernels(CPU, exact=exact, threads=threads)


def inputs(rows, width):
    return torch.randn((rows, width), generator=torch.Generator().manual_seed(rows))


def matrix(name, *shape, seed=0):
    """At an odd address, and with gaps between the members of a stack, as in a mapped file."""
    packed = random_packed(name, shape, seed)
    members = packed.data.reshape(-1, *packed.data.shape[-2:])
    memory = np.zeros((len(members), members[0].size + 4), np.uint8)[:, 1:-3]
    memory[:] = members.reshape(len(members), -1)
    odd = packed.data if packed.format.is_float else memory.reshape(packed.data.shape)
    return REFERENCE.place(Packed(packed.format, shape, odd))


def error(got, expected):
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("name", FORMATS)
def test_decodes_to_libggmls_values(shared, name):
    packed, values = libggml_blocks(shared, name)
    assert torch.equal(fast().embed(fast().place(packed), torch.arange(len(values))), values)


@pytest.mark.parametrize("name", FORMATS)
def test_decodes_as_the_reference_does(name):
    table, tokens = matrix(name, 9, 512), torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    torch.testing.assert_close(fast().embed(table, tokens), REFERENCE.embed(table, tokens))


@pytest.mark.parametrize("name", FORMATS)
def test_products_round_only_a_few_rows_for_quantized_weights(name):
    w = matrix(name, 75, 768)
    for rows in (1, 6, FEW_ROWS + 3):
        x = inputs(rows, 768)
        expected = REFERENCE.project(x, [w])
        rounds = rows <= FEW_ROWS and not w.format.is_float
        assert error(fast(exact=True).project(x, [w]), expected) < 2e-6
        assert error(fast().project(x, [w]), expected) < (0.01 if rounds else 2e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_inputs_that_fit_8_bits_lose_nothing(name):
    """Rounding would hide a mistake in a few weights, or in the scale of one run."""
    width = 512 if FORMATS[name].block_weights == 256 else 448  # small blocks leave a remainder
    w, x = matrix(name, 33, width), inputs(5, width).mul(40).round().clamp(-127, 127)
    x[:, ::32] = 127
    x = x * 2.0 ** (torch.arange(width) // 32 % 3)
    assert error(fast().project(x, [w]), REFERENCE.project(x, [w])) < 5e-6


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_other_rows_or_on_threads(name, exact):
    w, x = matrix(name, 301, 512), inputs(FEW_ROWS, 512)
    alone = torch.cat([fast(exact, 1).project(row, [w]) for row in x.split(1)])
    for rows in (2, 3, 4, 5, FEW_ROWS):
        assert torch.equal(fast(exact).project(x[:rows], [w]), alone[:rows])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rows=st.integers(1, 200),
    width=st.integers(1, 2100),
    outputs=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    threads=st.integers(1, 3),
)
def test_float_matrices_of_any_shape_side_by_side(rows, width, outputs, threads):
    x, names = inputs(rows, width), ("BF16", "F32", "F16")
    matrices = [matrix(name, count, width) for name, count in zip(names, outputs, strict=False)]
    got = fast(threads=threads).project(x, matrices)
    torch.testing.assert_close(got, REFERENCE.project(x, matrices), atol=1e-4, rtol=1e-4)


def test_zero_inputs_give_zeros():
    assert not fast().project(torch.zeros(2, 256), [matrix("Q4_K", 8, 256)]).any()


def network(*stack):
    gate, up = matrix("IQ3_S", *stack, 96, 256), matrix("BF16", *stack, 96, 256, seed=1)
    return MlpWeights(gate, up, matrix("Q5_1", *stack, 256, 96))


@pytest.mark.parametrize("rows", [1, 7, 150])
@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-5), (False, 0.03)])
def test_networks_and_experts(rows, exact, tolerance):
    spec = MoeSpec(experts=5, experts_used=3, expert_width=96, shared_width=96)
    w = MoeWeights(spec, matrix("F32", 5, 256), network(5), network(), matrix("BF16", 1, 256))
    x, kernels = inputs(rows, 256), fast(exact)
    shares, chosen = inputs(rows, 5).topk(2)
    calls = {"mlp": (x, w.shared), "moe": (x, w), "experts": (x, chosen, shares, w.experts)}
    for name, arguments in calls.items():
        got, expected = (getattr(each, name)(*arguments) for each in (kernels, REFERENCE))
        assert error(got, expected) < tolerance, name


def test_a_row_of_nans_is_routed_and_spoils_no_other():
    spec = MoeSpec(experts=5, experts_used=3, expert_width=96)
    w, x = MoeWeights(spec, matrix("F32", 5, 256), network(5), None, None), inputs(3, 256)
    expected = fast().moe(x, w)
    x[1] = torch.nan
    assert torch.equal(fast().moe(x, w)[::2], expected[::2])
