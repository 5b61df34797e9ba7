"""The rules of the source's layout. Imports inside functions, and those for type checking, count too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import agent

ROOT = Path(agent.__file__).parent
SOURCES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file.read_text()
    for file in sorted(ROOT.rglob("*.py"))
    if file.name != "__init__.py" and not file.is_relative_to(ROOT / "gen")
}

# From the bottom up. A part may import only itself and the parts before it, so no two import each other.
LAYERS = """
    errors text affinity files system_calls halt problem retry gen kit
    topology workload policy placement adjustment state host cgroups config_files
    hooks utf8 cri listing environment plugins engine
    doors notify cluster api daemon
    simulate install doctor rollout noise bundle cli manual __main__
""".split()  # noqa: SIM905

# These decide, and leave the I/O to their callers and to the readers among them.
PURE = (
    *("agent.topology", "agent.workload", "agent.policy", "agent.placement", "agent.adjustment"),
    *("agent.engine.pending_updates", "agent.hooks.fallback_rule"),
    *(f"agent.rollout.{name}" for name in ("job", "drop_in", "verdict")),
    *(f"agent.noise.{name}" for name in ("target", "ring", "tally", "remedies", "ranking")),
)
READERS = (
    "agent.topology.sysfs",
    "agent.topology.locality",
    "agent.topology.memory_types",
    "agent.topology.available",
    "agent.topology.gpus",
)
DOES_IO = (
    *("agent.files", "agent.halt", "agent.system_calls", *READERS, "builtins.open", "builtins.print"),
    *("anyio", "glob", "logging", "os", "pathlib", "posix", "shutil"),
    *("socket", "sqlite3", "subprocess", "time"),
)

# All that code outside the engine may import from it.
ENGINE_API = (
    *("agent.engine.core", "agent.engine.view.View", "agent.engine.maintenance.Maintenance"),
    *("agent.engine.pending_updates.ContainerUpdate", "agent.engine.dry_run", "agent.engine.host_restore"),
    "agent.engine.partition_trial",
)
ENGINE_PRIVATE = {
    name
    for module, source in SOURCES.items()
    if module.startswith("agent.engine.")
    for name in re.findall(r"(?:self\.|def )(_[a-z]\w*)", source)
}

# Each thing that is dangerous in the wrong place, and the only modules that may use it.
RESTRICTED = {
    "files.set_attribute": ("agent.host.writer", "agent.hooks.oci.offline", "agent.noise.tracefs"),
    # The last two move only bayplan's own threads.
    "threads.set_affinity": ("agent.host.writer", "agent.noise.watch", "agent.daemon.confinement"),
    "threads.schedule": ("agent.host.writer",),
    "os.sched_setaffinity": ("agent.host.threads",),
    "os.sched_setscheduler": ("agent.host.threads",),
    "halt": ("agent.host.writer", "agent.hooks"),
    "systemd.send": ("agent.host.writer", "agent.cluster.timers", "agent.daemon.confinement"),  # own units
    "HostWriter": ("agent.engine.apply", "agent.engine.host_restore", "agent.engine.partition_trial"),
    "ledger.set_writable": ("agent.state.transaction",),
    "store.transaction": ("agent.engine.steps",),
    "needs_update=": ("agent.engine.pending_updates",),
    "unconfirmed=": ("agent.engine.pending_updates",),
    "sent=": ("agent.engine.pending_updates", "agent.placement.ledger"),  # which only forgets it
}


def is_among(name, modules):
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def height(module):
    part = module.split(".")[1]
    assert part in LAYERS, f"give {module} a place in LAYERS"
    return LAYERS.index(part)


def names_used(tree):
    """What it imports, by a statement or by giving `import_module` a name, and the built-ins it may call."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                assert not node.level, f"line {node.lineno} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            # Called, or handed to a thread with its argument.
            case ast.Call(args=[*before, ast.Constant(str(name))]) if any(
                ast.unparse(each).endswith("import_module") for each in (node.func, *before)
            ):
                yield name
            case ast.Call(ast.Name(name)):
                yield f"builtins.{name}"


