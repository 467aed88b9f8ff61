"""The branches for other processors. Numba picks its target on import, so each needs a process."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from stages.kernels.cpu import instructions, routines
from stages.kernels.cpu.jit import inline
from stages.kernels.cpu.routines import product, round_input, widen
from stages.kernels.reference.blocks import decode
from tests.support.blocks import random_packed

PORTABLE = """
import numba, numpy as np, torch
from stages.kernels.cpu import CpuKernels
from stages.kernels.cpu.instructions import from_half, to_half
from stages.kernels.cpu.jit import elementwise
from stages.kernels.reference import Kernels
from tests.support.blocks import random_packed

cpu, x = torch.device("cpu"), torch.arange(1280.0).sin().view(5, 256)
for name in ("F16", "Q8_0", "Q4_K", "IQ4_NL", "IQ3_S"):
    both = CpuKernels(cpu, exact=False, threads=1), Kernels(cpu, exact=True)
    got, expected = (k.project(x, [k.place(random_packed(name, (64, 256)))]) for k in both)
    assert (got - expected).norm() < 0.01 * expected.norm(), name

through_half = elementwise(lambda value: from_half(to_half(value)))
halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
values = np.concatenate([halves, -halves[:-1] * 1.0003, (halves[1:] + halves[:-1]) / 2])
got = numba.vectorize(lambda value: through_half(value))(values.astype(np.float32))
assert np.array_equal(got, values.astype(np.float16))
"""

AVX512 = """
from stages.kernels.cpu.routines import _compiled

assert "vpdpbusd" in _compiled("product", "Q6_K")._library.get_asm_str()
assert "zmm" not in _compiled("product", "Q6_K")._library.get_asm_str()
assert "zmm" in _compiled("product", "BF16")._library.get_asm_str()
"""


def run(script, cache, cpu, features=()):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features)}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_the_portable_branches_are_right(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    run(PORTABLE, tmp_path, "generic")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for the host's family")
def test_avx512_and_vnni_are_reached(tmp_path):
    features = ["avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"]
    run(AVX512, tmp_path, "sapphirerapids", features)


@pytest.mark.skipif(not instructions._AVX2, reason="gathers came with AVX2")
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_S"])
def test_codebooks_decode_with_and_without_gathers(name, gathers, monkeypatch):
    monkeypatch.setattr(instructions, "_GATHERS", gathers)
    packed, out = random_packed(name, (40, 256)), np.empty((40, 256), np.float32)
    emit = inline(lambda *arguments: widen(packed.format, *arguments))
    numba.njit(lambda arguments: emit(arguments))(
        (packed.data.ctypes.data, out.size, out.ctypes.data)
    )
    np.testing.assert_allclose(out, decode(torch.from_numpy(packed.data), packed.format), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "vnni"), [("Q8_0", False), ("Q8_0", True), ("Q6_K", True), ("IQ4_XS", False)]
)
def test_products_in_256_bits(name, vnni, monkeypatch):
    """A host with wider ones would never take these branches."""
    if not (routines.VNNI if vnni else instructions._AVX2):
        pytest.skip("the processor lacks the instructions")
    monkeypatch.setattr(routines, "DOT_BYTES", 32)
    for module in (routines, instructions):
        monkeypatch.setattr(module, "VNNI", vnni)
    packed, out = random_packed(name, (9, 256)), np.empty(9, np.float32)
    x = np.random.default_rng(0).integers(-127, 128, 384).astype(np.float32)
    x[::32] = 127  # so that rounding loses nothing
    table = np.array([x.ctypes.data])
    emit = inline(lambda *arguments: product(packed.format, *arguments))
    numba.njit(lambda row, arguments: (round_input(row), emit(arguments)))(
        (x.ctypes.data, 256),
        (
            packed.data.ctypes.data,
            packed.data.shape[1],
            9,
            256,
            table.ctypes.data,
            1,
            out.ctypes.data,
            0,
        ),
    )
    expected = decode(torch.from_numpy(packed.data), packed.format).numpy() @ x[:256]
    assert np.linalg.norm(out - expected) < 5e-6 * np.linalg.norm(expected)
