"""bayplan's own part of the packages: the wheel's files with their bytecode, and the manual."""

import email
import gzip
import zipfile
from pathlib import Path

from packages import base, standard_library, tools
from packages.target import ENV, INTERPRETER, SITE

CHECKOUT = Path(__file__).parents[1]


def add_code(root: Path, wheel: Path, native_base: Path) -> str:
    """Returns the version."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(root / ENV / SITE)
    base.compile_below(root, _python(native_base))
    standard_library.check(_python(native_base), root / ENV / SITE / "agent")
    (metadata,) = (root / ENV / SITE).glob("bayplan-*/METADATA")
    return str(email.message_from_bytes(metadata.read_bytes())["Version"])


def add_manual(root: Path, code: Path, native_base: Path) -> None:
    """Made by the packaged code on the packaged interpreter, which shows that no command lacks a module."""
    share = root / "usr/share"
    tools.run(_python(native_base), "-E", "-s", "-m", "agent.manual", share, cwd=code / ENV / SITE)
    for page in list(share.glob("man/man*/*")):
        page.with_name(f"{page.name}.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
    for name in "docs", "deploy", "README.md", "CHANGELOG.md":
        tools.copy(CHECKOUT / name, share / "doc/bayplan" / name)


def _python(native_base: Path) -> Path:
    return native_base / "root" / ENV / INTERPRETER
