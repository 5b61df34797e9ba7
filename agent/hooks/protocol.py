"""The frames between a door and the agent, on bayplan.sock. The relay imports this, so it imports nothing.

A frame is the body's length (four bytes, big-endian), a kind (one byte) and the body. Every request gets one
reply, in order. A relay may be older than the agent that it talks to, so numbers are never reused.
"""

SOCKET = "bayplan.sock"
CONTROL_SOCKET = "control.sock"
FALLBACK = "fallback.json"  # the fallback file, in the run and the state directory
MISSED = "oci-missed"  # in the run directory: a line for each container that passed without the agent

# Requests. The events keep NRI's numbers, and their bodies are NRI's: pod = 1, container = 2, resources = 3.
RUN_POD = 1
STOP_POD = 2
REMOVE_POD = 3
CREATE = 4
POST_CREATE = 5
START = 6
POST_START = 7
UPDATE = 8
POST_UPDATE = 9
STOP = 10
REMOVE = 11
UPDATE_POD = 12  # with the pod alone
CONFIGURE = 16  # NRI's request; the first frame on every connection from the relay
SYNCHRONIZE = 17  # NRI's request, with its pieces joined
OCI = 18  # a request from the hook or the wrapper; it and its answer are dicts in marshal's format
CHECK = 19  # the periodic check; it has no body, and its answer is the lines to print
KIND = 0x1F

# Flags on a request's kind.
REPLAYED = 0x20  # an agent died with this request open; the runtime still waits for the reply
LET_THROUGH = 0x40  # the relay has answered the runtime with success; the reply goes nowhere
ALREADY_REFUSED = 0x80  # the relay has answered the runtime with an error; the reply goes nowhere

# Replies.
OK = 0  # the body is NRI's reply
REFUSED = 1  # the body is a sentence
NEED_SYNC = 2  # the agent does not know which containers exist, and has done nothing
BYE = 3  # unasked: the agent is exiting, and has not looked at any request that is still open

HEADER = 5
# A Synchronize of 2,500 containers has about 17 MiB.
LARGEST = 128 << 20
# An agent that computes for this many seconds without a pause is in a loop, however slow the node.
LONGEST_WORK = 300.0


class OciStep:
    """The values of "step" in an OCI request. Clients and agents of different versions rely on the strings.

    Every request also has the client's "deadline". The wrapper's have the container's "id", and the hook's
    have the "state" that the runtime gave it. This is no Enum, since a client has no time to import one.
    """

    # From the wrapper's `create`. The first two have the "bundle" and the "spec".
    CREATE = "create"  # the runtime has not run yet; the answer may have a new spec
    CREATED = "created"  # the cgroup exists, and can be tuned before the workload starts
    CREATE_FAILED = "failed"  # the spec cannot be written, the runtime has failed, or it was refused
    # From the wrapper's `update`.
    UPDATE = "update"  # the runtime has not run yet; the request has the "resources", the answer new ones
    UPDATED = "updated"  # the runtime has applied them
    UPDATE_FAILED = "not updated"  # the runtime has failed, and the container is as it was
    # From the wrapper's `delete`.
    DELETED = "deleted"  # the runtime has run, and may have failed
    # From the wrapper, when it has let a call through without the agent.
    MISSED = "missed"  # only wakes the agent, which then reads the file of missed containers
    # From the hook.
    CREATE_HOOK = "hook"  # createRuntime or prestart: the cgroup exists, and the spec can no longer change
    POSTSTOP_HOOK = "poststop"  # the container has ended


class ProtocolError(Exception):
    """The peer sent something that the protocol rules out. That connection has to be closed."""


def header(kind: int, length: int) -> bytes:
    return (length << 8 | kind).to_bytes(HEADER)


def frame(kind: int, body: bytes = b"") -> bytes:
    return header(kind, len(body)) + body


class Reader:
    """Bytes in, frames out."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= HEADER:
            length = int.from_bytes(buffer[:4])
            if length > LARGEST:
                raise ProtocolError(f"a frame of {length} bytes is above the limit of {LARGEST}")
            if len(buffer) < HEADER + length:
                break
            frames.append((buffer[4], bytes(memoryview(buffer)[HEADER : HEADER + length])))
            del buffer[: HEADER + length]
        return frames
