"""What runtimes and the kubelet mean by the names of cgroups. A path here starts at the root cgroup."""

import posixpath
import re


def expand(name: str) -> str:
    """The path for a cgroupfs path, a slice's name, or the systemd driver's SLICE:PREFIX:NAME."""
    if not name:
        return ""
    parent, *scope = name.split(":")
    if len(scope) == 2:
        unit = scope[1] if scope[1].endswith(".slice") else f"{scope[0]}-{scope[1]}.scope"
        return posixpath.join(expand(parent or "system.slice"), unit.removeprefix("-"))
    if name.endswith(".slice"):
        words = posixpath.basename(name).removesuffix(".slice").split("-")
        return "/" + "/".join(f"{'-'.join(words[: n + 1])}.slice" for n, word in enumerate(words) if word)
    return posixpath.normpath("/" + name.lstrip("/"))


def is_guaranteed(pod_cgroup: str) -> bool:
    """Only the path tells: Guaranteed pods sit right below kubepods, whatever root the kubelet was given."""
    return bool(re.search(r"[/-]kubepods[/-]pod[^/]*$", pod_cgroup))


def pod_uid(pod_cgroup: str) -> str:
    found = re.search(r"[/-]pod([0-9a-f_-]+)(\.slice)?$", pod_cgroup)
    return found[1].replace("_", "-") if found else ""


def lineage(path: str) -> list[str]:
    """From the root's child down to the cgroup itself."""
    parts = path.split("/")
    return ["/".join(parts[: depth + 1]) for depth in range(1, len(parts))]


def unit(path: str) -> str | None:
    """The systemd unit that owns a cgroup."""
    name = posixpath.basename(path)
    return name if name.endswith((".slice", ".scope")) else None
