import queue
import socket
import tempfile
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import zmq

from stages import gate as module
from stages.gate import Gate, LinkError, new_key
from stages.link import Receiver, Sender
from tests.support.strangers import knock

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def gate():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Gate(f"ipc://{folder}/link", "127.0.0.1", port, new_key())


@pytest.mark.parametrize("values", [3, 1 << 20])
def test_a_gate_takes_payloads_from_afar_and_messages_from_its_own_node(gate, values):
    rows, losses = np.arange(values, dtype=np.float32), []
    with closing(Sender(gate, losses.append)) as far:
        far.send("far", rows.data)
        with closing(Receiver(gate, str)) as receiver, closing(Sender(gate.local)) as near:
            assert receiver.receive() == "far"
            received = np.frombuffer(receiver.receive_payload(), np.float32)
            far.release_payload()
            near.send("near")
            assert receiver.receive() == "near" and not losses
    assert np.array_equal(received, rows)
    assert received.flags.aligned and received.flags.writeable
    assert gate.key.decode() not in repr(gate)


def test_strangers_are_refused_even_with_the_public_key(gate):
    with closing(Receiver(gate, str)) as receiver:
        assert not knock(gate.endpoint)
        assert not knock(gate.endpoint, zmq.curve_public(new_key()))
        assert not knock(gate.endpoint, zmq.curve_public(gate.key))
        assert knock(gate.endpoint, zmq.curve_public(gate.key), gate.key, b"\xa6friend")
        assert receiver.receive() == "friend" and not receiver.ready()


def test_a_sender_reports_a_link_that_breaks(gate):
    losses = queue.Queue()
    with closing(Sender(gate, losses.put)) as sender:
        with closing(Receiver(gate, str)) as receiver:
            sender.send("one")
            assert receiver.receive() == "one"
        assert f"link to 127.0.0.1:{gate.port} broke" in str(losses.get(timeout=30))
        time.sleep(0.1)  # it dials again and again, which must not hold up the other links
        with closing(Receiver(gate.local, str)) as receiver, closing(Sender(gate.local)) as near:
            near.send("two")
            assert receiver.receive() == "two"


def test_a_sender_reports_a_link_that_never_opens(gate, monkeypatch):
    monkeypatch.setattr(module, "CONNECT_SECONDS", 0.2)
    losses = queue.Queue()
    with closing(Receiver(gate, str)), closing(Sender(replace(gate, key=new_key()), losses.put)):
        assert "did not open" in str(losses.get(timeout=30))


def test_a_taken_port_is_named(gate):
    with (
        socket.create_server((gate.host, gate.port)),
        pytest.raises(LinkError, match=f"cannot listen on {gate.endpoint}"),
    ):
        Receiver(gate, str)
