"""The kernel's formats: trace pages, and the files of /proc."""

import struct

import pytest

from agent.noise import procfs, ring
from agent.noise.procfs import Boot, Row, Throttling
from agent.noise.ring import LOST, Event
from agent.topology.cpulist import parse

PAGES = ring.Pages("""
	field: u64 timestamp;	offset:0;	size:8;	signed:0;
	field: local_t commit;	offset:8;	size:8;	signed:1;
	field: int overwrite;	offset:8;	size:1;	signed:1;
	field: char data;	offset:16;	size:4080;	signed:0;
""")
FORMAT = """name: moved
ID: 7
format:
	field:unsigned short common_type;	offset:0;	size:2;	signed:0;
	field:int common_pid;	offset:4;	size:4;	signed:1;

	field:char comm[16];	offset:8;	size:16;	signed:0;
	field:__data_loc char[] path;	offset:24;	size:4;	signed:0;
"""
LAYOUTS = {7: ring.Layout("moved", FORMAT, ("path", "common_pid", "comm"))}
HOSTILE = b") R 1\n\xff\x1b pid=2"


def entry(delta, path=b"/abc", kind=7):
    data = struct.pack("=HHI16sI", kind, 0, 42, HOSTILE, len(path) << 16 | 28) + path
    if len(data) > 112:
        return struct.pack("=II", delta << 5, len(data) + 4) + data
    return struct.pack("=I", delta << 5 | len(data) // 4) + data


def events(*entries, flags=0):
    data = b"".join(entries)
    page = struct.pack("=QQ", 1000, len(data) | flags) + data + entry(1)  # what follows the end is old
    return PAGES.events(page, 3, LAYOUTS)


def test_fields_come_in_the_order_asked_for_and_a_name_stays_bytes():
    long = b"/" + b"x" * 199
    name = HOSTILE.ljust(16, b"\0")
    assert events(entry(5), entry(1, kind=8), entry(2, long)) == [
        Event(1005, 3, "moved", [b"/abc", 42, name]),
        Event(1008, 3, "moved", [long, 42, name]),
    ]
    assert ring.text(name) == ") R 1\n\\xff\x1b pid=2"


def test_times_follow_extensions_stamps_and_discarded_entries():
    extension, stamp = struct.pack("=II", 1 << 5 | 30, 2), struct.pack("=II", 9 << 5 | 31, 5)
    discarded, end = struct.pack("=II8x", 1 << 5 | 29, 12), struct.pack("=I", 29)
    found = events(extension, entry(0), stamp, entry(0), discarded, entry(1), end, entry(1))
    assert [each.time for each in found] == [1001 + (2 << 27), 9 + (5 << 27), 11 + (5 << 27)]


def test_a_page_says_when_events_before_it_were_overwritten():
    assert [each.name for each in events(entry(1), flags=0xFFFFFFFFC0000000)] == [LOST, "moved"]


def test_a_format_that_lacks_a_field_is_refused():
    with pytest.raises(ValueError, match="moved has an unknown format"):
        ring.Layout("moved", FORMAT, ("pid",))


def test_interrupts_have_columns_for_online_cpus_only():
    text = """CPU0       CPU2       CPU3
  24:     1     2     3  PCI-MSIX-0000:80:00.0   0-edge      PCIe PME, aerdrv
 LOC:     4     5     6   Local timer interrupts
 ERR:     7"""
    assert procfs.parse_table(text, parse("1-2")) == {
        "24": Row({2: 2}, "PCIe PME, aerdrv", "PCI-MSIX-0000:80:00.0 0-edge"),
        "LOC": Row({2: 5}, "Local timer interrupts"),
    }


def test_a_table_may_have_hundreds_of_columns():
    text = " ".join(f"CPU{cpu}" for cpu in range(768)) + "\n RCU: " + " ".join(map(str, range(1, 769)))
    assert procfs.parse_table(text, parse("9,767")) == {"RCU": Row({9: 10, 767: 768})}


def test_a_name_cannot_imitate_the_fields_of_stat():
    fields = [b"0"] * 50
    fields[6], fields[19], fields[36] = b"%d" % 0x200000, b"77", b"5"
    stat = procfs.parse_stat(b"12 (" + HOSTILE + b") " + b" ".join(fields))
    assert stat[:4] == (ring.text(HOSTILE), 5, 77, True)
    assert procfs.parse_stat(b"") is None


def test_steal_time_and_throttling_are_in_nanoseconds():
    stat = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu1 1 1 1 1 1 1 1 2 0 0\ncpu11 1 1 1 1 1 1 1 3 0 0\nintr 5"
    assert procfs.parse_steal(stat, parse("11")) == {11: 30_000_000}
    assert procfs.parse_throttling("nr_throttled 2\nthrottled_usec 7") == Throttling(2, 7000)
    assert procfs.parse_throttling("nr_throttled 2\nthrottled_time 7") == Throttling(2, 7)


def test_cgroups_are_read_by_hierarchy():
    text = "3:cpu,cpuacct:/a:b\n1:name=systemd:/c\n0::/d (deleted)"
    assert procfs.parse_cgroups(text) == {3: "/a:b", 1: "/c", 0: "/d"}


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("quiet isolcpus=2-3 -- rcu_nocbs=1", Boot()),
        ("isolcpus=managed_irq,domain,2-3,6 rcu_nocbs=4-N", Boot(0, parse("4-7"), parse("2-3,6"))),
        ("isolcpus=managed_irq,2-7 isolcpus=domain,6 rcu_nocbs=0-7:2/4", Boot(0, 0b110011, parse("2-7"))),
        ("rcu_nocbs=all", Boot(rcu_nocbs=parse("0-7"))),
    ],
)
def test_boot_parameters(command_line, expected):
    assert procfs.parse_boot(command_line, 0, parse("0-7")) == expected


def test_a_function_is_found_by_its_address():
    kallsyms = b"ffff0010 t first\nffff0020 t second\t[module]\nffff0030 T third\n"
    assert procfs.parse_symbols(kallsyms, [0xFFFF0010, 0xFFFF0020, 0x30]) == {
        0xFFFF0010: "first",
        0xFFFF0020: "second",
    }
