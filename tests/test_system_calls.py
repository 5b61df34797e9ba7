import errno
import os
import posix

import pytest

from agent import system_calls


@pytest.mark.parametrize("flags", [0, system_calls.CLOSE_ON_EXEC])
def test_a_file_in_memory_needs_no_help_from_the_interpreter(monkeypatch, flags):
    monkeypatch.delattr(posix, "memfd_create", raising=False)
    with open(system_calls.memfd_create("test", flags), "wb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:test")
        assert os.get_inheritable(file.fileno()) == (not flags)


def test_a_failure_has_its_errno():
    with pytest.raises(OSError) as raised:
        system_calls.pidfd_send_signal(-1, 0)
    assert raised.value.errno == errno.EBADF
