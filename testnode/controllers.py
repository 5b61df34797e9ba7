"""The real scheduler and controller manager, on the host, for the tests that need them."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from testnode import credentials
from testnode.commands import Ports
from testnode.host import NodeError
from testnode.image import Parts

# Not the one for nodes' lives: the guest renews its lease too rarely for that, and simulated nodes never do.
CONTROLLERS = [
    "daemonset-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "root-ca-certificate-publisher-controller",
]


class ControlPlane(Protocol):
    parts: Parts
    ports: Ports
    folder: Path


def kubeconfig(plane: ControlPlane) -> Path:
    """An administrator's."""
    path = plane.folder / "administrator.conf"
    if not path.exists():
        path.touch(0o600)
        path.write_text(credentials.kubeconfig(f"https://127.0.0.1:{plane.ports.api}", plane.parts.image))
    return path


@contextlib.contextmanager
def running(plane: ControlPlane) -> Iterator[None]:
    """Their logs are in the control plane's folder. They catch up with what is made while they start."""
    common = [f"--kubeconfig={kubeconfig(plane)}", "--leader-elect=false", "--secure-port=0"]
    programs = {
        "kube-scheduler": [],
        "kube-controller-manager": [
            f"--controllers={','.join(CONTROLLERS)}",
            f"--root-ca-file={plane.parts.image / 'tls.crt'}",
        ],
    }
    with contextlib.ExitStack() as stack:
        children = {}
        for name, options in programs.items():
            log = stack.enter_context((plane.folder / f"{name}.log").open("wb"))
            command = ["setpriv", "--pdeathsig", "KILL", plane.parts.kubernetes / name, *common, *options]
            children[name] = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(children[name].kill)
        yield
        for name, child in children.items():
            if child.poll() is not None:
                raise NodeError(f"{name} has exited:\n{(plane.folder / f'{name}.log').read_text()[-3000:]}")
