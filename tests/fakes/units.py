"""Runs what bayplan's units run, for a made-up host."""

import re
import shlex
import subprocess

from agent import config_files
from agent.install import templates


def start(host, unit):
    """Its `ExecStart`, which also lists its imports on standard error."""
    text = templates.units(str(host.config), config_files.find_paths(str(host.config)))[unit]
    python, *rest = shlex.split(re.search(r"(?m)^ExecStart=(.*)", text)[1])
    return subprocess.run([python, "-X", "importtime", *rest], capture_output=True, text=True)


def imports(listing):
    return set(re.findall(r"(?m)^import time: +\d+ \|.*\| +(\S+)$", listing))


def imports_in_python(listing):
    """Other than bayplan's own, and than those of a bare interpreter."""
    loaded = imports(listing.partition("| io\n")[2] or listing)
    return {name for name in loaded if not name.startswith(("agent", "_", "encodings"))} - {"fcntl", "zlib"}
