import tempfile
from contextlib import closing

import numpy as np
import pytest

from stages.link import Receiver, Sender
from stages.messages import Segment, Window

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize("values", [3, 10_240, 1 << 20])
def test_windows_wait_for_their_receiver_and_arrive_whole(values):
    segment = Segment(slot=0, start=2, tokens=[5], settled=3, pages=[0])
    rows = np.arange(values, dtype=np.float32)[None]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        closing(Sender(f"ipc://{folder}/link")) as sender,
    ):
        sender.send(Window(1, [segment]))
        sender.send(Window(2, [segment], [0.5]), rows.data)
        with closing(Receiver(f"ipc://{folder}/link", Window)) as receiver:
            assert receiver.receive() == Window(1, [segment])
            sender.release_payload()
            rows[:] = -1
            assert receiver.receive(spin=True) == Window(2, [segment], [0.5])
            received = np.frombuffer(receiver.receive_payload(), np.float32)
            assert not receiver.ready()
    assert np.array_equal(received, np.arange(values))
    assert received.flags.aligned and received.flags.writeable
