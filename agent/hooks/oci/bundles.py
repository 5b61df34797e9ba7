"""Finds the containers that exist. Nobody lists them for this door, so it reads runc's and crun's state."""

import contextlib
import glob
import os

from agent import files
from agent.errors import Refusal
from agent.hooks import protocol
from agent.hooks.oci import spec_json

# In the run directory. The first says that this door is in use; the second lists what a client let through.
IN_USE, MISSED = "oci", protocol.MISSED
TAKEN = f"{MISSED}.taken"
_ROOTS = ("run/containerd/runc/*", "run/runc", "run/crun")


def known_to_runtimes(host_root: str, identifier: str = "*") -> dict[str, str]:
    """Bundles by container id."""
    found = {}
    for folder in (f for root in _ROOTS for f in glob.glob(f"{glob.escape(host_root)}/{root}/{identifier}")):
        with contextlib.suppress(Refusal, KeyError), spec_json.well_formed(folder):
            if os.path.exists(f"{folder}/status"):
                found[os.path.basename(folder)] = spec_json.read(f"{folder}/status")["bundle"]
            else:
                labels = spec_json.read(f"{folder}/state.json")["config"]["labels"]
                found[os.path.basename(folder)] = dict(each.partition("=")[::2] for each in labels)["bundle"]
    return found


def missed(run_dir: str) -> dict[str, str]:
    """Bundles by container id. The list is set aside until `forget_missed`, and clients start a new one."""
    taken = os.path.join(run_dir, TAKEN)
    if not os.path.exists(taken):  # else an agent has died over it
        with contextlib.suppress(OSError):
            os.replace(os.path.join(run_dir, MISSED), taken)
    return dict(line.partition(" ")[::2] for line in (files.read(taken) or "").splitlines())


def forget_missed(run_dir: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(run_dir, TAKEN))
