"""The relay whose handover is a fixture. Release 0.1.0 ran these steps, so they are fixed."""

import os
import socket

from agent.hooks import protocol
from agent.hooks.relay.agent_queue import AgentQueue
from agent.hooks.relay.connections import RuntimeConnection, SessionRouter
from agent.hooks.relay.handover import Handover

NRI_SOCKET = "/var/run/nri/nri.sock"
CONFIGURATION = b"\x12\x0acontainerd\x1a\x052.1.0"
EVENT = b"\x0a\x04\x0a\x02p1"
BACKLOG = protocol.frame(protocol.REMOVE_POD, EVENT) + protocol.frame(
    protocol.CREATE | protocol.LET_THROUGH, EVENT
)
OFFERED = b"\x08\x04\x12\x02p1\x1a\x02c1"
UNANSWERED, ANSWER = b"a request that was read", b"a reply that may have been sent"
# How the relay ended: in order, or killed with a request unanswered, or killed while it answered.
ENDINGS = "left", "killed-reading", "killed-answering"


class Relay:
    """The parts that take part in a handover. It is its own systemd, too."""

    def __init__(self):
        self.stored, self.log = {}, []
        self.agent_queue = AgentQueue(lambda *_: (protocol.OK, b""), self.log.append)
        self.router = SessionRouter(self.agent_queue, self.log.append)
        self.handover = Handover(self, NRI_SOCKET, self.router, self.agent_queue, self.log.append)

    def store(self, name, *descriptors):
        self.stored[name] = descriptors

    def drop(self, name):
        self.log.append(f"dropped {name}")


def hand_over(ending):
    """The name in systemd's store, and the bytes of the replay log."""
    relay = Relay()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection = RuntimeConnection(ours, relay.router.resume(CONFIGURATION, OFFERED))
        relay.handover.store(connection, 100.5)
        if ending == "left":
            relay.agent_queue.inherit(CONFIGURATION, BACKLOG)
            relay.agent_queue.needs_sync = True
            relay.handover.write_exit_notes([connection], 200.25)
        else:
            connection.replay_log.after_read(UNANSWERED, 150.75)
        if ending == "killed-answering":
            connection.replay_log.before_send(bytearray(ANSWER), True)
    [(name, (_, replay_log))] = relay.stored.items()
    content = os.pread(replay_log, 2 << 20, 0)
    os.close(replay_log)
    return name, content
