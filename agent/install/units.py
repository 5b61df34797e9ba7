"""Enabling, starting and stopping bayplan's units."""

import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from agent.cgroups.own_slice import NAME as SLICE
from agent.install import systemctl

AGENT = "bayplan.service"
RELAY = "bayplan-relay.service"
EXTENSION = "bayplan-extension.service"
_EVENT_SOCKET = "bayplan.socket"
_CHECK_TIMER = "bayplan-reconcile.timer"
_TRIGGERS = (".socket", ".timer", ".path")


def triggers(texts: Mapping[str, str]) -> list[str]:
    """The units that every installation enables. They start the services."""
    return [
        name for name, text in texts.items() if name.endswith(_TRIGGERS) and "[Install]" in text.splitlines()
    ]


def among(paths: Iterable[Path], folder: Path) -> list[str]:
    """The names of the units in the folder, among these paths."""
    return sorted({it.name for it in paths if it.parent == folder and it.suffix in (".service", *_TRIGGERS)})


def start(texts: Mapping[str, str], changed: Collection[str]) -> None:
    """A socket whose unit is the same stays open, so no event finds it closed."""
    wanted = triggers(texts)
    systemctl.run("enable", *wanted)  # which reloads systemd too
    # The next event or command starts the new version. The extension's unit may be what runs this.
    services = (name for name in texts if name.endswith(".service") and name not in (RELAY, EXTENSION))
    systemctl.run("stop", *map(_with_instances, services))
    if changed_triggers := [name for name in wanted if name in changed]:
        systemctl.run("restart", *changed_triggers)
    systemctl.run("start", *wanted)


def keep_periodic_check() -> None:
    """Without a reload. The timer of release 0.1.0 cannot be enabled, and only its own agent started it."""
    systemctl.run("add-wants", "--no-reload", "timers.target", _CHECK_TIMER)
    systemctl.run("start", _CHECK_TIMER)


def has_restart_signal() -> bool:
    """systemd has it from version 244 on."""
    return not systemctl.is_running() or bool(systemctl.show(RELAY, "RestartKillSignal"))


def start_relay(*, wait: bool) -> None:
    """By a restart: after a stop, systemd would close the connection that it keeps for the relay."""
    systemctl.run("enable", RELAY)
    systemctl.run("restart", *(() if wait else ("--no-block",)), RELAY)


def stop_and_disable(names: Collection[str]) -> None:
    """Call it before their files are removed."""
    if names and systemctl.is_running():
        systemctl.run("stop", *map(_with_instances, sorted(names, key=_stop_order)))
    if names:
        systemctl.run("disable", "--no-reload", *names)


def remove_slice(host_root: str) -> None:
    """Once its units are stopped. It has no file, but systemd keeps the CPUs that the agent has given it."""
    if systemctl.is_running():
        systemctl.run("stop", SLICE)
    shutil.rmtree(Path(host_root, f"run/systemd/system.control/{SLICE}.d"), ignore_errors=True)


def _stop_order(name: str) -> tuple[bool, bool, bool]:
    """Timers and paths, the socket for events, the other sockets, and last the services.

    systemctl queues one stop after the other, and stopping either of the agent's sockets stops the agent. If
    the relay could still connect then, the agent would start again, which cancels the stop of that socket.
    """
    return name.endswith(".service"), name.endswith(".socket"), name != _EVENT_SOCKET


def _with_instances(name: str) -> str:
    return name.replace("@.", "@*.")
