"""Tells the faults of the emulator from those that bayplan could have caused."""

import re
import signal

# Any other signal, such as SIGKILL, comes from outside QEMU.
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
# The headline of an oops, such as "Oops: general protection fault: 0000 [#1]", or of a panic.
_KERNEL_FAILURE = re.compile(r"^.*(: [0-9a-f]{4} \[#\d+\]|Kernel panic).*$", re.MULTILINE)
# One emulated CPU has run an old translation of an instruction that another CPU was patching.
_STALE_INSTRUCTION = re.compile(r"\bint3: [0-9a-f]{4} \[#1\]")
_DEAD_TIMER = "Possible timer handling issue"


class EmulatorFault(Exception):
    """The guest is lost, and the emulator is to blame. It is no NodeError, which waiting loops catch."""


def fault(qemu_status: int | None, console: str) -> str | None:
    """Say how the emulator has killed the guest, if it has. The status is None while QEMU runs."""
    # Only the first failure counts, since it can cause any later one.
    if first := _KERNEL_FAILURE.search(console):
        if _STALE_INSTRUCTION.search(first[0]):
            return "the guest's kernel ran a stale instruction (Oops: int3)"
        return None
    if qemu_status is not None and -qemu_status in _CRASH_SIGNALS:
        return f"QEMU crashed with {signal.Signals(-qemu_status).name}"
    return None


def boot_fault(console: str) -> str | None:
    """Judge what one boot has printed. Later, a real-time container could stall a timer too."""
    if _DEAD_TIMER in console and not _KERNEL_FAILURE.search(console):
        return "the timer of an emulated CPU is dead"
    return None


def is_only_cause(error: BaseException) -> bool:
    """False if something else had failed first, and the fault only met the clean-up."""
    while error.__context__:
        error = error.__context__
    return isinstance(error, EmulatorFault)
