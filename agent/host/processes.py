"""The host's processes, and the kubelet among them."""

import os

from agent import files
from agent.host import kubelet
from agent.policy.config import Paths


def commands(root: str) -> list[list[str]]:
    folder = os.path.join(root, "proc")
    numbers = sorted(int(name) for name in files.names(folder) if name.isdecimal())
    texts = (files.read(f"{folder}/{number}/cmdline") for number in numbers)
    return [text.split("\0") for text in texts if text]


def inspect_kubelet(paths: Paths, running: list[list[str]]) -> kubelet.Kubelet:
    command = next((words for words in running if os.path.basename(words[0]) == "kubelet"), [])
    return kubelet.inspect(paths.host_root, paths.kubelet_config, command)
