"""What cannot happen by oversight: a change outside a transaction, or a write to the host by an observer."""

import contextlib

import pytest

from agent.config_files import Source
from agent.engine.core import Engine
from agent.environment import Environment, Mode
from agent.host.writer import HostWriter
from agent.problem import Reason
from agent.state.transaction import Store


def test_the_views_ledger_cannot_be_changed(cluster, agent):
    pinned, ledger = cluster.run("db", 2), agent.engine.view.ledger
    with pytest.raises(RuntimeError, match="read-only"):
        ledger.grants.put(pinned.id, None)
    with pytest.raises(RuntimeError, match="read-only"):
        ledger.note(synchronized=False)
    assert (list(ledger.grants.pinned), ledger.node_state.synchronized) == ([pinned.id], True)


def test_a_transaction_that_forgets_its_commit_fails_and_changes_nothing(host):
    with contextlib.closing(Store(str(host.state), str(host.run))) as store:
        with pytest.raises(RuntimeError, match="without a commit"), store.transaction():
            store.ledger.note(boot="other")
        assert store.ledger.node_state.boot == ""


@pytest.mark.parametrize(("mode", "writers"), [(Mode.APPLY, 1), (Mode.OBSERVE, 0), (Mode.SIMULATE, 0)])
def test_only_an_engine_that_applies_has_the_means_to_write(host, monkeypatch, mode, writers):
    made, init = [], HostWriter.__init__
    monkeypatch.setattr(HostWriter, "__init__", lambda *arguments: made.append(init(*arguments)))
    Engine(Environment(Source(str(host.config)), mode)).close()
    assert len(made) == writers


def test_a_problem_names_its_reason_and_its_container_and_goes_with_its_cause(host, agent, cluster):
    view = agent.engine.view
    cluster.run("db", 2)
    host.configure('[cpu]\nreserved = "0-2"')
    view.refresh()
    (problem,) = view.problems()
    assert (problem.reason, problem.container) == (Reason.PINNED_ON_RESERVED, "default/db/main")
    assert problem.remedy == "`bayplan repin default/db/main` moves it now"
    agent.engine.operations.repin("db")
    assert view.problems() == []
