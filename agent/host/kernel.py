"""Single facts from /proc."""

import os

from agent import files


def boot_id(root: str) -> str:
    return files.read(os.path.join(root, "proc/sys/kernel/random/boot_id")) or ""


def nr_open(root: str) -> int:
    text = files.read(os.path.join(root, "proc/sys/fs/nr_open")) or ""
    return int(text) if text.isdecimal() else 1024 * 1024  # the kernel's default
