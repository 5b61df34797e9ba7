"""The checkpoint: what release 0.1.0 stored opens unchanged, and it can open what we store."""

import contextlib
import typing
from collections.abc import Mapping

import pytest

from agent.state.checkpoint import Checkpoint
from tests.formats.fixtures import RELEASED, copied, dump
from tests.formats.records import DEFAULTS, EVERY_FIELD, HISTORY, MANIFEST, UNDO_WRITES

both = pytest.mark.parametrize(
    ("name", "tables"),
    [("every-field", EVERY_FIELD), ("defaults", DEFAULTS)],
    ids=["every-field", "defaults"],
)


def opened(folder):
    return contextlib.closing(Checkpoint(str(folder), str(folder)))


@both
def test_it_opens_whole(name, tables, tmp_path):
    folder = copied(name, tmp_path)
    with opened(folder) as checkpoint:
        ledger = checkpoint.load()
        assert not checkpoint.problems
    assert list(folder.glob("*.damaged*")) == []
    assert {name: table.rows for name, table in ledger.tables.items()} == tables


@both
def test_the_same_records_are_stored_in_the_same_form(name, tables, tmp_path):
    with opened(tmp_path) as checkpoint:
        checkpoint.load()
        checkpoint.commit([(table, key, row) for table, rows in tables.items() for key, row in rows.items()])
    assert dump(tmp_path / "checkpoint.db") == dump(copied(name, tmp_path) / "checkpoint.db")


def records_in(value):
    if hasattr(value, "_fields"):
        yield value
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from records_in(item)


def types_in(hint):
    """The record types that a value of this type can hold."""
    parts = typing.get_args(hint)
    if hasattr(hint, "_fields"):
        yield hint
        parts = typing.get_type_hints(hint).values()
    for part in parts:
        yield from types_in(part)


def fields_without_example(fixtures, *, at_default):
    records = list(records_in(fixtures))
    missing = []
    for kind in {inner for record in records for inner in types_in(type(record))}:
        examples = [record for record in records if type(record) is kind]
        if not examples and not at_default:
            missing.append(kind.__name__)
        for field, default in kind._field_defaults.items():
            if not any((getattr(example, field) == default) == at_default for example in examples):
                missing.append(f"{kind.__name__}.{field}")
    return sorted(missing)


def test_every_stored_field_has_a_fixture_off_its_default():
    missing = fields_without_example([EVERY_FIELD, HISTORY, UNDO_WRITES, MANIFEST], at_default=False)
    assert missing == [], f"add a fixture for each; see {RELEASED / 'README.md'}"


def test_every_default_in_the_checkpoint_has_a_fixture():
    missing = fields_without_example(DEFAULTS, at_default=True)
    assert missing == [], f"add a fixture for each; see {RELEASED / 'README.md'}"
