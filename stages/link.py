"""One-way links between processes, which keep Ray off the path of a window.

A message is a msgpack frame, followed by a frame of raw bytes where it has a payload. An address is
a socket in a private folder, or a `Gate` between nodes. The receiver binds it, and what is sent
before then waits at the sender. Several senders may share one receiver.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import zmq

from stages.gate import Gate, Guard, LinkError, OnLost, dial

# Below this, a copy costs less than sharing the buffer with ZeroMQ's thread.
_SHARED_BYTES = 1 << 20
# Longer than a decode window on a GPU, so that a stream of them never puts a receiver to sleep.
_SPIN_SECONDS = 0.02

# Plain integers: combining pyzmq's flag enums costs microseconds.
_MORE, _EVENTS, _READABLE = int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)


def _ignore(_: LinkError) -> None:
    """A link within a node is lost only with its process, which is noticed otherwise."""


class Route(NamedTuple):
    """An actor's place in the ring of driver and stages."""

    inbound: str | Gate
    outbound: str | Gate
    spin: bool  # whether it may spend a core on polling while work is in flight
    on_lost: OnLost = _ignore  # for the outbound link; set by the actor itself


def _open_socket(kind: int, context: zmq.Context[Any] | None = None) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = (context or zmq.Context.instance()).socket(kind)
    socket.linger = 0
    socket.hwm = 0  # a send never blocks; the scheduler bounds what is in flight
    socket.reconnect_ivl = 10  # milliseconds
    return socket


class Sender:
    """`on_lost` is called from another thread, once, if a link to a gate fails."""

    def __init__(self, address: str | Gate, on_lost: OnLost = _ignore) -> None:
        self._socket = _open_socket(zmq.PUSH)
        if isinstance(address, Gate):
            dial(self._socket, address, on_lost)
        else:
            self._socket.connect(address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._shared: zmq.MessageTracker | None = None

    def send(self, message: object, payload: memoryview | None = None) -> None:
        """Queue a message. The payload must stay as it is until `release_payload` returns."""
        self._socket.send(self._encode(message), 0 if payload is None else _MORE)
        if payload is None:
            return
        if payload.nbytes < _SHARED_BYTES:
            self._socket.send(payload)
        else:
            self._shared = self._socket.send(payload, copy=False, track=True)

    def release_payload(self) -> None:
        if self._shared:
            self._shared.wait()
            self._shared = None

    def close(self) -> None:
        self._socket.close()


class Receiver[T]:
    def __init__(self, address: str | Gate, message_type: Any) -> None:
        self._guard = Guard(address) if isinstance(address, Gate) else None
        self._socket = _open_socket(zmq.PULL, self._guard.context if self._guard else None)
        self._socket.bind(address.local if isinstance(address, Gate) else address)
        if self._guard:
            self._guard.open(self._socket)
        self._decode: Callable[[bytes], T] = msgspec.msgpack.Decoder(message_type).decode

    def fileno(self) -> int:
        """Return a descriptor that signals a change, and then no more until `ready` is false."""
        return self._socket.fileno()

    def ready(self) -> bool:
        events: Any = self._socket.get(_EVENTS)
        return bool(events & _READABLE)

    def receive(self, *, spin: bool = False) -> T:
        """Wait for a message. With `spin`, poll for a while first, which saves a wake-up."""
        deadline = time.perf_counter() + _SPIN_SECONDS
        while spin and not self.ready() and time.perf_counter() < deadline:
            pass
        return self._decode(self._socket.recv())

    def receive_payload(self) -> memoryview:
        """Return the payload of the message just received, aligned and writable."""
        payload = self._socket.recv(copy=False).buffer
        # A short frame lies at any offset in ZeroMQ's read buffer.
        return memoryview(bytearray(payload)) if len(payload) < _SHARED_BYTES else payload

    def close(self) -> None:
        self._socket.close()
        if self._guard:
            self._guard.close()
