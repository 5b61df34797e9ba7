"""How the plugins are, in sentences for the operator.

Waiting for a plugin here would hold up containers. So these give what was last seen, and have the plugins
checked in the background for the next time.
"""

import os
import time
from collections import Counter

from agent.engine.events import Engine
from agent.errors import counted
from agent.plugins.desk import Desk

FRESH_SECONDS = 10.0


def unhealthy(engine: Engine) -> list[str]:
    """One sentence for each required plugin that containers cannot count on."""
    required = [name for name, rules in engine.around.config.plugins.items() if rules.required]
    return _faults(engine.plugins, required)


def problems(engine: Engine) -> list[str]:
    """Those of `unhealthy`, the same of other plugins, unhealthy devices, and releases that are stuck."""
    desk = engine.plugins
    owed = Counter(loan.plugin for loan in desk.owed())
    names = sorted(filter(desk.exists, {*engine.around.config.plugins, *engine.ledger.standings.rows, *owed}))
    found = _faults(desk, names)
    for name in names:
        found += [f"plugin {name}: {sentence}" for sentence in desk.standing(name).unwell]
        if owed[name] and (why := desk.stuck.get(name)):
            waiting = counted(owed[name], "container")
            found.append(f"plugin {name} {why}; what {waiting} had is kept from others until that works")
    return found


def _faults(desk: Desk, names: list[str]) -> list[str]:
    found = []
    for name in names:
        standing = desk.standing(name)
        if not os.path.exists(path := desk.path(name)):
            found.append(f"plugin {name} has no socket at {path}; start it, or remove [plugins.{name}]")
            continue
        if standing.fault:
            found.append(f"plugin {name} {standing.fault}; containers that need it are refused")
        elif time.time() < standing.until and not standing.culprit:
            found.append(f"plugin {name} keeps answering too late; containers that need it are refused")
        if time.monotonic() > desk.checked.get(name, -1e9) + FRESH_SECONDS:
            desk.wanted.add(name)
    desk.wake()
    return found
