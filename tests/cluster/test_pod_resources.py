"""The socket's real process, between Google's gRPC on both sides and with messages encoded by hand."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from agent.cluster import overlay
from agent.gen.rpc import v1
from agent.gen.rpc.bayplan.cluster.v1 import Holding, Inventory
from tests.fakes.cluster import cpus, mems
from tests.fakes.runtime import encode, varint
from tests.fakes.served import BAYPLAN

SERVICE = "v1.PodResourcesLister"
NEWER = 99, "a field that bayplan has never heard of"
DEVICES = encode([(1, "example.org/gpu"), (2, "gpu0"), (3, encode([(1, b"")]))])
CLAIM = encode([(2, "claim"), (3, "default")])


def container(name, *ours):
    return encode([(1, name), *ours, (2, DEVICES), (5, CLAIM), NEWER])


def pod(namespace, *ours):
    return encode([(1, "db"), (2, namespace), (3, container("main", *ours)), (3, container("side")), NEWER])


def pods(*ours):
    return encode([(1, pod("default", *ours)), (1, pod("another")), NEWER])


def packed(numbers):
    return b"".join(map(varint, sorted(numbers)))


def block(size, node):
    return encode([(1, "memory"), (2, size), (3, encode([(1, encode([(1, node or None)]))]))])


def get(request, context):
    if request != encode([(1, "db"), (2, "default")]):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such pod")
    return encode([(1, pod("default")), NEWER])


@pytest.fixture
def kubelet(host):
    (folder := host.root / "var/lib/kubelet/pod-resources").mkdir(parents=True)
    methods = {
        "List": lambda *_: pods(),
        "Get": get,
        "GetAllocatableResources": lambda *_: encode([(1, DEVICES), NEWER]),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_insecure_port(f"unix:{folder}/kubelet.sock")
    server.start()
    yield server
    server.stop(None).wait()


class Activated:
    """It is started as systemd would, with a client waiting."""

    def __init__(self, host):
        host.configure("[agent]\nidle_seconds = 0.3")
        path = str(host.folder / "ours.sock")
        script = 'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=pod-resources exec "$@" 3<&0'
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            self.first = socket.socket(socket.AF_UNIX)
            self.first.connect(path)
            command = ["sh", "-c", script, "-", *BAYPLAN, "pod-resources", "--config", host.config]
            self.process = subprocess.Popen(command, stdin=listener)
        options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(f"unix:{path}", options)

    def call(self, method, request=b""):
        return self.channel.unary_unary(f"/{SERVICE}/{method}")(request, timeout=120, wait_for_ready=True)

    def failure(self, *arguments):
        with pytest.raises(grpc.RpcError) as failed:
            self.call(*arguments)
        return failed.value.code().name, failed.value.details()

    def hang_up(self):
        self.channel.close()
        self.first.close()


@pytest.fixture
def ours(host):
    activated = Activated(host)
    yield activated
    activated.hang_up()
    activated.process.kill()
    activated.process.wait()


def test_it_adds_to_the_kubelets_answers_and_leaves_when_idle(served, kubelet, ours):
    assert ours.call("List") == pods()
    pinned = served.run("db", 4)
    added = (3, packed(cpus(pinned))), (4, block(64 << 20, int(mems(pinned))))
    assert ours.call("List") == pods(*added)
    assert ours.call("Get", encode([(1, "db"), (2, "default")])) == encode(
        [(1, pod("default", *added)), NEWER]
    )
    memory = [(3, block(16 << 30, node)) for node in (0, 1)]
    expected = encode([(2, packed(range(2, 16))), *memory, (1, DEVICES), NEWER])
    assert ours.call("GetAllocatableResources") == expected
    assert ours.failure("Get", encode([(1, "absent")])) == ("NOT_FOUND", "no such pod")
    served.delete(pinned)
    assert ours.call("List") == pods()
    ours.hang_up()
    assert ours.process.wait(120) == 0


def test_half_an_answer_is_not_given(kubelet, ours):
    code, why = ours.failure("List")
    assert (code, why.split(" on ")[0]) == ("UNAVAILABLE", "the agent does not answer")
    kubelet.stop(None).wait()
    code, why = ours.failure("List")
    assert (code, why.split(" on ")[0]) == ("UNAVAILABLE", "the kubelet does not answer")


@pytest.mark.parametrize(("observing", "expected"), [(False, [2, 3]), (True, [9])])
def test_an_observer_passes_the_kubelets_own_cpus_on(observing, expected):
    inventory = Inventory(observing, pinnable="2-3", holdings=[Holding("default", "db", "main", "2-3")])
    listed, allocatable = v1.Pod("db", "default", [v1.Container("main", [9])]), v1.Allocatable([9])
    overlay.on_pods([listed], inventory)
    overlay.on_allocatable(allocatable, inventory)
    assert listed.containers[0].cpus == allocatable.cpus == expected
