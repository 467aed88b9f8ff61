"""Links between nodes: TCP under CurveZMQ, which encrypts and admits only holders of one key."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from stages.errors import StrataError

SILENCE_SECONDS = 8  # for which the other node's kernel may acknowledge nothing
CONNECT_SECONDS = 20


class LinkError(StrataError):
    """A link between nodes could not be made, or broke and may have lost a window."""


OnLost = Callable[[LinkError], None]


@dataclass(frozen=True)
class Gate:
    """A receiver that has a sender on another node. Those on its own node use `local`."""

    local: str
    host: str
    port: int
    key: bytes = field(repr=False)  # from `new_key`; both ends prove that they hold it

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def new_key() -> bytes:
    return zmq.curve_keypair()[1]


def _use_key(socket: zmq.Socket[bytes], gate: Gate) -> None:
    socket.ipv6 = ":" in gate.host
    socket.curve_secretkey, socket.curve_publickey = gate.key, zmq.curve_public(gate.key)


class Guard:
    """Checks the key of each peer. A ZeroMQ context has one such check, so this has its own."""

    def __init__(self, gate: Gate) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        self._gate = gate
        self.context: zmq.Context[Any] = zmq.Context()
        self._authenticator = ThreadAuthenticator(self.context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()

    def open(self, socket: zmq.Socket[bytes]) -> None:
        """What the socket has bound before stays as it was, and asks for no key."""
        _use_key(socket, self._gate)
        socket.curve_server = True
        try:
            socket.bind(f"tcp://{self._gate.endpoint}")
        except zmq.ZMQError as error:
            raise LinkError(f"cannot listen on {self._gate.endpoint}: {error.strerror}") from None

    def callback(self, _domain: str, public_key: bytes) -> bool:
        """The name is the one that pyzmq calls."""
        return public_key == zmq.curve_public(self._gate.key)

    def close(self) -> None:
        self._authenticator.stop()
        self.context.term()


def dial(socket: zmq.Socket[bytes], gate: Gate, on_lost: OnLost) -> None:
    _use_key(socket, gate)
    socket.curve_serverkey = zmq.curve_public(gate.key)
    # TCP's own probes, because ZeroMQ's heartbeats would wait behind a long payload.
    socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
    socket.tcp_maxrt = SILENCE_SECONDS * 1000
    # The default name holds a descriptor's number, which a closing socket may still go by.
    monitor = socket.get_monitor_socket(addr=f"inproc://monitor-{uuid.uuid4()}")

    def watch() -> None:
        with monitor:
            if cause := _await_loss(monitor):
                on_lost(LinkError(f"its link to {gate.endpoint} {cause}"))
                # An event with no reader would block every socket of the process.
                while recv_monitor_message(monitor)["event"] != zmq.EVENT_MONITOR_STOPPED:
                    pass

    threading.Thread(target=watch, name="link", daemon=True).start()
    socket.connect(f"tcp://{gate.endpoint}")


def _await_loss(monitor: zmq.Socket[bytes]) -> str | None:
    """Return None if the socket is closed first."""
    deadline, is_up = time.monotonic() + CONNECT_SECONDS, False
    while is_up or time.monotonic() < deadline:
        if not monitor.poll(None if is_up else 100):
            continue
        event = recv_monitor_message(monitor)["event"]
        if event == zmq.EVENT_MONITOR_STOPPED:
            return None
        if event == zmq.EVENT_DISCONNECTED and is_up:
            return "broke: the network or that node is down"
        is_up = is_up or event == zmq.EVENT_HANDSHAKE_SUCCEEDED
    return f"did not open in {CONNECT_SECONDS} s; a firewall may be in the way"
