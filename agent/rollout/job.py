"""What the chart asks of one node, and the labels that say how far the node is. No I/O.

deploy/chart/templates/_helpers.tpl writes the input, and chooses the nodes by the same labels.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agent.notify import selectors

APPLY, PREVIEW, REMOVE = "apply", "preview", "remove"

PREFIX = "rollout.bayplan/"
# On a node.
REVISION, PREVIEWED, OVERRIDE, GROUP = (
    PREFIX + name for name in ("revision", "preview", "override", "group.")
)
UNFINISHED = "unfinished"  # in place of a revision, while the host may be between two
UNINSTALL = "uninstall"  # the override that `helm uninstall` sets
STARTUP_TAINT = "not-installed.bayplan"
# On a pod.
FAILED = PREFIX + "failed"  # while a pod has it, the scheduler starts no other of the same rollout
FAILURE = PREFIX + "failure"  # the annotation with the reason

Labels = dict[str, str | None]  # for a merge patch, in which None removes one


class Job(NamedTuple):
    action: str
    folder: str  # on the host, for the releases
    revision: str = ""  # the common one, and those of the node's groups
    tables: Sequence[tuple[str, Mapping[str, Any]]] = ()  # the configuration's parts, each with its source
    doors: Sequence[str] = ()
    required: bool = False
    cluster_view: bool = False
    force: bool = False
    risk_gpus: bool = False
    own_pods: str = ""  # how the NAMESPACE/NAME of the chart's pods begins


class Result(NamedTuple):
    succeeded: bool
    summary: str
    details: Sequence[str] = ()
    as_before: bool = False  # after a failure: the host is known to be as it was


def for_node(spec: Mapping[str, Any], labels: Mapping[str, str], own_pods: str) -> Job:
    if spec["action"] == REMOVE:
        return Job(REMOVE, spec["hostFolder"])
    groups = _groups(spec, labels)
    tables = [("config", spec["config"]), *((f"group {each['name']}", each["config"]) for each in groups)]
    if spec["observe"]:
        tables.append(("observe", {"agent": {"mode": "observe"}}))
    return Job(
        spec["action"],
        spec["hostFolder"],
        revision="+".join([spec["revision"], *(f"{each['name']}.{each['revision']}" for each in groups)]),
        tables=tables,
        doors=spec["doors"],
        required=spec["required"],
        cluster_view=spec["clusterView"],
        force=spec["force"],
        risk_gpus=spec["riskGpus"],
        own_pods=own_pods,
    )


def labels_when_done(spec: Mapping[str, Any], labels: Mapping[str, str]) -> Labels:
    """With these the node no longer matches the DaemonSet, whose controller then deletes the pod."""
    if spec["action"] == PREVIEW:
        return {PREVIEWED: spec["revision"]}
    new: Labels = {key: None for key in labels if key in (REVISION, PREVIEWED) or key.startswith(GROUP)}
    if spec["action"] == REMOVE:
        return new | ({OVERRIDE: None} if labels.get(OVERRIDE) == UNINSTALL else {})
    new[REVISION] = spec["revision"]
    return new | {GROUP + each["name"]: each["revision"] for each in _groups(spec, labels)}


def _groups(spec: Mapping[str, Any], labels: Mapping[str, str]) -> list[Any]:
    return [group for group in spec["groups"] if selectors.matches(selectors.of_object(group), labels)]
