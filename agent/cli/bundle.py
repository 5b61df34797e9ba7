"""`bayplan bundle`."""

import contextlib
import io
import os
import sys
import tarfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import BinaryIO

from agent.bundle import contents
from agent.bundle.contents import Member
from agent.errors import SetupError
from agent.text import printable

_FOLDER = "bayplan-bundle"
_ABOUT = """\
It holds the version, the configuration, the checkpoint, the undo records, the fallback file, the history,
the output of status and doctor, bayplan's journal, the state of its units, and the machine's topology.
It names this host, and its namespaces, pods, containers and devices. It has no container's command line or
files. The values of resource plugins' variables are redacted, and so is what looks like a credential.
Look through it before you publish it.
"""
_REPLAY = "To try manifests on this machine: bayplan simulate --sysfs machine MANIFEST...\n"


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a new file, or - for standard output; default: bayplan-DATE-TIME.tar.gz",
    )
    parser.epilog = _ABOUT


def run(arguments: Namespace) -> None:
    path = arguments.file or time.strftime("bayplan-%Y%m%d-%H%M%S.tar.gz")
    if path == "-" and sys.stdout.isatty():
        raise SetupError("an archive is not for a terminal; name a file, or redirect the output")
    try:
        with contextlib.ExitStack() as undo:
            if path == "-":
                file = sys.stdout.buffer
            else:  # never through a link or into a file that others may read
                file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
                undo.callback(os.unlink, path)
            with file:
                missing = _pack(file, contents.collect(os.path.abspath(arguments.config)))
            undo.pop_all()
    except FileExistsError:
        raise SetupError(f"{path} exists; name a new file") from None
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; name a file elsewhere") from None
    place = "standard output" if path == "-" else path
    print(
        f"Wrote the bundle to {place}.\n{_ABOUT}{missing}", end="", file=sys.stderr if path == "-" else None
    )


def _pack(file: BinaryIO, members: Iterable[Member]) -> str:
    """Returns a line for each thing that is missing."""
    missing = ""
    with tarfile.open(fileobj=file, mode="w|gz") as archive:
        for member in members:
            if member.failure:
                missing += printable(f"missing: {member.name}: {member.failure}") + "\n"
            if member.data or not member.failure:
                _add(archive, member)
        _add(archive, Member("README.txt", f"This is a bayplan bundle.\n{_ABOUT}{_REPLAY}{missing}".encode()))
    return missing


def _add(archive: tarfile.TarFile, member: Member) -> None:
    info = tarfile.TarInfo(f"{_FOLDER}/{member.name}")
    info.size, info.mode, info.mtime = len(member.data), 0o600, int(time.time())
    if member.link:
        info.type, info.linkname = tarfile.SYMTYPE, member.link
    archive.addfile(info, io.BytesIO(member.data))
