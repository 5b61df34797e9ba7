"""The two encodings of an adjustment, and what a door does with a part that it does not know."""

import copy

import pytest

from agent import adjustment
from agent.adjustment import Adjustment, BindMount, MemoryPolicy
from agent.errors import Refusal
from agent.gen import nri_pb2 as nri
from agent.policy.devices import Device

FULL = Adjustment(
    cpus=0b1100,
    mems=0b1,
    quota=-1,
    cgroup_keys={"memory.high": "4096"},
    rlimits={"memlock": (1, 2)},
    devices=(Device("/dev/fuse", "c", 10, 229),),
    variables={"SEAT": "1"},
    own_variables={"BAYPLAN_POOL": "exclusive"},
    mounts=(BindMount("/opt/lib", "/lib/vendor", ("bind", "ro")),),
    placement_mount=BindMount("/run/x", "/.bayplan", ("bind", "ro")),
)


def in_nri(given):
    message = nri.Adjustment()
    adjustment.to_nri(given, message)
    return message


def in_spec(given, spec=None):
    spec = copy.deepcopy(spec or {})
    adjustment.to_spec(given, spec)
    return spec


@pytest.mark.parametrize("encoded", [in_nri, in_spec])
@pytest.mark.parametrize("part", FULL.parts())
def test_each_part_shows_in_each_encoding(encoded, part):
    without = FULL._replace(**{part: Adjustment._field_defaults[part]})
    assert encoded(without) != encoded(FULL)


def test_both_encodings_list_variables_and_mounts_in_the_same_order():
    message, spec = in_nri(FULL), in_spec(FULL)
    variables = [f"{each.name}={each.value}" for each in message.variables]
    assert variables == spec["process"]["env"] == ["SEAT=1", "BAYPLAN_POOL=exclusive"]
    destinations = [each.destination for each in message.mounts]
    assert destinations == [each["destination"] for each in spec["mounts"]] == ["/lib/vendor", "/.bayplan"]


def test_an_empty_adjustment_is_no_bytes():
    assert in_nri(Adjustment()).SerializeToString() == b""


def test_a_spec_that_is_edited_twice_is_the_same():
    once = in_spec(FULL, {"process": {"env": ["SEAT=0", "PATH=/bin"], "rlimits": None}})
    assert in_spec(FULL, once) == once
    assert once["process"]["env"] == ["PATH=/bin", "SEAT=1", "BAYPLAN_POOL=exclusive"]


class WithNewPart(Adjustment):
    made_up = 7

    def parts(self):
        return [*super().parts(), "made_up"]


@pytest.mark.parametrize(("encoded", "door"), [(in_nri, "NRI"), (in_spec, "bayplan-runtime")])
def test_a_part_that_an_encoder_does_not_know_is_refused(encoded, door):
    with pytest.raises(Refusal, match=f"{door} cannot set its made up"):
        encoded(WithNewPart(cpus=1))


def test_only_nri_carries_a_memory_policy():
    given = Adjustment(memory_policy=MemoryPolicy("preferred", 0b11))
    assert in_nri(given).linux.memory_policy.mode == nri.MemoryPolicy.PREFERRED_MANY
    with pytest.raises(Refusal, match="cannot set its memory policy; remove that setting, or use NRI"):
        in_spec(given)
