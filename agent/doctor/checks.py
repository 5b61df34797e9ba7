"""Findings about the kernel, the runtime and bayplan itself. No I/O."""

from collections.abc import Iterator

from agent.api import client
from agent.doctor import boot_advice, facts
from agent.doctor.facts import NodeFacts
from agent.doctor.findings import OK, PROBLEM, WARNING, Finding, from_message, short_list
from agent.doctor.snapshot import Snapshot
from agent.doors.installed_doors import NRI
from agent.engine.dry_run import Outcome
from agent.errors import counted
from agent.install.units import AGENT, RELAY
from agent.placement import operator_moves
from agent.placement.pools import Pools
from agent.policy.config import Config
from agent.policy.values import listed
from agent.problem import Reason
from agent.topology import cpulist
from agent.topology.machine import Machine
from agent.workload import version_numbers

_JOURNAL = "see `journalctl -u 'bayplan*'`"
_LONGEST_PLUGIN_TIMEOUT = 1.6  # 80 % of the runtime's default NRI timeout
_NRI_SINCE = {"containerd": (1, 7), "cri-o": (1, 26, 2)}


def _is_installed(node: NodeFacts) -> bool:
    return bool(node.doors) or any(unit.loaded for unit in node.units.values())


def kernel(node: NodeFacts, machine: Machine, config: Config) -> Iterator[Finding]:
    shape = f"{counted(machine.online.bit_count(), 'CPU')} on {counted(len(machine.nodes), 'NUMA node')}"
    yield Finding("kernel", OK, f"Linux {node.release}, {shape}" if node.release else shape)
    for warning in () if node.lists(Reason.MACHINE_UNCLEAR) else machine.warnings:
        yield from_message(
            "kernel", WARNING, warning, "check the firmware's tables, and that /sys is mounted"
        )
    wanted = "load-balancing" in config.tuning.allow or any(
        profile.settings.get("load_balancing") is False for profile in config.profiles.values()
    )
    has_partitions = version_numbers(node.release) >= (6, 7) if node.partitions is None else node.partitions
    if node.cgroups == 2 and wanted and not has_partitions:
        message = "the configuration lets pods turn load balancing off, but this kernel cannot, on cgroup v2"
        yield Finding("kernel", WARNING, message, "use Linux 6.7 or later, cgroup v1, or isolcpus=")


def boot(node: NodeFacts, snapshot: Snapshot, pools: Pools) -> Iterator[Finding]:
    if node.boot and boot_advice.is_wanted(snapshot.config, snapshot.ledger.grants.pinned.values()):
        yield from boot_advice.findings(node.boot, version_numbers(node.release), pools)


def cgroups(node: NodeFacts) -> Iterator[Finding]:
    if node.cgroups and node.cpusets:
        yield Finding("cgroups", OK, f"v{node.cgroups}, with cpusets")
    elif node.cgroups or node.real:
        remedy = "boot a kernel with CONFIG_CPUSETS and without cgroup_disable=cpuset, best with cgroup v2"
        yield Finding("cgroups", PROBLEM, "/sys/fs/cgroup has no cpuset controller", remedy)
    else:
        yield Finding("cgroups", OK, "none, as paths.host_root only describes a machine")


def runtime(node: NodeFacts, snapshot: Snapshot) -> Iterator[Finding]:
    found = snapshot.listing.runtime
    if snapshot.unreachable:
        # With Podman alone, there is no CRI.
        level = WARNING if node.doors and NRI not in node.doors and not snapshot.kubelet.running else PROBLEM
        message = f"no pod was checked: {snapshot.unreachable.partition('; ')[0]}"
        yield Finding(
            "runtime", level, message, "start containerd or CRI-O, with CRI on, or set paths.cri_socket"
        )
        return
    yield Finding("runtime", OK, f"{found.name} {found.version}")
    if snapshot.listing.unreadable:
        message = f"it shows no spec for {short_list(snapshot.listing.unreadable)}, so those were not checked"
        yield Finding("runtime", WARNING, message, "look at them with `crictl inspect`")
    if node.real and not snapshot.agent_finds_socket:
        message = f"it listens on {snapshot.cri_socket}, where the agent does not look"
        yield Finding("runtime", PROBLEM, message, f'set paths.cri_socket = "{snapshot.cri_socket}"')
    if node.doors and NRI not in node.doors:
        yield Finding("door", OK, f"set up for the {' and the '.join(sorted(node.doors))}")
    else:
        yield from _nri(node, snapshot)


