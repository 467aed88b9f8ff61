"""The real front end in a thread, with no engine behind it."""

import json
from contextlib import closing
from http.client import HTTPConnection

from strata.server.app import make_app
from strata.server.core import Core
from strata.server.listener import bind, listening_aside
from strata.server.request import ServedModel
from strata.settings import resolve
from tests.support.scripted import ScriptedEngine
from tests.support.text import TURN_END, VOCAB


class Server:
    """The front end on a loopback port, over a scripted engine."""

    def __init__(self, stack, text, argv, context_tokens=256, engine=ScriptedEngine):
        self._stack = stack
        self.tokenizer = text.tokenizer
        self.engine = engine(resolve(argv, {}), script=[TURN_END])
        core = Core(self.engine, ServedModel("tiny", text, VOCAB, context_tokens, text.sampling))
        listener = stack.enter_context(bind("127.0.0.1", 0))
        stack.enter_context(listening_aside(make_app(core, on_loopback=True), listener))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def say(self, text):
        """Scripts a reply, and returns its tokens."""
        self.engine.script = [*self.tokenizer.encode(text), TURN_END]
        return self.engine.script

    def prompt(self, job=-1):
        return b"".join(map(self.tokenizer.bytes_of, self.engine.jobs[job].prompt)).decode()

    def client(self, maker, path=""):
        plain = maker.DefaultHttpxClient(trust_env=False, verify=False)
        url = self.url + path
        client = maker.Client(base_url=url, api_key="unused", max_retries=0, http_client=plain)
        return self._stack.enter_context(client)

    def send(self, path, body=None, headers=None):
        """The connection, with the answer still unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        self._stack.enter_context(closing(connection))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            assert response.headers["Content-Type"] == "application/json"
            return response.status, json.load(response)
