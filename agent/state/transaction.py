"""The transaction: the ledger and its checkpoint change together, or not at all."""

import contextlib
import os
from typing import Any, NamedTuple

from agent.errors import Refusal
from agent.placement.ledger import Ledger, Table
from agent.placement.records import Grant, NamedPool
from agent.state.checkpoint import Checkpoint


class Changes(NamedTuple):
    """What a commit has changed."""

    grants: list[tuple[Grant | None, Grant | None]]  # each as it was and as it is
    claims: list[str]  # their keys
    named_pools: dict[str, NamedPool | None]  # by name, each as it was


NO_CHANGES = Changes([], [], {})


class Transaction:
    """A block that changes the ledger, and ends in `Store.commit`. An exception leaves all as it was."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def __enter__(self) -> None:
        self._ledger.set_writable(True)

    def __exit__(self, error_type: object, *_: object) -> None:
        uncommitted = self._ledger.has_changes
        if uncommitted:
            self._ledger.roll_back()
        self._ledger.set_writable(False)
        if uncommitted and error_type is None:
            raise RuntimeError("a transaction has ended without a commit")


class Store:
    """Its ledger is read-only outside a transaction."""

    def __init__(self, state_dir: str, run_dir: str) -> None:
        self.checkpoint = Checkpoint(state_dir, run_dir)
        self.ledger: Ledger = self.checkpoint.load()
        self.ledger.set_writable(False)

    def transaction(self) -> "Transaction":
        return Transaction(self.ledger)

    def commit(self, *, may_refuse: bool = True) -> Changes:
        """Raises Refusal if CPUs or devices were given out or tuned by hand, and no copy takes that.

        `may_refuse` is false for containers that run already, and have their CPUs whatever is stored.
        """
        ledger, grants = self.ledger, self.ledger.grants
        if not ledger.has_changes:
            return NO_CHANGES
        pairs = [(old, grants.rows.get(key)) for key, old in grants.before.items()]
        rows = ledger.changes()
        changes = Changes(pairs, list(ledger.claims.before), {**ledger.named_pools.before})
        stored = self.checkpoint.commit(rows)
        # What is held but not stored could be given out twice after a crash. All else corrects itself.
        if may_refuse and not stored and (what := _must_be_stored(pairs)):
            ledger.roll_back()
            self.checkpoint.commit([(name, key, ledger.tables[name].rows.get(key)) for name, key, _ in rows])
            raise Refusal(f"{what} cannot be put on record: {self.checkpoint.problems[-1].sentence}")
        ledger.accept()
        return changes

    def commit_now(self, table: Table[Any], key: str, row: object) -> bool:
        """Stores one row for good, even if the transaction is rolled back. Returns whether a copy took it.

        It is for what a plugin has done, which no rollback undoes.
        """
        if table.rows.get(key) == row:
            return True
        table.put_for_good(key, row)
        return self.checkpoint.commit([(table.name, key, row)])

    def close(self) -> None:
        self.checkpoint.close()


def observing_dir(run_dir: str) -> str:
    """Where an observing agent keeps its files, so that none of its decisions is ever applied."""
    return os.path.join(run_dir, "observed")


def open_store(state_dir: str, run_dir: str, *, observing: bool) -> Store:
    """The store of this mode. The other mode's goes out of date from here on."""
    scratch = observing_dir(run_dir)
    if observing:
        with contextlib.closing(Store(state_dir, run_dir)) as real, real.transaction():
            real.ledger.forget_runtime()
            real.commit()
        return Store(scratch, scratch)
    if os.path.exists(scratch):
        import shutil  # which is slow

        shutil.rmtree(scratch, ignore_errors=True)
    return Store(state_dir, run_dir)


def _must_be_stored(pairs: list[tuple[Grant | None, Grant | None]]) -> str:
    if gaining := [new for old, new in pairs if new and _gains(old, new)]:
        return "its CPUs" if any(grant.cpus for grant in gaining) else "its devices"
    # The next agent would undo an operator's change, and nobody would be told.
    return (
        "the change" if any(old and new and old.by_operator != new.by_operator for old, new in pairs) else ""
    )


def _gains(old: Grant | None, new: Grant) -> bool:
    return bool(new.cpus & ~old.cpus) if old else new.placement.holds_any