def _nri(node: NodeFacts, snapshot: Snapshot) -> Iterator[Finding]:
    found, socket = snapshot.listing.runtime, snapshot.config.paths.nri_socket
    version = version_numbers(found.version)
    if version and version < _NRI_SINCE.get(found.name, ()):
        remedy = "use containerd 1.7 or CRI-O 1.26.2 or later, or run `bayplan install --door wrapper`"
        yield Finding("door", PROBLEM, f"{found.name} {found.version} has no usable NRI", remedy)
        return
    if not found.takes_rlimits:
        level = PROBLEM if snapshot.config.rlimits.default else WARNING
        remedy = "use containerd 1.7.7 or CRI-O 1.29 or later, or run `bayplan install --door wrapper`"
        yield Finding("door", level, f"{found.name} {found.version} ignores rlimits from NRI", remedy)
    if node.connected:
        yield Finding("door", OK, "NRI is on, and the relay is connected")
    elif not node.nri_listens:
        remedy = "`bayplan install` turns it on; if the runtime has it elsewhere, set paths.nri_socket"
        level = PROBLEM if _is_installed(node) else WARNING
        yield Finding("door", level, f"NRI is off: nothing listens on {socket}", remedy)
    elif _is_installed(node):
        message = "the relay is not connected, so new containers start without their settings"
        yield Finding("door", PROBLEM, message, f"run `systemctl restart {RELAY}`, and {_JOURNAL}")
    else:
        yield Finding("door", OK, "NRI is on")


def units(node: NodeFacts) -> Iterator[Finding]:
    if not _is_installed(node):
        if not node.connected:  # else it is `bayplan serve`
            yield Finding("units", WARNING, "bayplan is not installed", "run `bayplan install`")
        return
    needed = [*facts.SOCKETS]
    if NRI in node.doors or not node.doors:
        needed.append(RELAY)
    found = []
    for name, unit in node.units.items():
        if not unit.loaded and (name in needed or name == AGENT):
            found.append(Finding("units", PROBLEM, f"{name} is missing", "run `bayplan install`"))
        elif name in needed and (unit.state != "active" or not unit.enabled):
            message = (
                f"{name} is {unit.state}" if unit.state != "active" else f"{name} would not start at boot"
            )
            remedy = f"run `systemctl unmask {name}; systemctl enable --now {name}`, and {_JOURNAL}"
            found.append(Finding("units", PROBLEM, message, remedy))
    if node.units:
        yield from found or [Finding("units", OK, f"{listed(needed, 'and')} are active")]


def agent(node: NodeFacts, snapshot: Snapshot) -> Iterator[Finding]:
    if node.bypassed and not node.lists(Reason.BYPASS_ON):
        message = "the bypass is on, so containers start without their settings"
        yield Finding("agent", PROBLEM, message, "run `bayplan bypass off` once the agent works")
    if node.observing:
        yield Finding("agent", WARNING, "it only observes", "remove agent.mode to let it work")
    if node.agent_failure:
        level = PROBLEM if _is_installed(node) or node.connected else WARNING
        yield from_message("agent", level, node.agent_failure, _JOURNAL)
    if node.agent_problems is None:
        return
    problems = [client.as_problem(each) for each in node.agent_problems]
    if snapshot.config_error:  # the check of the configuration reports that one
        problems = [each for each in problems if each.reason != Reason.BAD_CONFIGURATION]
    for problem in problems:
        message = f"{problem.container}: {problem.message}" if problem.container else problem.message
        yield Finding("agent", PROBLEM, message, problem.remedy or _JOURNAL)
    if not problems:
        yield Finding("agent", OK, "it answers")
    known = snapshot.ledger.grants.rows
    unknown = [each.label for each in snapshot.listing.containers if each.running and each.id not in known]
    if unknown and snapshot.ledger.node_state.synchronized and not node.observing:
        message = f"it does not know of {short_list(unknown)}"
        yield Finding("agent", WARNING, message, "unless they have just ended, run `bayplan install` again")


def configuration(node: NodeFacts, snapshot: Snapshot, outcome: Outcome) -> Iterator[Finding]:
    if snapshot.config_error:
        found = from_message(
            "configuration", PROBLEM, snapshot.config_error, "correct it, and run `bayplan config check`"
        )
        instead = (
            "the last good one stays in force" if snapshot.last_good is not None else "the agent cannot start"
        )
        yield found._replace(remedy=f"{found.remedy}; until then {instead}")
    elif snapshot.pool_error:
        yield from_message("configuration", PROBLEM, snapshot.pool_error, "change the pool")
    else:
        yield Finding(
            "configuration",
            OK,
            f"{short_list(snapshot.texts)}: valid" if snapshot.texts else "none: the defaults",
        )
    for name, plugin in snapshot.config.plugins.items():
        if plugin.timeout_seconds <= _LONGEST_PLUGIN_TIMEOUT:
            continue
        message = f"if plugin {name} hangs, its timeout can get other containers refused"
        remedy = (
            f"keep plugins.{name}.timeout_seconds under 80 % of the runtime's NRI timeout, by default 2 s"
        )
        yield Finding("configuration", WARNING, message, remedy)
    for prediction in () if node.lists(Reason.PINNED_ON_RESERVED) else outcome.predictions:
        if prediction.grant and (taken := operator_moves.on_reserved(outcome.pools, prediction.grant)):
            pod = prediction.container.pod
            message = f"{prediction.container.label} holds the reserved {cpulist.named('CPU', taken)}"
            remedy = f"restart it, or run `bayplan repin {pod.namespace}/{pod.name}`"
            yield Finding("configuration", WARNING, message, remedy)
