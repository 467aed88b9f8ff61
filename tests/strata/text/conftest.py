import pytest

from tests.support.text import write_text_files


@pytest.fixture
def folder(tmp_path):
    return write_text_files(tmp_path)
