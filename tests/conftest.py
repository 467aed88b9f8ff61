import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("SHARED_TEST_DATA", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test data: trained test models and their expected answers."""
    if not (SHARED / "test-models").is_dir():
        pytest.skip("needs the outside test data; set SHARED_TEST_DATA")
    return SHARED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
