"""How the plugins are, in sentences for the operator.

Waiting for a plugin here would hold up containers. So these give what was last seen, and have the plugins
checked in the background for the next time.
"""

import os
import time
from collections import Counter

from agent.engine.core import Engine
from agent.errors import counted
from agent.plugins.manager import PluginManager

FRESH_SECONDS = 10.0


def unhealthy(engine: Engine) -> list[str]:
    """One sentence for each required plugin that containers cannot count on."""
    required = [name for name, rules in engine.environment.config.plugins.items() if rules.required]
    return _faults(engine.plugins, required)


def problems(engine: Engine) -> list[str]:
    """Those of `unhealthy`, the same of other plugins, unhealthy devices, and releases that are stuck."""
    manager = engine.plugins
    owed = Counter(lease.plugin for lease in manager.owed())
    names = sorted(
        filter(manager.exists, {*engine.environment.config.plugins, *engine.ledger.plugin_health.rows, *owed})
    )
    found = _faults(manager, names)
    for name in names:
        found += [f"plugin {name}: {sentence}" for sentence in manager.standing(name).unwell]
        if owed[name] and (why := manager.stuck.get(name)):
            waiting = counted(owed[name], "container")
            found.append(f"plugin {name} {why}; what {waiting} had is kept from others until that works")
    return found


def _faults(manager: PluginManager, names: list[str]) -> list[str]:
    found = []
    for name in names:
        health = manager.standing(name)
        if not os.path.exists(path := manager.path(name)):
            found.append(f"plugin {name} has no socket at {path}; start it, or remove [plugins.{name}]")
            continue
        if health.fault:
            found.append(f"plugin {name} {health.fault}; containers that need it are refused")
        elif time.time() < health.until and not health.culprit:
            found.append(f"plugin {name} keeps answering too late; containers that need it are refused")
        if time.monotonic() > manager.checked.get(name, -1e9) + FRESH_SECONDS:
            manager.wanted.add(name)
    manager.wake()
    return found
