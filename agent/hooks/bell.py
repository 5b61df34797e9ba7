"""A datagram that wakes the relay. The relay imports this, so it imports only modules in C."""

import _socket

SOCKET = "relay.sock"  # in the run directory

LOOK = b"!"  # at the bypass switch
SYNCHRONIZE = b"s"


def ring(run_dir: str, word: bytes) -> bool:
    """Whether a relay was there to hear it."""
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
    try:
        return bool(sender.sendto(word, f"{run_dir}/{SOCKET}"))
    except OSError:
        return False
    finally:
        sender.close()
