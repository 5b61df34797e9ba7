"""What the kubelet's configuration says about reserved CPUs."""

import json
import logging
import os

from agent import files
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_KEY = "reservedSystemCPUs"

log = logging.getLogger(__name__)


def reserved_cpus(root: str, path: str) -> Mask:
    path = path or os.path.join(root, "var/lib/kubelet/config.yaml")
    text = (files.read(path) or "").lstrip("\ufeff")
    if _KEY not in text:
        return 0
    try:
        # The kubelet's own rule, and JSON allows tabs where YAML does not.
        document = json.loads(text) if text.startswith("{") else _yaml(text)
        return cpulist.parse(str(document.get(_KEY) or "")) if isinstance(document, dict) else 0
    except ValueError as error:
        log.warning("%s: %s is unreadable (%s), so no CPU is reserved; set cpu.reserved", path, _KEY, error)
        return 0


def _yaml(text: str) -> object:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
