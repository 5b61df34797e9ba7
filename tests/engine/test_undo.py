"""The file of undo records."""

import os

import pytest

from agent.state.undo import FILE, Record, Undo


def record(value, kind="quotas"):
    return Record(kind, "before", str(value))


def reopened(folder):
    return Undo(str(folder), "boot")


def test_a_write_costs_only_its_own_records_and_the_file_stays_small(tmp_path):
    undo, file = reopened(tmp_path), tmp_path / FILE
    undo.write({f"/proc/irq/{number}": record(number, "interrupts") for number in range(1000)})
    whole, sizes = file.stat(), []
    undo.write({"pod": record("max")})
    assert file.stat().st_ino == whole.st_ino
    assert file.stat().st_size < whole.st_size + 100
    for number in range(2000):
        undo.write({f"pod{number}": record(number), f"pod{number - 1}": None})
        sizes.append(file.stat().st_size)
    assert max(sizes) < whole.st_size + 20_000
    undo.write({"/proc/irq/7": record(7)})
    for each in undo, reopened(tmp_path):
        assert each.of("quotas").keys() == {"pod", "pod1999", "/proc/irq/7"}
        assert (len(each.of("interrupts")), each.records) == (999, undo.records)


def test_a_write_that_was_cut_short_at_any_byte_has_not_happened(tmp_path):
    undo, file = reopened(tmp_path), tmp_path / FILE
    undo.write({"a": record(1)})
    undo.write({"b": record(2)})
    before, start = dict(undo.records), file.stat().st_size
    undo.write({"a": None, "c": record(3)})
    text = file.read_bytes()
    for end in range(start, len(text)):
        file.write_bytes(text[:end])
        undo = reopened(tmp_path)
        assert undo.records == before
        undo.write({"d": record(4)})
        assert reopened(tmp_path).records == before | {"d": record(4)}


@pytest.mark.parametrize("mishap", ["removed", "short", "full"])
def test_no_record_is_lost_when_a_line_cannot_be_added(tmp_path, monkeypatch, mishap):
    undo, write = reopened(tmp_path), os.write
    undo.write({"a": record(1)})

    def partly(descriptor, data):
        monkeypatch.undo()
        written = write(descriptor, data[:5])
        if mishap == "full":
            raise OSError(28, "No space left on device")
        return written

    if mishap == "removed":
        (tmp_path / FILE).unlink()
    else:
        monkeypatch.setattr(os, "write", partly)
    if mishap == "full":
        with pytest.raises(OSError, match=FILE):
            undo.write({"b": record(2)})
    undo.write({"b": record(2)})
    undo.write({"c": record(3)})
    assert reopened(tmp_path).records == {"a": record(1), "b": record(2), "c": record(3)}
