"""Which boots of the virtual node are repeated. The real faults are too rare to wait for."""

from types import SimpleNamespace

import pytest

from testnode import node, wait
from testnode.host import NodeError
from testnode.machine import Machine

PATCHED = "Oops: int3: 0000 [#1] SMP\nKernel panic - not syncing: Fatal exception in interrupt\n"
TIMER = "rcu: Possible timer handling issue on cpu=3\n"
NO_DISK = "Kernel panic - not syncing: VFS: Unable to mount root fs\n"


def boot(folder, monkeypatch, consoles):
    """Each boot takes what it prints from `consoles`."""
    console = folder / "console.log"
    machine = Machine.__new__(Machine)
    machine.folder, machine.processes = folder, {}
    machine.reset = console.unlink

    def poll(condition, what, timeout, _):
        def after_printing():
            if not console.exists():
                console.write_text(consoles.pop(0))
            return condition()

        return wait.until(after_printing, what, timeout, 0)

    monkeypatch.setattr(node, "until", poll)
    booting = node.Node.__new__(node.Node)
    booting.machine, booting._is_ready = machine, lambda _: True
    booting.api, booting.ssh = SimpleNamespace(ready=lambda: True), SimpleNamespace(disconnect=lambda: None)
    booting._wait_for_boot()


def test_a_boot_that_the_emulation_has_spoilt_is_repeated(tmp_path, monkeypatch):
    boot(tmp_path, monkeypatch, consoles := [PATCHED, TIMER, PATCHED, "", "one too many"])
    assert consoles == ["one too many"]


@pytest.mark.parametrize(
    "consoles", [[NO_DISK], [PATCHED] * (node.MOST_RESETS + 1)], ids=["other", "lasting"]
)
def test_any_other_panic_ends_the_wait_and_so_does_a_lasting_one(tmp_path, monkeypatch, consoles):
    with pytest.raises(NodeError, match="panicked"):
        boot(tmp_path, monkeypatch, left := [*consoles, ""])
    assert left == [""]
