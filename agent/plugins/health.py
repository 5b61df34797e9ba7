"""Lists what is wrong with the plugins, as problems.

Waiting for a plugin here would hold up containers. So these give what was last seen, and have the plugins
checked in the background for the next time.
"""

import os
from collections import Counter

from agent.errors import counted
from agent.plugins.manager import PluginManager
from agent.problem import Problem, Reason

_SEE_LOG = "see the plugin's log"


def unhealthy(manager: PluginManager) -> list[Problem]:
    """One for each required plugin that containers cannot count on."""
    required = [name for name, rules in manager.environment.config.plugins.items() if rules.required]
    return _faults(manager, required)


def problems(manager: PluginManager) -> list[Problem]:
    """Those of `unhealthy`, the same of other plugins, unhealthy devices, and releases that are stuck."""
    unreleased = Counter(lease.plugin for lease in manager.pending_releases())
    known = {*manager.environment.config.plugins, *manager.ledger.plugin_health.rows, *unreleased}
    names = sorted(filter(manager.exists, known))
    found = _faults(manager, names)
    for name in names:
        for sentence in manager.health_of(name).unhealthy_devices:
            remedy = "repair or replace the device"
            found.append(Problem(Reason.DEVICE_UNHEALTHY, f"plugin {name}: {sentence}", remedy))
        if unreleased[name] and (why := manager.release_errors.get(name)):
            containers = counted(unreleased[name], "container")
            message = f"plugin {name} {why}; what {containers} had is kept from others until that works"
            remedy = "repair the plugin, or use `bayplan release --force`"
            found.append(Problem(Reason.PLUGIN_RELEASE_FAILED, message, remedy))
    return found


def _faults(manager: PluginManager, names: list[str]) -> list[Problem]:
    found = []
    refused = "containers that need it are refused"
    for name in names:
        health, path = manager.health_of(name), manager.path(name)
        if not os.path.exists(path):
            remedy = f"start it, or remove [plugins.{name}]"
            found.append(Problem(Reason.PLUGIN_MISSING, f"plugin {name} has no socket at {path}", remedy))
            continue
        if health.fault:
            found.append(Problem(Reason.PLUGIN_FAILED, f"plugin {name} {health.fault}; {refused}", _SEE_LOG))
        elif manager.environment.now() < health.blocked_until and not health.blocked_pod:
            message = f"plugin {name} keeps answering too late; {refused}"
            found.append(Problem(Reason.PLUGIN_SLOW, message, _SEE_LOG))
        if not manager.is_fresh(name):
            manager.to_check.add(name)
    manager.wake()
    return found
