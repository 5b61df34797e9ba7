"""A runtime's CRI socket for a fake cluster, and the commands run against it."""

import asyncio
import contextlib
import json
import threading

from grpclib import GRPCError, Status
from grpclib.server import Server

from agent.gen import nri_pb2 as nri
from agent.gen.rpc.runtime import v1


class Cri(v1.RuntimeServiceBase):
    def __init__(self, cluster):
        self.cluster = cluster
        self.release = "containerd", "v2.1.0"
        self.vanishing, self.specless = set(), set()

    async def version(self, _):
        return v1.VersionReply(*self.release)

    async def list_pod_sandbox(self, _):
        return v1.ListedSandboxes(
            [
                v1.ListedSandbox(
                    pod.id, v1.PodName(pod.name, pod.uid, pod.namespace), annotations=dict(pod.annotations)
                )
                for pod in self.cluster.pods.values()
            ]
        )

    async def pod_sandbox_status(self, _):
        return v1.SandboxReply()

    async def list_containers(self, _):
        return v1.ListedContainers(
            [
                v1.ListedContainer(
                    it.id, it.pod_id, v1.ContainerName(it.name), created_at=int(it.id[-15:], 16)
                )
                for it in self.cluster.containers.values()
            ]
        )

    async def container_status(self, message):
        if message.container_id in self.vanishing:
            raise GRPCError(Status.NOT_FOUND)
        it = self.cluster.containers[message.container_id]
        cpu = it.linux.resources.cpu
        resources = {
            "cpu": {"shares": cpu.shares.value, "quota": cpu.quota.value, "cpus": cpu.cpus, "mems": cpu.mems},
            "memory": {"limit": it.linux.resources.memory.limit.value},
        }
        spec = {
            "annotations": {"io.kubernetes.cri.container-type": "container"},
            "linux": {"cgroupsPath": it.linux.cgroups_path, "resources": resources},
        }
        state = v1.ContainerState.RUNNING if it.state == nri.Container.RUNNING else v1.ContainerState.EXITED
        info = {} if it.id in self.specless else {"info": json.dumps({"pid": 7, "runtimeSpec": spec})}
        return v1.ContainerReply(v1.ContainerStatus(state), info)


@contextlib.contextmanager
def serving(service, path):
    async def start():
        server = Server([service])
        await server.start(path=str(path))
        return server

    async def stop():
        server.close()
        await server.wait_closed()

    path.parent.mkdir(parents=True, exist_ok=True)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield service
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
