import tempfile
from pathlib import Path

import pytest

from agent.install import programs
from tests.install.helpers import Node


@pytest.fixture
def folder(monkeypatch):
    """Stands for the host's root, with no runtime in it yet."""
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        root = Path(name)
        root.chmod(0o755)
        monkeypatch.setattr(programs, "FOLDER", root / "local")
        monkeypatch.setattr(programs, "SPARE", root / "spare")
        monkeypatch.setattr(programs, "SEARCH", f"{root}/local:{root}/bin")
        yield root


@pytest.fixture
def node(folder, monkeypatch):
    made = Node(folder, monkeypatch)
    yield made
    made.close()
