"""Starts the agent when its socket is used, as systemd does, and injects the faults that the test sets.

Each agent is a fork of this process, which has the imports behind it: a start takes a tenth of the time.
"""

import ctypes
import gc
import mmap
import os
import select
import signal
import socket
import sqlite3
import sys
import time
import traceback
from pathlib import Path

import anyio

from agent import files
from agent.daemon import background
from agent.daemon import main as daemon
from agent.daemon.loop import ServeLoop
from agent.doors.dispatch import Dispatcher
from agent.hooks import protocol
from agent.hooks.relay.agent_queue import AWAITED
from agent.state.database import Database
from agent.state.undo import Undo
from tests.fakes.kernel import SharedKernel

PLACES = "at a commit", "inside a commit", "at a kernel write", "at a file write", "at a reply", "elsewhere"


class FaultControls(ctypes.Structure):
    """Shared by the test, the supervisor and the agent."""

    _fields_ = (
        ("kill_countdown", ctypes.c_int),  # the agent is killed at the point that takes this to zero
        ("next_kill_countdown", ctypes.c_int),  # for its successor
        ("anywhere", ctypes.c_bool),  # the points are all calls of functions, not just the writes
        ("stalled", ctypes.c_bool),  # writes to the state directory hang
        ("broken", ctypes.c_bool),  # the agent exits before it has done anything
        ("paused", ctypes.c_bool),  # a new agent waits before it opens anything
        ("short_rechecks", ctypes.c_bool),  # rechecks of the host do not delay the idle exit
        ("ready", ctypes.c_bool),
        ("agent", ctypes.c_int),
        ("starts", ctypes.c_int),
        ("idle_exits", ctypes.c_int),  # idle exits that have begun
        ("kills", ctypes.c_int * len(PLACES)),
    )

    @classmethod
    def of(cls, folder):
        with open(f"{folder}/controls", "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


class FaultInjector:
    """Lives in the agent's process."""

    def __init__(self, controls, state):
        self._controls, self._state, self._exempt = controls, state, False
        self._surround(Database, "commit", "at a commit", lambda copy, *_: copy.path)
        self._surround(files, "set_attribute", "at a kernel write")
        for name in "replace", "mkdir", "unlink", "rmdir", "chmod":
            self._surround(os, name, "at a file write", lambda path, *_: str(path))
        self._surround(Undo, "_append", "at a file write")
        self._surround(socket.socket, "send", "at a reply")
        if controls.short_rechecks:
            background._RECHECK_DELAYS = (0.01,)
        connect, handle, stop = sqlite3.connect, Dispatcher.handle, ServeLoop.stop

        def traced_connect(*arguments, **options):
            connection = connect(*arguments, **options)
            connection.set_trace_callback(lambda _: self._point("inside a commit"))
            return connection

        def watched_handle(doors, kind, body, reply_early):
            # After two deaths at such an event the relay asks for a Synchronize, but takes seconds over it.
            self._exempt = kind & protocol.KIND not in (*AWAITED, protocol.CONFIGURE) and kind > protocol.KIND
            sys.setprofile((lambda *_: self._point("elsewhere")) if controls.anywhere else None)
            try:
                return handle(doors, kind, body, reply_early)
            finally:
                sys.setprofile(None)

        def slow_stop(service):
            controls.idle_exits += 1
            time.sleep(0.002)  # the decision is made; this widens the gap before the BYE frame
            stop(service)

        sqlite3.connect, Dispatcher.handle, ServeLoop.stop = traced_connect, watched_handle, slow_stop

    def _surround(self, owner, name, place, path_of=None):
        original = getattr(owner, name)

        def surrounded(*arguments, **options):
            while self._controls.stalled and path_of and path_of(*arguments).startswith(self._state):
                time.sleep(0.005)
            self._point(place)
            result = original(*arguments, **options)
            self._point(place)
            return result

        setattr(owner, name, surrounded)

    def _point(self, place):
        controls = self._controls
        if self._exempt or not controls.kill_countdown or controls.anywhere != (place == "elsewhere"):
            return
        if controls.kill_countdown > 1:
            controls.kill_countdown -= 1
            return
        controls.kills[PLACES.index(place)] += 1
        controls.next_kill_countdown, controls.kill_countdown = 0, controls.next_kill_countdown
        os.kill(os.getpid(), signal.SIGKILL)


def _run_agent(folder, controls, listener):
    status = 1
    try:
        controls.agent = os.getpid()  # the supervisor sets it too, but perhaps only after the check below
        while controls.paused:
            time.sleep(0.001)
        if not controls.broken:
            FaultInjector(controls, f"{folder}/state")
            os.dup2(listener, 3)
            os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1", LISTEN_FDNAMES="events")
            status = daemon.main(["--config", f"{folder}/config.toml"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main(folder, listener):
    placeholder = os.open(os.devnull, os.O_RDONLY)  # keeps descriptor 3 for the agent's socket
    assert placeholder == 3
    controls = FaultControls.of(folder)
    SharedKernel(folder / "root").serve_this_process()
    anyio.run(anyio.sleep, 0)
    gc.freeze()
    os.environ["BAYPLAN_PARENT"] = str(os.getpid())
    controls.ready = True
    # The end of the input is the end of the test, however that came about.
    while 0 not in select.select([0, listener], [], [])[0]:
        if not (pid := os.fork()):
            _run_agent(folder, controls, listener)
        controls.agent, controls.starts = pid, controls.starts + 1
        status = os.waitpid(pid, 0)[1]
        controls.agent = 0
        time.sleep(0.02 if os.WIFEXITED(status) and os.WEXITSTATUS(status) else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
