"""Runs on the test node: offers four devices of RESOURCE to the kubelet, each as a VARIABLE or a CDI_NAME."""

import asyncio
import sys

from grpclib.client import Channel
from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase
from grpclib.server import Server

FOLDER, SOCKET = "/var/lib/kubelet/device-plugins", "stand-in.sock"


def field(number, value):
    """Of fewer than 128 bytes."""
    data = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(data)]) + data


class Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, _):
        return message

    def decode(self, data, _):
        return data


class Plugin:
    def __init__(self, variable, cdi_name):
        name, _, value = variable.partition("=")
        given = field(1, field(1, name) + field(2, value)) if variable else field(5, field(1, cdi_name))
        devices = b"".join(field(1, field(1, f"device{each}") + field(2, "Healthy")) for each in range(4))
        self._replies = {"GetDevicePluginOptions": b"", "ListAndWatch": devices, "Allocate": field(1, given)}

    def __mapping__(self):
        return {f"/v1beta1.DevicePlugin/{method}": self._handler(method) for method in self._replies}

    def _handler(self, method):
        async def answer(stream):
            await stream.recv_message()
            await stream.send_message(self._replies[method])
            if method == "ListAndWatch":
                await asyncio.Future()

        return Handler(answer, Cardinality.UNARY_STREAM, bytes, bytes)


async def main(resource, variable, cdi_name):
    server = Server([Plugin(variable, cdi_name)], codec=Bytes())
    await server.start(path=f"{FOLDER}/{SOCKET}")
    async with Channel(path=f"{FOLDER}/kubelet.sock", codec=Bytes()) as channel:
        call = channel.request("/v1beta1.Registration/Register", Cardinality.UNARY_UNARY, bytes, bytes)
        async with call as stream:
            await stream.send_message(field(1, "v1beta1") + field(2, SOCKET) + field(3, resource), end=True)
            await stream.recv_message()
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
