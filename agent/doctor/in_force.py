"""The configuration that the agent goes by, for a command that does not ask it."""

from typing import NamedTuple

from agent import config_files
from agent.errors import SetupError
from agent.policy import config
from agent.policy.config import Config


class InForce(NamedTuple):
    texts: dict[str, str]  # of the files on disk, or if those are wrong of the last good ones
    config: Config  # parsed from those
    error: str  # in the files on disk
    last_good: dict[str, str] | None  # the texts that the agent last put in force


def read(main: str, candidate: dict[str, str] | None = None) -> InForce:
    """The texts of a candidate stand in for all the files."""
    last_good = config_files.last_good(main)
    try:
        texts = candidate or config_files.read(main)
        return InForce(texts, config_files.check(texts), "", last_good)
    except SetupError as error:
        texts = last_good or {}
        return InForce(texts, config.parse(texts), str(error), last_good)
