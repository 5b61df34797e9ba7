"""The directions in which the packages may import each other. Imports inside functions count too."""

import ast
from pathlib import Path

import pytest

import agent

ROOT = Path(agent.__file__).parent

# From the bottom up. A part may import those on its own line and on the lines before it, so the parts
# of one line may import each other. The most specific name decides where a module belongs.
LAYERS = [
    "errors files halt text gen kit",
    "topology",
    "workload",
    "policy",
    "placement",
    "state",
    "host",
    "cgroups config_files cri retry",
    "engine plugins hooks",
    "listing",
    "doors api notify cluster",
    "daemon",
    "cli install simulate bundle manual doctor cluster.publisher",
    "__main__",
]
# These decide, and leave the I/O to their callers and to the readers among them.
PURE = ("topology", "workload", "policy", "placement")
READERS = ("agent.topology.sysfs", "agent.topology.locality", "agent.topology.memory_types")
DOES_IO = (
    *("agent.files", "agent.halt", *READERS, "builtins.open", "builtins.print"),
    *("anyio", "glob", "logging", "os", "pathlib", "posix", "shutil"),
    *("socket", "sqlite3", "subprocess", "time"),
)

PARTS = {part: height for height, line in enumerate(LAYERS) for part in line.split()}


def part_of(module):
    words = module.split(".")[1:]
    found = [part for length in (2, 1) if (part := ".".join(words[:length])) in PARTS]
    assert found, f"give {module} a place in LAYERS"
    return found[0]


def is_among(name, modules):
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def names_used(source):
    """What it imports, by a statement or by giving `import_module` a name, and the built-ins it may call."""
    for node in ast.walk(ast.parse(source)):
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


def faults(module, source):
    part = part_of(module)
    pure = part in PURE and module not in READERS
    for name in names_used(source):
        # A name such as __version__ is the top package's own.
        ours = name.startswith("agent.") and not name.startswith("agent.__")
        if (ours and PARTS[part_of(name)] > PARTS[part]) or (pure and is_among(name, DOES_IO)):
            yield f"{module} uses {name}"


def test_imports_point_down_and_decisions_do_no_io():
    wrong = []
    for file in sorted(ROOT.rglob("*.py")):
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts)
        if module != "agent.__init__" and part_of(module) != "gen":
            wrong += faults(module, file.read_bytes())
    assert wrong == []


@pytest.mark.parametrize(
    "source",
    [
        "import agent.engine.core",
        "def later():\n    from agent import engine",
        "if TYPE_CHECKING:\n    from agent.engine.core import Engine",
        "importlib.import_module('agent.engine.core')",
        "run_sync(importlib.import_module, 'agent.engine.core')",
        "from agent import config_files",
        "from agent.topology import locality",
        "from os import path",
        "open('/proc/stat').read()",
    ],
)
def test_each_way_to_break_the_rules_is_seen(source):
    assert list(faults("agent.placement.search", source))
