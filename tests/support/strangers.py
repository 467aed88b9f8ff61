"""A peer that tries a link of the test's own, written against ZeroMQ alone."""

import zmq
from zmq.utils.monitor import recv_monitor_message


def knock(endpoint, server_key=None, own_key=None, message=b"\xa8stranger"):
    """Connect and send, in the clear unless `server_key` is given. Return whether it was let in."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as peer:
        if server_key:
            own_key = own_key or zmq.curve_keypair()[1]
            peer.curve_secretkey, peer.curve_publickey = own_key, zmq.curve_public(own_key)
            peer.curve_serverkey = server_key
        peer.linger = 0
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with peer.get_monitor_socket(events) as monitor:
            peer.connect(f"tcp://{endpoint}")
            peer.send(message, zmq.NOBLOCK)
            assert monitor.poll(30_000), f"nothing listens on {endpoint}"
            admitted = recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        peer.linger = 30_000 if admitted else 0
    return admitted
