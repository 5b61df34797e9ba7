"""From Kubernetes objects to the pods that they would run, in the order of the input."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent.errors import counted
from agent.simulate import specs
from agent.simulate.fields import Field, Warn
from agent.simulate.pods import PodSpec

# The kubelet's default is 110. Each pinned container moves all shared ones, so the work grows as the square.
MAX_PODS = 1000

_REPLICATED = ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController")
KINDS = ("Pod", *_REPLICATED, "DaemonSet", "Job", "CronJob")
_SPELLINGS = {kind.lower(): kind for kind in (*KINDS, "RuntimeClass", "List")}


class Workload(NamedTuple):
    pods: list[PodSpec]
    skipped: dict[str, int]  # objects that run no pod, by kind
    warnings: list[str]


class _Object(NamedTuple):
    kind: str
    namespace: str
    name: str
    field: Field


def read(documents: Iterable[Field], namespace: str = "default") -> Workload:
    """`namespace` is for the objects that name none."""
    Field(namespace, "--namespace").name()
    skipped: Counter[str] = Counter()
    warnings: list[str] = []
    classes, with_pods = {}, []
    for kind, field in (found for document in documents for found in _objects(document)):
        if kind in KINDS:
            metadata = field.get("metadata")
            metadata.check_keys(("name", "generateName", "namespace"))
            given = metadata.get("namespace")
            with_pods.append(_Object(kind, given.name() if given.text() else namespace, _name(field), field))
        elif kind == "RuntimeClass":
            classes[field.get("metadata", "name").name()] = field
        else:
            skipped[kind] += 1
            if kind == "LimitRange":
                warnings.append(
                    f"{field.place}: a LimitRange is not applied; write its defaults into the pods"
                )

    pods: list[PodSpec] = []
    for each in _without_owned(with_pods):
        template, number = _template(each, warnings.append)
        pod = specs.read(template, each.namespace, classes, warnings.append)._replace(source=each.field.place)
        if len(pods) + number > MAX_PODS:
            raise each.field.error(
                f"{each.kind} makes it {counted(len(pods) + number, 'pod')}, but one node is simulated with "
                f"at most {MAX_PODS}; keep only that node's share"
            )
        if not number:
            skipped[each.kind] += 1
        first = each.field.get("spec", "ordinals", "start").count(0)
        names = (each.name if each.kind == "Pod" else f"{each.name}-{first + n}" for n in range(number))
        pods += (pod._replace(name=name) for name in names)
    return Workload(pods, dict(skipped), list(dict.fromkeys(warnings)))


def _objects(field: Field, implied: str = "") -> Iterator[tuple[str, Field]]:
    if field.value is None:
        return
    if isinstance(field.value, list):
        for item in field.items():
            yield from _objects(item)
        return
    if not isinstance(field.value, dict):
        raise field.error("is no Kubernetes object; give a manifest, such as a Pod or a Deployment")
    if not (kind := field.get("kind").text(implied)):
        raise field.get("kind").error("is missing; say what the object is, such as kind: Pod")
    if not re.fullmatch("[A-Za-z][-A-Za-z0-9]*", kind):
        raise field.get("kind").wrong("write one word in plain letters, such as Pod")
    if kind.endswith("List") and "items" in field.value:
        # The API server leaves the kind out of the items of a PodList.
        for item in field.get("items").items():
            yield from _objects(item, kind.removesuffix("List"))
        return
    group = field.get("apiVersion").text().rpartition("/")[0]
    if "." in group and not group.endswith(".k8s.io"):  # a custom resource may have any name
        yield f"{kind}.{group}", field
        return
    if kind not in _SPELLINGS.values():
        close = difflib.get_close_matches(kind.lower(), _SPELLINGS, 1, 0.85)
        if close:
            raise field.get("kind").wrong(f"did you mean {_SPELLINGS[close[0]]}?")
    yield kind, field


def _name(field: Field) -> str:
    name, prefix = field.get("metadata", "name"), field.get("metadata", "generateName")
    if prefix.text() and not name.text():
        name = prefix._replace(value=prefix.text().rstrip("-."))
    return name.name()


def _without_owned(objects: list[_Object]) -> Iterator[_Object]:
    """`kubectl get all` lists a Deployment, its ReplicaSet and their pods, which must count only once."""
    named: dict[tuple[str, ...], _Object] = {}
    for each in objects:
        name = each.field.get("metadata", "name")
        if not name.value:  # it has a generateName
            continue
        first = named.setdefault((each.kind, each.namespace, each.name), each)
        if first is not each:
            raise name.wrong(f"the {each.kind} at {first.field.place} has that name, so rename or drop one")
    for each in objects:
        owners = each.field.get("metadata", "ownerReferences").items()
        if not any((o.get("kind").text(), each.namespace, o.get("name").text()) in named for o in owners):
            yield each


def _template(each: _Object, warn: Warn) -> tuple[Field, int]:
    """What its pods are made from, and how many run at once."""
    field, spec = each.field, each.field.get("spec")
    if each.kind == "Pod":
        has_ended = field.get("status", "phase").text() in ("Succeeded", "Failed")
        return field, 0 if has_ended else 1
    field.check_keys(("metadata", "spec"), replicas="spec", template="spec")
    suspended = spec.get("suspend").flag()
    if each.kind == "CronJob":
        spec = spec.get("jobTemplate", "spec")
    spec.check_keys(("template", "replicas", "parallelism", "completions"), containers="template.spec")
    template = spec.get("template")
    inner = template.get("metadata", "annotations").entries()
    for key, entry in field.get("metadata", "annotations").entries().items():
        if specs.is_ours(key) and key not in inner:
            warn(f"{entry.place} does not reach the pods; move it to {template.path}.metadata.annotations")
    if each.kind in _REPLICATED:
        return template, spec.get("replicas").count(1)
    if each.kind == "DaemonSet":
        return template, 1
    at_once = 0 if suspended else spec.get("parallelism").count(1)
    return template, min(at_once, spec.get("completions").count(at_once))
