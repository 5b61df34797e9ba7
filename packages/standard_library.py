"""Whether the interpreter has all that bayplan names. It lacks what the glibc of its own build lacked."""

import ast
import sys
from pathlib import Path

from packages import tools

_CHECK = """
import importlib, sys
names = (word.split(".") for word in sys.argv[1:])
absent = [f"{module}.{name}" for module, name in names if not hasattr(importlib.import_module(module), name)]
sys.exit(f"the interpreter lacks {', '.join(absent)}; see agent/system_calls.py" if absent else 0)
"""


def names_used(source: str) -> set[str]:
    """Such as `os.pidfd_open`, unless the source asks `hasattr` about it."""
    modules, used, optional = set(), set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                modules |= {alias.name for alias in node.names}
            case ast.Attribute(ast.Name(module), name):
                used.add((module, name))
            case ast.Call(ast.Name("hasattr"), [ast.Name(module), ast.Constant(name)]):
                optional.add((module, name))
    standard = modules & sys.stdlib_module_names
    return {f"{module}.{name}" for module, name in used - optional if module in standard}


def check(python: Path, sources: Path) -> None:
    names = {name for file in sources.rglob("*.py") for name in names_used(file.read_text())}
    tools.run(python, "-I", "-c", _CHECK, *sorted(names))
