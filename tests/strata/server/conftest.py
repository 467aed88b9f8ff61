from contextlib import ExitStack

import anthropic
import openai
import pytest

from strata.text.model import text_model_from_folder
from tests.support.server import Server
from tests.support.text import write_text_files
from tests.support.tools import tool_model


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return text_model_from_folder(write_text_files(tmp_path_factory.mktemp("text")))


@pytest.fixture
def start(text):
    with ExitStack() as stack:
        yield lambda *argv, text=text, context=256: Server(stack, text, argv, context)


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def client(server):
    return server.client(openai, "/v1")


@pytest.fixture(scope="session")
def tool_text(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("tools"), "tagged")


@pytest.fixture
def agent(start, tool_text):
    """A server whose model thinks and calls tools."""
    return start(text=tool_text, context=4096)


@pytest.fixture
def gpt(agent):
    return agent.client(openai, "/v1")


@pytest.fixture
def claude(agent):
    return agent.client(anthropic)
