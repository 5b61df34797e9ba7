"""The stored fields that came after release 0.1.0. Once a line is released, it never changes."""

from typing import NamedTuple

from agent import workload
from agent.placement import records
from agent.policy.request import OperatorTuning, PodLevel, Request
from agent.policy.tuning import Frequency, Tuning
from agent.problem import Unmet
from agent.state.history import Entry
from agent.topology.costs import Site
from agent.workload import Size


class Added(NamedTuple):
    kind: type
    field: str
    default: object
    value: object
    stored: str  # the value, as JSON


_UNMET = (Unmet("why", "what", "how", True), Unmet("other", "thing"))
_UNMET_STORED = (
    '[{"reason":"why","message":"what","remedy":"how","needs_pinning":true},'
    '{"reason":"other","message":"thing"}]'
)

# By table, a row with every field set, and its JSON.
ADDED_ROWS = {
    "cpu_pool": (
        records.NamedPool((4, 2), True, Tuning(governor="powersave")),
        '{"cpu_order":[4,2],"widened":true,"tuning":{"governor":"powersave"}}',
    ),
}

ADDED = [
    Added(Tuning, "kernel_work", True, False, "false"),
    Added(Tuning, "exec_cpus", "any", "housekeeping", '"housekeeping"'),
    Added(Request, "gpu_nodes", 0, 12, "12"),
    Added(Request, "strict", False, True, "true"),
    Added(Request, "pod_level", None, PodLevel(3000, 64, 2), '{"millicpus":3000,"memory":64,"cpus":2}'),
    Added(workload.Size, "cpu_limit", 0, 4000, "4000"),
    Added(records.Placement, "pod_cpus", 0, 12, "12"),
    Added(records.Grant, "has_no_limit", False, True, "true"),
    Added(records.Grant, "needs_quota", False, True, "true"),
    Added(records.Grant, "crio_shared_cpus", 0, 3, "3"),
    Added(records.Grant, "gpus_by_hook", False, True, "true"),
    Added(records.Grant, "virtual", None, records.Virtual(True), '{"has_quota":true}'),
    Added(records.Grant, "overhead", 0, 250, "250"),
    Added(records.Grant, "unfollowed_resize", "", "why", '"why"'),
    Added(records.NodeState, "open_replies", {}, {"c1": records.PoolCpusets("f/3", "ff")}, '{"c1":"f/3 ff"}'),
    Added(Request, "kept_shared", "", "why", '"why"'),
    Added(Request, "cpu_pool", "", "batch", '"batch"'),
    Added(Request, "locality", "machine", "cache", '"cache"'),
    Added(records.Grant, "unit", 0, 240, "240"),
    Added(records.Grant, "widened", False, True, "true"),
    Added(records.RestartClaim, "pool_cpus", 0, 12, "12"),
    Added(Entry, "cpu_pool", "", "batch", '"batch"'),
    Added(Size, "capped", False, True, "true"),
    Added(Request, "unmet", (), _UNMET, _UNMET_STORED),
    Added(records.Why, "unmet", (), _UNMET, _UNMET_STORED),
    Added(
        records.Grant,
        "by_operator",
        OperatorTuning("", Frequency(0, 0)),
        OperatorTuning("performance", Frequency(1, 2)),
        '{"governor":"performance","frequency":{"least":1,"most":2}}',
    ),
    Added(Site, "source", "", "its spec", '"its spec"'),
    Added(Site, "hint", False, True, "true"),
]
