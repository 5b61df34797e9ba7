"""The I/O around the fallback rule, for the relay and the OCI clients. It imports only modules in C."""

import _json

from agent.halt import halt
from agent.hooks import protocol
from agent.hooks.fallback_rule import Rules, Verdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

REMEDY = "the kubelet will try again, and `journalctl -u 'bayplan*'` on the node shows what is wrong"


def read_rules(directories: list[str], log: "Callable[[str], None]") -> Rules | None:
    """From the first usable fallback file. Without one, every container passes unchanged."""
    for directory in directories:
        path = f"{directory}/{protocol.FALLBACK}"
        try:
            with open(path, "rb") as file:
                return Rules(parse_json(file.read().decode()))
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log(f"ignoring {path} until the agent writes it again: {error}")
    return None


def refuse(name: str, verdict: Verdict) -> str:
    """Kills the container's processes if the verdict says so, and returns the sentence for the runtime."""
    reason = verdict.refusal
    if error := halt(verdict.halt):
        reason += f" and cannot be halted ({error})"
    return f"container {name!r} {reason}, but the node's agent is not answering; {REMEDY}"


class _ScannerSettings:
    """What the C scanner reads from a decoder. The json package around it would bring in re and enum."""

    strict = True
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = parse_constant = float


def parse_json(text: str) -> object:
    settings: Any = _ScannerSettings
    try:
        return _json.make_scanner(settings)(text.lstrip(), 0)[0]
    # Python 3.11 raises SystemError when the json package is not there to describe the mistake.
    except (StopIteration, SystemError, RecursionError):
        raise ValueError("it is not JSON") from None
