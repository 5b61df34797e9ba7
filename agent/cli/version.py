"""`bayplan --version`."""

from argparse import Namespace
from importlib import metadata


def run(arguments: Namespace) -> None:
    print("bayplan", metadata.version("bayplan"))
