"""What the programs and libraries of an environment need, and whether the oldest host has it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

from packages import tools
from packages.target import GLIBC, Architecture

FROM_GLIBC = re.compile(r"lib(c|dl|m|pthread|resolv|rt|util)\.so\.\d|ld-linux-[\w-]+\.so\.\d")


class Needs(NamedTuple):
    machine: str
    libraries: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()  # of symbols, such as GLIBC_2.17
    search: tuple[str, ...] = ()  # its RUNPATH, or else its RPATH


def read(path: Path) -> Needs | None:
    """None if it is not an ELF file."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return None
        elf, tags, versions = ELFFile(file), [], []
        for section in elf.iter_sections():
            if isinstance(section, DynamicSection):
                tags += [vars(tag) for tag in section.iter_tags()]
            elif isinstance(section, GNUVerNeedSection):
                versions += [each.name for _, names in section.iter_versions() for each in names]

    def values(key: str) -> tuple[str, ...]:
        return tuple(value for tag in tags if key in tag for value in tag[key].split(":"))

    return Needs(elf["e_machine"], values("needed"), tuple(versions), values("runpath") or values("rpath"))


def read_all(env: Path) -> dict[str, Needs]:
    return {str(path.relative_to(env)): needs for path in tools.files(env) if (needs := read(path))}


def faults(found: Mapping[str, Needs], architecture: Architecture) -> Iterator[str]:
    """Why these files, by path below the environment, would not run on a host that has only glibc."""
    for path, needs in found.items():
        if needs.machine != architecture.elf:
            yield f"{path} is for {needs.machine}"
        for version in needs.versions:
            if version.startswith("GLIBC_") and not _is_old_enough(version):
                yield f"{path} needs {version}"
        for library in out_of_reach(path, found):
            yield f"{path} needs {library}, and would not find it in the environment"


def out_of_reach(path: str, found: Mapping[str, Needs]) -> list[str]:
    """The libraries that are neither glibc's nor on the file's own search path."""
    folders = [os.path.normpath(it.replace("$ORIGIN", os.path.dirname(path))) for it in found[path].search]
    foreign = (it for it in found[path].libraries if not FROM_GLIBC.fullmatch(it))
    return [library for library in foreign if not any(f"{it}/{library}" in found for it in folders)]


def _is_old_enough(version: str) -> bool:
    numbers = re.fullmatch(r"GLIBC_(\d+)\.(\d+)[.\d]*", version)
    return numbers is not None and (int(numbers[1]), int(numbers[2])) <= GLIBC
