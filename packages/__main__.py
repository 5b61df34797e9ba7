"""Builds the packages from bayplan's wheel. Each brings its own interpreter."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packages import base, contents, deb, image, own, rpm, sysext, target, tools

FORMATS = {"deb": deb.build, "rpm": rpm.build, "sysext": sysext.build, "image": image.build}


def build(arguments: argparse.Namespace, scratch: Path) -> Iterator[Path]:
    native = target.native()
    architecture = target.ARCHITECTURES.get(arguments.architecture, native)
    native_base = arguments.base or _new_base(scratch, native)
    its_base = native_base if architecture == native else _new_base(scratch, architecture)
    code, manual = scratch / "own/code", scratch / "own/manual"
    version = own.add_code(code, arguments.wheel, native_base)
    own.add_manual(manual, code, native_base)
    contents.add_build(code, its_base)
    base.check_no_trace(scratch / "own", scratch)
    whole = contents.Contents(version, architecture, its_base, code, manual, arguments.quick)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.format or FORMATS:
        with tempfile.TemporaryDirectory(dir=scratch) as its_scratch:
            yield FORMATS[name](whole, Path(its_scratch), arguments.folder)


def _new_base(scratch: Path, architecture: target.Architecture) -> Path:
    tools.say(f"fetching the interpreter and the dependencies for {architecture.debian}")
    base.build(scratch / architecture.debian, architecture)
    return scratch / architecture.debian


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m packages", description=__doc__)
    parser.add_argument("wheel", type=_absolute)
    parser.add_argument("folder", type=_absolute)
    parser.add_argument("--format", action="append", choices=FORMATS, help="by default all")
    parser.add_argument("--architecture", choices=target.ARCHITECTURES, help="by default this machine's")
    parser.add_argument("--base", type=_absolute, help="what `python -m packages.base` has built")
    parser.add_argument("--quick", action="store_true", help="compress little or nothing")
    arguments = parser.parse_args()
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for package in build(arguments, Path(scratch)):
                print(package, flush=True)
    except (tools.BuildError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
