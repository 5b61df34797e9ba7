"""A pytest plugin that runs a test again, on a new guest, if the emulator has killed the guest under it."""

import contextlib

import pytest
from _pytest.runner import runtestprotocol

from testnode import emulation

MOST_REPEATS = 3  # in one run, for all tests together


class Repeats:
    def __init__(self):
        self.notes = []  # for the summary
        self._left = MOST_REPEATS
        self._errors = []  # of the present try, in the order of its phases

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if "node" not in item.fixturenames:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        while True:
            self._errors = []
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
            if any(isinstance(error, emulation.EmulatorFault) for error in self._errors):
                _drop_fixtures(item)  # also if this test stays failed, since the next one needs a guest
            if not self._may_repeat():
                break
            self._left -= 1
            self.notes.append(f"{item.nodeid} ran again on a new guest, since {self._errors[0]}")
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _may_repeat(self):
        return bool(self._left and self._errors) and emulation.is_only_cause(self._errors[0])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        if call.excinfo:
            self._errors += _each_error(call.excinfo.value)
        return (yield)

    def pytest_terminal_summary(self, terminalreporter):
        if self.notes:
            terminalreporter.section("faults of the emulator", yellow=True)
            for note in self.notes:
                terminalreporter.line(note)


def _each_error(error):
    """pytest groups the errors of several teardowns, the last one first."""
    if isinstance(error, BaseExceptionGroup):
        return [each for member in reversed(error.exceptions) for each in _each_error(member)]
    return [error]


def _drop_fixtures(item):
    """All of them, the node too. pytest has no public call for this."""
    with contextlib.suppress(Exception):  # whatever cleans up in the lost guest fails
        item.session._setupstate.teardown_exact(None)
