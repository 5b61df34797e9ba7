"""One virtual node for all the tests in this folder."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from testnode import host
from testnode.node import Node

pytest.register_assert_rewrite("tests.node.scene")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.node)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.longrepr = f"CI may not skip a node test. {reason}"
    elif report.failed and (node := item.config.stash.get(RUNNING, None)):
        report.sections.append(("the guest's journal", node.journal()))
    return report


RUNNING = pytest.StashKey[Node]()


@pytest.fixture(scope="session")
def node(pytestconfig: pytest.Config) -> Iterator[Node]:
    if reason := host.unsupported():
        pytest.skip(reason)
    attach = os.environ.get("BAYPLAN_NODE") == "attach"
    node = pytestconfig.stash[RUNNING] = Node.attach() if attach else Node.start()
    try:
        if not attach:
            try:
                node.install("make")
            except (host.NodeError, TimeoutError) as error:
                error.add_note(node.journal())
                raise
        yield node
    finally:
        del pytestconfig.stash[RUNNING]
        if not attach:
            node.stop()
