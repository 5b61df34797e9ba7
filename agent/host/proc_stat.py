"""The line in /proc/PID/stat. No I/O."""

PF_EXITING, PF_KTHREAD, PF_NO_SETAFFINITY = 0x4, 0x200000, 0x4000000
# Counted from the field after the name.
FLAGS, USER_TIME, SYSTEM_TIME, START_TIME, LAST_CPU = 6, 11, 12, 19, 36


def split(line: str) -> tuple[str, list[str]]:
    """The name, and the fields after it. The name may hold anything, but nothing after it has a bracket."""
    head, _, tail = line.rpartition(")")
    return head.partition("(")[2], tail.split()
