"""Fetches conda-forge's builds with py-rattler, the conda project's own client. Debian has none."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from packages import tools
from packages.target import ENV, GLIBC, Architecture


class Package(NamedTuple):
    name: str
    version: str
    build: str
    licence: str
    licence_files: list[Path]
    files: frozenset[str]


def create(prefix: Path, architecture: Architecture, *specs: str) -> list[Package]:
    """In a process of its own, since rattler's threads can outlive the interpreter and crash its shutdown."""
    checkout = Path(__file__).parents[1]
    tools.run(sys.executable, "-m", "packages.conda", prefix, architecture.conda, *specs, cwd=checkout)
    return [_package(prefix, record) for record in sorted(prefix.glob("conda-meta/*.json"))]


def _package(prefix: Path, path: Path) -> Package:
    record = json.loads(path.read_text())
    texts = tools.files(Path(record["extracted_package_dir"], "info/licenses"))
    texts += [prefix / name for name in record["files"] if name.startswith("share/licenses/")]
    return Package(
        record["name"],
        record["version"],
        record["build"],
        record["license"],
        texts,
        frozenset(record["files"]),
    )


async def _install(prefix: str, platform: str, *specs: str) -> None:
    import rattler

    oldest_host = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {"__glibc": "{}.{}".format(*GLIBC), "__linux": "4.18", "__unix": "0"}.items()
    ]
    platforms = [rattler.Subdir(platform), rattler.Subdir("noarch")]
    records = await rattler.solve(["conda-forge"], specs, platforms=platforms, virtual_packages=oldest_host)
    # OpenSSL looks for its configuration and modules below the prefix, so that must be one which root owns.
    await rattler.install(
        records, prefix, platform=platforms[0], alternative_target_prefix=f"/{ENV}", show_progress=False
    )


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)
