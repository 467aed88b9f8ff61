from contextlib import ExitStack

import pytest

from strata.dashboard import monitor
from strata.text.model import text_model_from_folder
from tests.support.server import Server
from tests.support.simulated import SimulatedEngine
from tests.support.text import write_text_files


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a front end over a simulated engine, which it asks anew for every request."""
    monkeypatch.setattr(monitor, "SHARED_SECONDS", 0)
    text = text_model_from_folder(write_text_files(tmp_path))
    with ExitStack() as stack:
        yield lambda *argv: Server(stack, text, argv, engine=SimulatedEngine)


@pytest.fixture
def server(start):
    return start()
