"""The OCI image archive. It has no shell, and its environment can be copied to any folder of a host."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

from packages import tools
from packages.contents import SUMMARY, Contents, add_command
from packages.target import ENV

_TYPES = "application/vnd.oci.image"
# A first line cannot name an interpreter by a relative path, so a copy's command needs the host's shell.
_COMMAND_OF_A_COPY = """#!/bin/sh
self=$(readlink -f "$0")
exec "${self%/*}/python" -I -m agent "$@"
"""

Descriptor = dict[str, object]


def build(contents: Contents, scratch: Path, folder: Path) -> Path:
    root, layout = scratch / "root", scratch / "layout"
    add_command(root, ENV)
    tools.write(root / ENV / "bin/bayplan", _COMMAND_OF_A_COPY, 0o755)
    write_layer(scratch / "own.tar", contents.code, root)
    layers = contents.base / "root.tar", scratch / "own.tar"
    platform = {"architecture": contents.architecture.debian, "os": "linux"}
    labels = {"title": "bayplan", "description": SUMMARY, "version": contents.version}
    config = platform | {
        "config": {
            "Entrypoint": ["/usr/bin/bayplan"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {f"org.opencontainers.image.{key}": value for key, value in labels.items()},
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{tools.digest(layer)}" for layer in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPES}.manifest.v1+json",
        "config": _add_json(layout, config, "config"),
        "layers": [_add_layer(layout, layer, contents.quick) for layer in layers],
    }
    name = f"localhost/bayplan:{contents.version.replace('+', '_')}"
    # containerd reads the first, and Podman either.
    names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    entry = _add_json(layout, manifest, "manifest") | {"platform": platform, "annotations": names}
    tools.write(layout / "index.json", json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    tools.write(layout / "oci-layout", json.dumps({"imageLayoutVersion": "1.0.0"}))
    archive = folder / f"bayplan-{contents.version}-{contents.architecture.debian}.tar"
    write_layer(archive, layout)
    return archive


def write_layer(target: Path, *roots: Path) -> None:
    """A tar file of the folders, merged. The same files give the same bytes."""
    paths = {str(path.relative_to(root)): path for root in roots for path in root.rglob("*")}
    with tarfile.open(target, "w", format=tarfile.GNU_FORMAT) as archive:
        for name, path in sorted(paths.items()):
            archive.add(path, name, recursive=False, filter=_anonymous)


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def _add_json(layout: Path, content: object, kind: str) -> Descriptor:
    tools.write(layout / "draft", json.dumps(content))
    return _add_blob(layout, f"{kind}.v1+json")


def _add_layer(layout: Path, layer: Path, quick: bool) -> Descriptor:
    if quick:
        shutil.copyfile(layer, layout / "draft")
        return _add_blob(layout, "layer.v1.tar")
    (layout / "draft").write_bytes(gzip.compress(layer.read_bytes(), compresslevel=6, mtime=0))
    return _add_blob(layout, "layer.v1.tar+gzip")


def _add_blob(layout: Path, kind: str) -> Descriptor:
    """Names the draft after its digest."""
    digest, blobs = tools.digest(layout / "draft"), layout / "blobs/sha256"
    blobs.mkdir(parents=True, exist_ok=True)
    blob = (layout / "draft").rename(blobs / digest)
    return {"mediaType": f"{_TYPES}.{kind}", "digest": f"sha256:{digest}", "size": blob.stat().st_size}
