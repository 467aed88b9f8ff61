import os
from functools import cache
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("SHARED_TEST_DATA", Path(__file__).parents[2] / "shared"))
HAS_GPU = Path("/dev/nvidiactl").exists()
FORMS = ["native", "sm86"] if HAS_GPU else ["interpreted"]
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test data: trained test models and their expected answers."""
    if not (SHARED / "test-models").is_dir():
        pytest.skip("needs the outside test data; set SHARED_TEST_DATA")
    return SHARED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    """Returns the folder of a tiny random model of the family named."""
    from tests.support.models import write_random_checkpoint

    return cache(lambda family: write_random_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session", params=FORMS)
def gpu_kernels(request):
    """The Triton backend: on the GPU, in its own form and an RTX 3090's; else interpreted."""
    from tests.support.triton_forms import kernels_for

    return kernels_for(request.param)
