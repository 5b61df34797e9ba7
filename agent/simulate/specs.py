"""Reads one pod's metadata and spec, with the API server's defaults and those of its checks that matter."""

from collections.abc import Mapping

from agent.hooks import resource_requests
from agent.policy import annotations, device_hints, quantities, values
from agent.simulate import pods
from agent.simulate.fields import Field, Warn
from agent.simulate.pods import CPU, HUGE_PAGES, MEMORY, ContainerSpec, PodSpec, Resources
from agent.topology import machine

_ROLES = {"initContainers": pods.INIT, "containers": pods.APP, "ephemeralContainers": pods.EPHEMERAL}
_UNDER_RESOURCES = dict.fromkeys(("limits", "requests"), "resources")
_UNDER_METADATA = dict.fromkeys(("annotations", "labels"), "metadata")


def read(template: Field, namespace: str, classes: Mapping[str, Field], warn: Warn) -> PodSpec:
    """`template` is a Pod or a controller's template, and `classes` the RuntimeClasses. It gets no name."""
    metadata, spec = template.get("metadata"), template.get("spec")
    template.check_keys(("metadata", "spec"), **_UNDER_METADATA, containers="spec", initContainers="spec")
    metadata.check_keys(("name", "namespace", "annotations", "labels"))
    spec.check_keys((*_ROLES, "resources", "overhead", "runtimeClassName"), **_UNDER_METADATA)
    containers = _containers(spec, warn)
    _check_container_names(metadata.get("annotations"), [container.name for container in containers], warn)

    handler, overhead = spec.get("runtimeClassName").text(), spec.get("overhead")
    if runtime_class := classes.get(handler):
        handler = runtime_class.get("handler").name()
        overhead = overhead if overhead.value else runtime_class.get("overhead", "podFixed")
    return PodSpec(
        namespace=namespace,
        name="",
        source="",
        containers=containers,
        annotations=_texts(metadata.get("annotations")),
        labels=_texts(metadata.get("labels")),
        runtime_handler=handler,
        overhead=_amounts(overhead, warn),
        resources=_resources(spec.get("resources"), warn),
    ).defaulted()


def _texts(field: Field) -> dict[str, str]:
    return {key.encode(errors="replace").decode(): entry.text() for key, entry in field.entries().items()}


def _containers(spec: Field, warn: Warn) -> tuple[ContainerSpec, ...]:
    if not spec.get("containers").items():
        raise spec.get("containers").error("is missing or empty; list the pod's containers there")
    found: dict[str, ContainerSpec] = {}
    for field, role in ((item, role) for key, role in _ROLES.items() for item in spec.get(key).items()):
        field.check_keys(("name", "resources", "restartPolicy"), **_UNDER_RESOURCES)
        if (name := field.get("name").name()) in found:
            raise field.get("name").wrong("another container of the pod has that name, so rename one")
        policy = field.get("restartPolicy")
        if policy.text() not in ("", "Always", "Never", "OnFailure"):
            raise policy.wrong("use Always for a sidecar, or leave it out")
        if role == pods.INIT and policy.text() == "Always":
            role = pods.SIDECAR
        requests, limits = _resources(field.get("resources"), warn)
        if role == pods.EPHEMERAL and (requests or limits):
            raise field.get("resources").error("is not allowed in an ephemeral container; remove it")
        found[name] = ContainerSpec(name, role, Resources({**limits, **requests}, limits), _variables(field))
    return tuple(found.values())


def _variables(container: Field) -> tuple[str, ...]:
    """Only those with a literal value, since the others come from objects that are not at hand."""
    pairs = ((each.get("name").text(), each.get("value")) for each in container.get("env").items())
    return tuple(f"{name}={value.text()}" for name, value in pairs if name.startswith(device_hints.VARIABLES))


def _resources(field: Field, warn: Warn) -> Resources:
    for key, entry in field.entries().items():
        if key not in ("requests", "limits", "claims"):
            raise entry.error("is not a known field; put amounts under requests or limits")
    requests, limits = _amounts(field.get("requests"), warn), _amounts(field.get("limits"), warn)
    for name, request in requests.items():
        entry, limit = field.get("requests", name), limits.get(name)
        if name.startswith(HUGE_PAGES) and request != limit:
            raise entry.error("has no equal limit, which huge pages need; put the same under limits")
        if limit is not None and request > limit:
            shown = quantities.show(limit, binary=name != CPU)
            raise entry.error(f"is above its limit of {shown}; lower it or raise the limit")
    return Resources(requests, limits)


def _amounts(field: Field, warn: Warn) -> dict[str, int]:
    amounts = {}
    for name, entry in field.entries().items():
        if "/" not in name and name not in (CPU, MEMORY, "ephemeral-storage") and not page_bytes(name):
            raise entry.error("is no known resource; use cpu, memory, hugepages-2Mi or DOMAIN/NAME")
        try:
            # A key without a value is a zero to Kubernetes, and not a key that is left out.
            text = str(entry.value) if isinstance(entry.value, str | int | float) else ""
            amounts[name] = 0 if entry.value is None else quantities.parse(text)
        except ValueError as error:
            raise entry.wrong(str(error)) from None
        if name == MEMORY and text.endswith("m") and 0 < amounts[name] < 1000 << 20:
            warn(f"{entry.place} is in thousandths of a byte; did you mean {text[:-1]}Mi?")
        elif entry.value is None:
            warn(f"{entry.place} is empty, which Kubernetes takes as zero; give an amount or remove it")
        elif "/" in name and resource_requests.MARK not in name:
            warn(f"{name} comes from the kubelet, so the placement does not allow for where it is")
    return amounts


def page_bytes(resource: str) -> int:
    """Zero for a resource that is not huge pages."""
    try:
        size = quantities.parse(resource.removeprefix(HUGE_PAGES)) if resource.startswith(HUGE_PAGES) else 0
    except ValueError:
        return 0
    return 0 if size % (1000 << 10) else size // 1000


def memory_kind(resource: str) -> str:
    """The machine model's name for a resource that is memory, else nothing."""
    if size := page_bytes(resource):
        return machine.huge_pages(size)
    return machine.RAM if resource == MEMORY else ""


def is_ours(key: str) -> bool:
    return bool(annotations.relevant([key]))


def _check_container_names(field: Field, names: list[str], warn: Warn) -> None:
    """The agent sees one container at a time, so only here can a wrong name be noticed."""
    for key, entry in field.entries().items():
        _, container_scoped, name = key.lower().partition("/container.")
        if container_scoped and is_ours(key) and name not in names:
            warn(f"{entry.place} names no container of the pod; use {values.listed(names)}")
