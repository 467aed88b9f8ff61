"""Every format through every kernel that decodes it."""

import pytest
import torch

from stages.kernels.operands import MlpWeights, MoeWeights
from stages.kernels.reference import Kernels
from stages.kernels.reference.blocks import decode
from stages.weights.formats import FORMATS
from stages.weights.spec import MoeSpec
from tests.support.blocks import libggml_blocks, random_packed
from tests.support.twins import Twins

every_format = pytest.mark.parametrize("name", FORMATS)


def check_decoded(kernels, packed, expected):
    rows = torch.arange(packed.shape[0], dtype=torch.int32, device=kernels.device)
    if packed.format.is_float:
        expected = expected.half().float()
    decoded = kernels.embed(kernels.place(packed), rows).cpu()
    torch.testing.assert_close(decoded, expected, rtol=1e-6, atol=1e-7)


def random_operand(kernels, rows, width):
    values = torch.randn((rows, width), generator=torch.Generator().manual_seed(rows))
    return kernels.operand(values.to(kernels.device))


@every_format
def test_decodes_as_libggml(shared, gpu_kernels, name):
    packed, values = libggml_blocks(shared, name)
    check_decoded(gpu_kernels, packed, values)


@every_format
def test_decodes_and_multiplies_as_the_reference(gpu_kernels, name):
    packed = random_packed(name, (5, 768))
    weights = decode(torch.from_numpy(packed.data), packed.format)
    check_decoded(gpu_kernels, packed, weights)

    x = random_operand(gpu_kernels, 2, 768)
    product = gpu_kernels.project(x, [gpu_kernels.place(packed)]).cpu()
    expected = x.cpu().float() @ weights.T
    assert (product - expected).norm() < 0.002 * expected.norm()


def test_a_rows_product_does_not_depend_on_the_other_rows(gpu_kernels):
    matrices = [gpu_kernels.place(random_packed(name, (8, 512))) for name in ("Q4_K", "BF16")]
    x = random_operand(gpu_kernels, 11, 512)
    alone = gpu_kernels.project(x[9:10], matrices)
    assert torch.equal(gpu_kernels.project(x, matrices)[9:10], alone)


def test_uploads_a_stack_whose_matrices_lie_apart(gpu_kernels):
    both = random_packed("Q5_0", (3, 6, 64))
    apart = type(both)(both.format, (3, 3, 64), both.data[:, 3:])
    together = type(both)(both.format, (3, 3, 64), apart.data.copy())
    x = random_operand(gpu_kernels, 1, 64)
    products = []
    for packed in (apart, together):
        stack = gpu_kernels.place(packed)
        last = type(stack)(stack.format, (3, 64), stack.data[2])
        products.append(gpu_kernels.project(x, [last]))
    expected = Kernels(torch.device("cpu"), exact=True)
    weights = decode(expected.place(together).data[2], both.format)
    assert torch.equal(*products)
    torch.testing.assert_close(products[0].cpu(), x.cpu().float() @ weights.T, atol=0.1, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 40, 300])
@every_format
def test_experts_match_the_reference(gpu_kernels, name, rows):
    twins, spec = Twins(gpu_kernels), MoeSpec(experts=6, experts_used=2, expert_width=256)
    shapes = (6, 256, 512), (6, 256, 512), (6, 512, 256)
    stacks = [twins.place(random_packed(name, shape, seed)) for seed, shape in enumerate(shapes)]
    router = twins.place(random_packed("F16", (6, 512)))
    twins.moe(
        random_operand(gpu_kernels, rows, 512),
        MoeWeights(spec, router, MlpWeights(*stacks), None, None),
    )
    assert max(twins.errors["moe"]) < 0.003
