"""The checks that a build makes, and the digest of an environment."""

import sys
from pathlib import Path

import pytest

from packages import base, contents, elf, standard_library, target, tools
from packages.elf import Needs
from tests.fakes.machines import put

AMD64 = target.ARCHITECTURES["amd64"]
LIBRARY = Needs(AMD64.elf, ("libc.so.6", "ld-linux-x86-64.so.2"), ("GLIBC_2.2.5", "GLIBC_2.28", "GCC_3.0"))


@pytest.mark.parametrize(
    ("needs", "fault"),
    [
        (LIBRARY._replace(libraries=("libz.so.1",), search=("$ORIGIN/..",)), None),
        (LIBRARY._replace(libraries=("libz.so.1",)), "needs libz.so.1"),
        (LIBRARY._replace(libraries=("libcrypt.so.1",), search=("$ORIGIN/..",)), "needs libcrypt.so.1"),
        (LIBRARY._replace(versions=("GLIBC_2.29",)), "needs GLIBC_2.29"),
        (LIBRARY._replace(versions=("GLIBC_ABI_DT_RELR",)), "needs GLIBC_ABI_DT_RELR"),
        (LIBRARY._replace(machine="EM_AARCH64"), "is for EM_AARCH64"),
    ],
)
def test_a_file_that_the_oldest_host_could_not_load_is_named(needs, fault):
    faults = elf.faults({"lib/libz.so.1": LIBRARY, "lib/modules/a.so": needs}, AMD64)
    assert [it.partition(",")[0] for it in faults] == ([f"lib/modules/a.so {fault}"] if fault else [])


def test_the_needs_of_a_real_program_are_read():
    needs = elf.read(Path(sys.executable))
    assert needs.machine == target.native().elf and "libc.so.6" in needs.libraries
    assert any(version.startswith("GLIBC_2.") for version in needs.versions)
    assert elf.read(Path(__file__)) is None


def test_a_name_that_the_interpreter_lacks_stops_the_build(tmp_path):
    put(tmp_path, "careful.py", "import os, rich\nos.getpid, rich.any, hasattr(os, 'new') and os.new")
    standard_library.check(Path(sys.executable), tmp_path)
    put(tmp_path, "late/careless.py", "def later():\n    import os\n    os.new()")
    with pytest.raises(tools.BuildError, match=r"lacks os\.new;"):
        standard_library.check(Path(sys.executable), tmp_path)


def test_a_path_of_this_machine_stops_the_build(tmp_path):
    put(tmp_path, "root/script", "#!/scratch/bin/python")
    base.check_no_trace(tmp_path, Path("/elsewhere"))
    with pytest.raises(tools.BuildError, match="script names /scratch"):
        base.check_no_trace(tmp_path, Path("/scratch"))


def test_build_follows_the_base_and_the_names_and_texts_of_the_code(tmp_path_factory):
    def build(layer, name, text):
        folder = tmp_path_factory.mktemp("build")
        put(folder, "root.tar", layer)
        put(folder / "code", name, text)
        contents.add_build(folder / "code", folder)
        return (folder / "code" / target.ENV / "BUILD").read_text()

    assert build("1", "a", "x") == build("1", "a", "x")
    assert len({build("1", "a", "x"), build("2", "a", "x"), build("1", "b", "x"), build("1", "a", "y")}) == 4
