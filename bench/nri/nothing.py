"""An NRI plugin that answers everything with nothing: the floor under every figure."""

import socket
import sys

from agent.hooks.nri import framing
from agent.hooks.nri.wire import field

with socket.socket(socket.AF_UNIX) as runtime:
    runtime.connect(sys.argv[1])
    request = field(1, "nri.pkg.api.v1alpha1.Runtime") + field(2, "RegisterPlugin")
    request += field(3, field(1, "nothing") + field(2, "50"))
    runtime.sendall(framing.encode(framing.RUNTIME_LANE, 1, framing.REQUEST, request))
    decoder = framing.Decoder()
    while data := runtime.recv(1 << 16):
        for lane, stream, _, _ in decoder.feed(data):
            if lane == framing.PLUGIN_LANE:
                runtime.sendall(framing.encode(lane, stream, framing.RESPONSE, b""))
