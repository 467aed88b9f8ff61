"""Times a link within a node and a link between nodes, with both ends in this process.

python -m benchmarks.links
"""

from __future__ import annotations

import statistics
import tempfile
import time
from contextlib import closing

from stages.gate import Gate, new_key
from stages.link import Receiver, Sender
from strata.cluster.nodes import free_port

REPEATS = {40 << 10: 2000, 40 << 20: 15}  # the residuals of 1 and of 1,024 rows of Flash-Next


def seconds(sender: Sender, receiver: Receiver[None], payload: memoryview) -> float:
    start = time.perf_counter()
    sender.send(None, payload)
    receiver.receive()
    receiver.receive_payload()
    sender.release_payload()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        gate = Gate(f"ipc://{folder}/link", "127.0.0.1", free_port("127.0.0.1"), new_key())
        with closing(Receiver(gate, None)) as receiver:
            for name, address in (("within a node", gate.local), ("between nodes", gate)):
                for nbytes, repeats in REPEATS.items():
                    payload = memoryview(bytearray(b"\1") * nbytes)
                    with closing(Sender(address)) as sender:
                        times = [seconds(sender, receiver, payload) for _ in range(repeats)]
                    print(f"{name}, {nbytes >> 10} KiB: {statistics.median(times) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
