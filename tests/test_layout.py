"""The directions in which the packages may import each other. Imports inside functions count too."""

import ast
from pathlib import Path

import agent

ROOT = Path(agent.__file__).parent

# From the bottom up. A part may import those on its own line and on the lines before it. The most specific
# name decides where a module belongs.
LAYERS = [
    "errors files halt text gen kit",
    "topology",
    "workload",
    "policy",
    "placement",
    "state",
    "cgroups host policy.config_files",
    "engine plugins daemon.chore",
    "hooks api notify cluster",
    "daemon",
    "cli install simulate bundle manual doctor cluster.publisher",
    "__main__",
]
# These decide, and leave the I/O to their callers.
PURE = ("policy", "placement", "workload")
DOES_IO = ("agent.files", "agent.topology.sysfs", "socket", "sqlite3", "subprocess", "time")

PARTS = {part: height for height, line in enumerate(LAYERS) for part in line.split()}


def part_of(module):
    words = module.split(".")[1:]
    found = [part for length in (2, 1) if (part := ".".join(words[:length])) in PARTS]
    assert found, f"give {module} a place in LAYERS"
    return found[0]


def imports():
    for file in sorted(ROOT.rglob("*.py")):
        module = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts)
        if module == "agent.__init__" or part_of(module) == "gen":
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down_and_decisions_do_no_io():
    wrong = []
    for module, imported in imports():
        # A name such as __version__ is the top package's own.
        ours = imported.startswith("agent.") and not imported.startswith("agent.__")
        upward = ours and PARTS[part_of(imported)] > PARTS[part_of(module)]
        impure = part_of(module) in PURE and f"{imported}.".startswith(tuple(f"{io}." for io in DOES_IO))
        if upward or impure:
            wrong.append(f"{module} imports {imported}")
    assert wrong == []
