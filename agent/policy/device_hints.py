"""Reads the names of a container's devices from its variables, mounts and annotations.

A pod's author can write all of these. So they are bounded, and only names of a known form get through.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from agent.workload import NVIDIA_MOUNTS, NVIDIA_VARIABLE, DeviceHint

GPU, PCI, CDI = "gpu", "pci", "cdi"
# The SR-IOV device plugin sets one such variable for each resource, and one that ends in _INFO with JSON.
PCI_VARIABLES = "PCIDEVICE_"
VARIABLES = NVIDIA_VARIABLE, PCI_VARIABLES  # how the names of all that are read begin
CDI_ANNOTATIONS = "cdi.k8s.io/"
MOST = 64  # of the variables, of the mounts and of the annotations, and of the names in each of the three

_PCI_VARIABLE = rf"{PCI_VARIABLES}[\w-]{{1,128}}"
_PCI_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_CDI_NAME = r"[\w.-]{1,128}/[\w.-]{1,64}=[\w.:-]{1,256}"
# An index or a UUID, also as the first part of a MIG instance's name. MIG-UUID does not name its GPU.
_GPU_NAME = r"([0-9]{1,3})(?::[0-9]{1,3})?|(?:MIG-)?(GPU-[0-9a-fA-F-]{1,36})(?:/[0-9]{1,3}/[0-9]{1,3})?"
# With one of these in the list, NVIDIA's runtime ignores the rest. CUDA's images set `all` by themselves.
_NO_CERTAIN_GPU = {"all", "none", "void"}


def read(
    variables: Iterable[str] = (),
    mount_points: Iterable[str] = (),
    annotations: Iterable[tuple[str, str]] = (),
    cdi_names: Iterable[str] = (),
) -> tuple[DeviceHint, ...]:
    """`variables` are NAME=VALUE. `cdi_names` are those that the runtime itself reports."""
    wanted = (each for each in variables if each.startswith(VARIABLES))
    values = dict(each.partition("=")[::2] for each in islice(wanted, 2 * MOST))
    annotated = islice((value for key, value in annotations if key.startswith(CDI_ANNOTATIONS)), MOST)
    names = [*islice(cdi_names, MOST), *(name for value in annotated for name in _items(value))]
    cdi = (DeviceHint(CDI, name, f"CDI device {name}") for name in names if _is_cdi(name))
    gpus = _gpus(values.pop(NVIDIA_VARIABLE, ""), mount_points)
    return tuple(hint for hints in (cdi, gpus, _functions(values)) for hint in islice(hints, MOST))


def gpu_of(name: str) -> str:
    """The index or UUID in one of NVIDIA's names for a GPU or a MIG instance. Empty if there is none."""
    match = re.fullmatch(_GPU_NAME, name)
    return match[1] or match[2] if match else ""


def _items(value: str) -> list[str]:
    return [item.strip() for item in value.split(",", MOST)[:MOST]]


def _is_cdi(name: str) -> bool:
    return bool(re.fullmatch(_CDI_NAME, name, re.ASCII)) and not name.endswith("=all")


def _gpus(visible: str, mount_points: Iterable[str]) -> Iterator[DeviceHint]:
    """As for NVIDIA's runtime, the variable counts only if there are no mounts."""
    folder = f"{NVIDIA_MOUNTS}/"
    paths = (path.removeprefix(folder) for path in mount_points if path.startswith(folder))
    mounted = list(islice((path for path in paths if not path.startswith("imex/")), MOST))
    names = mounted or _items(visible)
    if _NO_CERTAIN_GPU.intersection(names):
        return
    for name in names:
        source = f"the mount {folder}{name}" if mounted else f"{NVIDIA_VARIABLE}={name}"
        cdi_name = re.sub(r"^cdi/([^/]+/[^/=]+)[/=]", r"\1=", name)  # a mount is cdi/VENDOR/CLASS/NAME
        if gpu := gpu_of(name):
            yield DeviceHint(GPU, gpu, source)
        elif _is_cdi(cdi_name):
            yield DeviceHint(CDI, cdi_name, source)


def _functions(values: dict[str, str]) -> Iterator[DeviceHint]:
    for name, value in values.items():
        for address in _items(value) if re.fullmatch(_PCI_VARIABLE, name, re.ASCII) else ():
            if re.fullmatch(_PCI_ADDRESS, address):
                yield DeviceHint(PCI, address, name)
