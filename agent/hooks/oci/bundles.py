"""Finds the containers that exist. Nobody lists them for this door, so it reads runc's and crun's state."""

import contextlib
import glob
import os

from agent import files
from agent.errors import Refusal
from agent.hooks import protocol
from agent.hooks.oci import spec_json

# Files in the run directory.
IN_USE = "oci"  # this door has been used
MISSED = protocol.MISSED  # the containers that a client has let through without the agent
TAKEN = f"{MISSED}.taken"  # the same list, while the agent works through it
_ROOTS = ("run/containerd/runc/*", "run/runc", "run/crun")


def known_to_runtimes(host_root: str, identifier: str = "*") -> dict[str, str]:
    """Bundles by container id."""
    found = {}
    for root in _ROOTS:
        for folder in glob.glob(f"{glob.escape(host_root)}/{root}/{identifier}"):
            with contextlib.suppress(Refusal, KeyError), spec_json.well_formed(folder):
                found[os.path.basename(folder)] = _bundle(folder)
    return found


def _bundle(state_folder: str) -> str:
    bundle: str
    if os.path.exists(f"{state_folder}/status"):  # crun's
        bundle = spec_json.read(f"{state_folder}/status")["bundle"]
    else:
        labels = spec_json.read(f"{state_folder}/state.json")["config"]["labels"]
        bundle = _split_pairs(labels, "=")["bundle"]
    return bundle


def _split_pairs(lines: list[str], separator: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition(separator) for line in lines)}


def missed(run_dir: str) -> dict[str, str]:
    """Bundles by container id. The list is set aside until `forget_missed`, and clients start a new one."""
    taken = os.path.join(run_dir, TAKEN)
    if not os.path.exists(taken):  # else the last agent died before it had finished the list
        with contextlib.suppress(OSError):
            os.replace(os.path.join(run_dir, MISSED), taken)
    return _split_pairs((files.read(taken) or "").splitlines(), " ")


def forget_missed(run_dir: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(run_dir, TAKEN))
