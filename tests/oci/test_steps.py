"""The steps on the wire, which clients and agents of different versions share."""

import json
import marshal

from agent.hooks import protocol
from agent.hooks.protocol import OciStep
from tests.oci.helpers import in_pod

STEPS = {name: value for name, value in vars(OciStep).items() if name.isupper()}


def send(door, step):
    name, spec = in_pod("db", kind="sandbox")
    bundle = str(door.bundle(name, spec))
    request = {
        "step": step,
        "deadline": float("inf"),
        "id": name,
        "bundle": bundle,
        "spec": json.dumps(spec).encode(),
        "resources": b"{}",
        "state": json.dumps({"id": name, "bundle": bundle}).encode(),
    }
    return door.agent.handlers.handle(protocol.OCI, marshal.dumps(request))


def test_the_steps_keep_their_strings():
    assert STEPS == {
        "CREATE": "create",
        "CREATED": "created",
        "CREATE_FAILED": "failed",
        "UPDATE": "update",
        "UPDATED": "updated",
        "UPDATE_FAILED": "not updated",
        "DELETED": "deleted",
        "MISSED": "missed",
        "CREATE_HOOK": "hook",
        "POSTSTOP_HOOK": "poststop",
    }


def test_the_agent_handles_every_step_and_refuses_any_other(door):
    assert [step for step in STEPS.values() if send(door, step)[0] != protocol.OK] == []
    status, sentence = send(door, "paused")
    assert (status, b"knows no step 'paused'" in sentence) == (protocol.REFUSED, True)
