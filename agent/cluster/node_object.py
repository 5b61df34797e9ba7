"""This node's BayplanNode object, which is its row in `kubectl get bayplannodes`."""

from http import HTTPStatus
from importlib import metadata
from typing import Any

from agent.cluster import health, kube
from agent.gen.rpc.bayplan.cluster.v1 import Inventory

_VERSION = "cluster.bayplan/v1alpha1"
_OBJECTS = f"/apis/{_VERSION}/bayplannodes"
# A cluster need not have the definition, or the role.
_UNAVAILABLE = HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN


def status_of(inventory: Inventory | None, state: health.Health) -> dict[str, Any]:
    """Without an inventory, the configuration is left as the agent has last named it."""
    status: dict[str, Any] = {"version": _release()}
    if inventory is None:
        return status | {"problems": f"unknown: {state.reason}", "problemList": [state.message]}
    return status | {
        "configuration": ", ".join(inventory.configuration) or "defaults",
        "problems": health.by_reason(inventory.problems) or "none",
        "problemList": health.first_sentences(inventory.problems),
    }


def patch(api: kube.Api, node: Any, status: dict[str, Any]) -> None:
    """Merges these fields into the status, and creates the object if it is missing. Raises SetupError."""
    name = node["metadata"]["name"]
    with kube.ignoring(HTTPStatus.NOT_FOUND):
        api.call("PATCH", _path(node), {"status": status}, kube.MERGE)
        return
    new = {
        "apiVersion": _VERSION,
        "kind": "BayplanNode",
        "metadata": {"name": name, "ownerReferences": [kube.owner(node)]},
        "status": status,
    }
    with kube.ignoring(HTTPStatus.CONFLICT):  # the chart's pod writes the same object
        api.call("POST", _OBJECTS, new)
        return
    api.call("PATCH", _path(node), {"status": status}, kube.MERGE)


def update(api: kube.Api, node: Any, status: dict[str, Any]) -> None:
    """Writes only if a field differs."""
    with kube.ignoring(*_UNAVAILABLE):
        try:
            old = api.call("GET", _path(node)).get("status", {})
        except kube.ApiError as error:
            if not error.lacks_object:
                raise
            old = {}
        if any(old.get(field) != value for field, value in status.items()):
            patch(api, node, status)


def drop(api: kube.Api, node: Any) -> None:
    with kube.ignoring(*_UNAVAILABLE):
        api.call("DELETE", _path(node))


def _release() -> str:
    try:
        return metadata.version("bayplan")
    except metadata.PackageNotFoundError:  # the source was copied, and not installed
        return "unknown"


def _path(node: Any) -> str:
    return f"{_OBJECTS}/{node['metadata']['name']}"
