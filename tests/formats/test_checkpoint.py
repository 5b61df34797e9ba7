"""The checkpoint: what release 0.1.0 stored opens unchanged, and what we store keeps its form."""

import contextlib
import json
import typing
from collections.abc import Mapping

import pytest

from agent.state import codec
from agent.state.checkpoint import Checkpoint
from tests.formats.added import ADDED, ADDED_ROWS
from tests.formats.fixtures import copied, dump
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
    assert {name: table.rows for name, table in ledger.tables.items()} == tables | {
        name: {} for name in ADDED_ROWS
    }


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
    records = list(records_in([fixtures, [] if at_default else [each.value for each in ADDED]]))
    added = {(each.kind, each.field) for each in ADDED}
    missing = []
    kinds = {inner for record in records for inner in types_in(type(record))}
    if at_default:  # an added record's stored form shows its defaults
        kinds -= {type(record) for record in records_in([each.value for each in ADDED])}
    for kind in kinds:
        examples = [record for record in records if type(record) is kind]
        if not examples and not at_default:
            missing.append(kind.__name__)
        for field, default in kind._field_defaults.items():
            found = any((getattr(example, field) == default) == at_default for example in examples)
            if not found and (kind, field) not in added:
                missing.append(f"{kind.__name__}.{field}")
    return sorted(missing)


@pytest.mark.parametrize("added", ADDED, ids=lambda each: f"{each.kind.__name__}.{each.field}")
def test_an_added_field_keeps_its_default_and_its_stored_form(added):
    records = records_in([DEFAULTS, EVERY_FIELD, HISTORY])
    plain = next(record for record in records if type(record) is added.kind)
    assert getattr(plain, added.field) == added.default
    record = plain._replace(**{added.field: added.value})
    stored = json.loads(json.dumps(codec.encode(plain))) | {added.field: json.loads(added.stored)}
    assert json.loads(json.dumps(codec.encode(record))) == stored
    assert codec.decoder(added.kind)(stored) == record


@pytest.mark.parametrize("table", ADDED_ROWS)
def test_an_added_table_keeps_its_name_and_its_stored_form(table, tmp_path):
    row, stored = ADDED_ROWS[table]
    assert all(getattr(row, field) != default for field, default in row._field_defaults.items())
    assert (json.loads(json.dumps(codec.encode(row))), codec.encode(type(row)())) == (json.loads(stored), {})
    with opened(tmp_path) as checkpoint:
        checkpoint.load()
        checkpoint.commit([(table, "key", row)])
    with opened(tmp_path) as checkpoint:
        assert checkpoint.load().tables[table].rows == {"key": row}


def test_every_stored_field_has_a_fixture_off_its_default():
    missing = fields_without_example([EVERY_FIELD, HISTORY, UNDO_WRITES, MANIFEST], at_default=False)
    assert missing == [], "add a line for each to tests/formats/added.py"


def test_every_default_in_the_checkpoint_has_a_fixture():
    missing = fields_without_example(DEFAULTS, at_default=True)
    assert missing == [], "add a line for each to tests/formats/added.py"
