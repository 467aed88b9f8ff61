import shutil
from functools import cache

import pytest

from tests.support.models import write_random_checkpoint


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's random checkpoint, which must be left as it is."""
    return cache(lambda family: write_random_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copied(saved, tmp_path):
    """Gives a copy of a family's random checkpoint, to damage."""
    return lambda family: shutil.copytree(saved(family), tmp_path / family)
