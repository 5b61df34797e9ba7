"""The working tree's chart, and the real Helm."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from testnode import controllers, host

CHART = host.CHECKOUT / "deploy/chart"
RELEASE = NAMESPACE = "bayplan"


def run(programs: Path, *arguments: str | Path, values: Any = None) -> str:
    """`programs` is the folder with Helm. It keeps no files of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        if values is not None:
            Path(scratch, "values.yaml").write_text(values if isinstance(values, str) else json.dumps(values))
            arguments += (f"--values={scratch}/values.yaml",)
        environment = {"PATH": os.environ["PATH"], "HOME": scratch}
        return host.run(programs / "helm", f"--namespace={NAMESPACE}", *arguments, env=environment)


def upgrade(plane: controllers.ControlPlane, values: Any, *options: str) -> str:
    """Installs the release if there is none."""
    words = "upgrade", "--install", "--create-namespace", f"--kubeconfig={controllers.kubeconfig(plane)}"
    return run(plane.parts.kubernetes, *words, RELEASE, CHART, *options, values=values)


def uninstall(plane: controllers.ControlPlane, *options: str) -> str:
    words = "uninstall", f"--kubeconfig={controllers.kubeconfig(plane)}", "--timeout=20m"
    return run(plane.parts.kubernetes, *words, RELEASE, *options)
