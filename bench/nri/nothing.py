"""An NRI plugin that answers everything with nothing: the floor under every figure."""

import socket
import sys

from agent.hooks.relay import ttrpc
from agent.hooks.relay.protobuf import field

with socket.socket(socket.AF_UNIX) as runtime:
    runtime.connect(sys.argv[1])
    request = field(1, "nri.pkg.api.v1alpha1.Runtime") + field(2, "RegisterPlugin")
    request += field(3, field(1, "nothing") + field(2, "50"))
    runtime.sendall(ttrpc.encode(ttrpc.RUNTIME_CHANNEL, 1, ttrpc.REQUEST, request))
    decoder = ttrpc.Decoder()
    while data := runtime.recv(1 << 16):
        for channel, stream, _, _ in decoder.feed(data):
            if channel == ttrpc.PLUGIN_CHANNEL:
                runtime.sendall(ttrpc.encode(channel, stream, ttrpc.RESPONSE, b""))