def wrong_imports(module, tree):
    pure = is_among(module, PURE) and module not in READERS
    for name in names_used(tree):
        # A name such as __version__ is the top package's own.
        ours = name.startswith("agent.") and not name.startswith("agent.__")
        if (ours and height(name) > height(module)) or (pure and is_among(name, DOES_IO)):
            yield name


def engine_insides(module, tree):
    if is_among(module, ["agent.engine"]):
        return
    for name in names_used(tree):
        private = name.rpartition(".")[2].startswith("_")
        if is_among(name, ["agent.engine"]) and (private or not is_among(name, ENGINE_API)):
            yield name
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and node.attr in ENGINE_PRIVATE
        if is_private and ast.unparse(node.value) != "self":
            yield ast.unparse(node)


def restricted_uses(module, tree):
    for node in ast.walk(tree):
        match node:
            case ast.keyword(arg=str(name)):
                used = f"{name}="
            case ast.Call(func=ast.Name(name)):
                used = name
            case ast.Attribute(value=ast.Name(owner) | ast.Attribute(attr=owner), attr=name):
                used = f"{owner.lstrip('_')}.{name}"
            case ast.ImportFrom(module=str(origin)):  # which would hide the module's name
                names = (f"{origin.rpartition('.')[2]}.{alias.name}" for alias in node.names)
                used = next((name for name in names if name in RESTRICTED), "")
            case _:
                continue
        if used in RESTRICTED and not is_among(module, RESTRICTED[used]):
            yield used


def cycle(sources):
    imports = {
        module: {each for name in names_used(ast.parse(source)) for each in (name, name.rpartition(".")[0])}
        for module, source in sources.items()
    }
    try:
        graphlib.TopologicalSorter({key: names & sources.keys() for key, names in imports.items()}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize("rule", [wrong_imports, engine_insides, restricted_uses])
def test_the_source_keeps_the_rule(rule):
    found = [(module, name) for module, source in SOURCES.items() for name in rule(module, ast.parse(source))]
    assert found == []


def test_no_modules_import_each_other():
    assert cycle(SOURCES) == []
    lazy = "def later():\n    from agent.a import name"
    assert set(cycle({"agent.a": "from agent import b", "agent.b": lazy})) == {"agent.a", "agent.b"}


@pytest.mark.parametrize(
    ("rule", "module", "source"),
    [
        (wrong_imports, "placement.search", "import agent.engine.core"),
        (wrong_imports, "placement.search", "def later():\n    from agent import engine"),
        (wrong_imports, "placement.search", "if TYPE_CHECKING:\n    from agent.engine.core import Engine"),
        (wrong_imports, "placement.search", "importlib.import_module('agent.engine.core')"),
        (wrong_imports, "placement.search", "run_sync(importlib.import_module, 'agent.engine.core')"),
        (wrong_imports, "placement.search", "from agent import config_files"),
        (wrong_imports, "placement.search", "from agent.topology import locality"),
        (wrong_imports, "placement.search", "from os import path"),
        (wrong_imports, "placement.search", "open('/proc/stat').read()"),
        (wrong_imports, "plugins.manager", "from agent.engine.core import Engine"),
        (engine_insides, "api.report", "from agent.engine.steps import Steps"),
        (engine_insides, "api.report", "from agent.engine import sync"),
        (engine_insides, "api.report", "from agent.engine.view import Steps"),
        (engine_insides, "api.report", "self._engine._steps.commit()"),
        (engine_insides, "api.report", "view._environment.refresh()"),
        (restricted_uses, "engine.core", "files.set_attribute(path, '1')"),
        (restricted_uses, "engine.core", "from agent.files import set_attribute"),
        (restricted_uses, "engine.dry_run", "HostWriter(undo, '/')"),
        (restricted_uses, "api.report", "view.ledger.set_writable(True)"),
        (restricted_uses, "placement.hotplug", "grant._replace(needs_update=True)"),
    ],
)
def test_each_way_to_break_a_rule_is_seen(rule, module, source):
    assert list(rule(f"agent.{module}", ast.parse(source)))
