"""The command lines of the three programs that make up a running node."""

import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from testnode import host
from testnode.credentials import API_IN_GUEST, SERVICES
from testnode.flavours import Flavour
from testnode.image import Parts

SOCKETS = 2
MEMORY_PER_SOCKET_MIB = 3072
KERNEL_ARGUMENTS = (
    "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet reboot=acpi net.ifnames=0 "
    "hugepagesz=2M hugepages=0:0,1:64 "
    # These cost a great deal under emulation, or mistake a descheduled virtual CPU for a fault.
    "mitigations=off init_on_alloc=0 audit=0 apparmor=0 cryptomgr.notests "
    "nowatchdog no_timer_check tsc=reliable"
)


@dataclass(frozen=True)
class Ports:
    ssh: int
    kubelet: int
    api: int
    etcd: int
    etcd_peer: int


def etcd(parts: Parts, ports: Ports) -> list[str]:
    return [
        str(parts.kubernetes / "etcd"),
        "--data-dir=etcd",
        f"--listen-client-urls=http://127.0.0.1:{ports.etcd}",
        f"--advertise-client-urls=http://127.0.0.1:{ports.etcd}",
        f"--listen-peer-urls=http://127.0.0.1:{ports.etcd_peer}",
        f"--initial-advertise-peer-urls=http://127.0.0.1:{ports.etcd_peer}",
        f"--initial-cluster=default=http://127.0.0.1:{ports.etcd_peer}",
        "--unsafe-no-fsync",
    ]


def api_server(parts: Parts, ports: Ports) -> list[str]:
    certificate, key = parts.image / "tls.crt", parts.image / "tls.key"
    return [
        str(parts.kubernetes / "kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{ports.etcd}",
        "--bind-address=127.0.0.1",
        f"--secure-port={ports.api}",
        f"--advertise-address={API_IN_GUEST}",
        "--endpoint-reconciler-type=none",
        f"--service-cluster-ip-range={SERVICES}",
        "--anonymous-auth=false",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction",
        "--allow-privileged",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--client-ca-file={certificate}",
        f"--kubelet-certificate-authority={certificate}",
        f"--kubelet-client-certificate={certificate}",
        f"--kubelet-client-key={key}",
        "--kubelet-preferred-address-types=Hostname",
        "--kubelet-timeout=60s",
        "--service-account-issuer=testnode",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        # Both rely on a controller manager, and only some tests run one.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        "--enable-priority-and-fairness=false",
    ]


def _bare_qemu(parts: Parts) -> list[str]:
    return [
        *("env", f"QEMU_MODULE_DIR={parts.qemu}/usr/lib/x86_64-linux-gnu/qemu"),
        *host.foreign(parts.qemu, "usr/bin/qemu-system-x86_64"),
        *("-L", f"{parts.qemu}/usr/share/qemu", "-L", f"{parts.qemu}/usr/share/seabios"),
        *("-nodefaults", "-no-user-config", "-display", "none", "-machine", "q35,sata=off,smbus=off"),
        *("-kernel", str(parts.image / "vmlinuz")),
    ]


def _accelerator(parts: Parts) -> list[str]:
    """Choose KVM only if a kernel gets as far as its root disk there: /dev/kvm alone proves nothing."""
    extension = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    if extension and Path("/dev/kvm").exists():
        # On AMD the guest sees no SMT without topoext.
        kvm = ["-accel", "kvm", "-cpu", "host,topoext=on" if extension[0] == "svm" else "host"]
        probe = ["-m", "512", "-serial", "stdio", "-no-reboot", "-append", "console=ttyS0 quiet panic=-1"]
        try:
            if "Unable to mount root" in host.run(*_bare_qemu(parts), *kvm, *probe, timeout=15):
                return kvm
        except (host.NodeError, subprocess.TimeoutExpired):
            pass
    # A model without AVX and fast string moves, which QEMU emulates slowly.
    return ["-accel", "tcg,thread=multi", "-cpu", "Westmere"]


def _option(value: object) -> str:
    return str(value).replace(",", ",,")


def _far_devices() -> list[str]:
    """A disk, /dev/vda, and a NIC, eth1, behind a PCIe root of the second NUMA node."""
    devices = [
        "pxb-pcie,id=far,bus_nr=128,numa_node=1",
        "pcie-root-port,id=far0,bus=far,chassis=1",
        "pcie-root-port,id=far1,bus=far,chassis=2",
        "virtio-blk-pci,bus=far0,drive=empty,num-queues=1",
        "virtio-net-pci,bus=far1,netdev=nowhere,romfile=",
    ]
    return [
        *("-blockdev", "null-co,node-name=empty,size=1048576,read-zeroes=on"),
        *("-netdev", "user,id=nowhere,restrict=on,ipv6=off"),
        *(word for device in devices for word in ("-device", device)),
    ]


def qemu(parts: Parts, ports: Ports, flavour: Flavour) -> list[str]:
    numa = []
    for socket in range(SOCKETS):
        numa += ["-object", f"memory-backend-ram,id=ram{socket},size={MEMORY_PER_SOCKET_MIB}M"]
        numa += ["-numa", f"node,nodeid={socket},memdev=ram{socket}"]
        numa += ["-numa", f"cpu,node-id={socket},socket-id={socket}"]
    # A guestfwd to an address carries one connection in all; a command is started for each.
    to_api = shlex.join([str(parts.debian / "usr/bin/busybox"), "nc", "127.0.0.1", str(ports.api)])
    network = [
        "user,id=net,restrict=on,ipv6=off",
        f"hostfwd=tcp:127.0.0.1:{ports.ssh}-:22",
        f"hostfwd=tcp:127.0.0.1:{ports.kubelet}-:{ports.kubelet}",
        f"guestfwd=tcp:{API_IN_GUEST}:443-cmd:{_option(to_api)}",
    ]
    arguments = f"{KERNEL_ARGUMENTS} {flavour.kernel_arguments} systemd.setenv=KUBELET_PORT={ports.kubelet}"
    return [
        *_bare_qemu(parts),
        *_accelerator(parts),
        *("-smp", f"sockets={SOCKETS},cores=4,threads=2", "-m", str(SOCKETS * MEMORY_PER_SOCKET_MIB), *numa),
        *("-append", arguments),
        *("-drive", f"id=disk,if=none,format=raw,snapshot=on,file={_option(parts.image / 'disk')}"),
        *("-device", "nvme,drive=disk,serial=testnode,max_ioqpairs=2"),
        *("-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=net,romfile="),
        *_far_devices(),
        *("-chardev", "file,id=console,path=console.log,append=on", "-serial", "chardev:console"),
        *("-qmp", "unix:monitor,server=on,wait=off"),
    ]
