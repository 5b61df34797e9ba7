"""`bayplan-runtime`, for the three calls that its script hands over. It imports only what is written in C."""

import posix

from agent.errors import Refusal
from agent.hooks import bypass
from agent.hooks.oci import client, runtime
from agent.hooks.oci.arguments import Command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from agent.hooks.oci.offline import Offline

# The runtime has to run under these to pass them on. A limit on memory, threads or time could end it.
_INHERITABLE = ("core", "locks", "memlock", "msgqueue", "nice", "nofile", "rtprio", "rttime", "sigpending")


def main(arguments: list[str]) -> "NoReturn":
    run_dir, state_dir, real, *words = arguments
    call = Command(words)
    wrapper = _Wrapper(run_dir, state_dir, real, call)
    step = {"create": wrapper.create, "update": wrapper.update, "delete": wrapper.delete}.get(call.command)
    if not (step and call.id):
        runtime.become(real, words)
    if bypass.is_on(run_dir, state_dir):
        step = wrapper.let_through
    try:
        runtime.end_as(step())
    except Refusal as refusal:
        _complain(call, client.shown(refusal))
        posix._exit(1)


class _Wrapper:
    """Each step returns the runtime's wait status, or becomes the runtime if nothing is to follow."""

    def __init__(self, run_dir: str, state_dir: str, real: str, call: Command) -> None:
        self._run_dir, self._state_dir, self._real, self._call = run_dir, state_dir, real, call

    def let_through(self) -> int:
        call, line = self._call, ""
        status = runtime.run(self._real, call.words)
        if call.command == "create" and not status:
            line = f"{call.id} {self._bundle()}"
        if call.command == "delete" and not status:
            self._keep_for_exec({})
        client.note_missed(self._run_dir, line)
        if not bypass.is_on(self._run_dir, self._state_dir):  # it was turned off meanwhile
            self._tell("missed")
        return status

    def create(self) -> int:
        call = self._call
        bundle = self._bundle()
        path = _absolute(call.value("config") or "config.json", bundle)
        spec = _read(path, "give the runtime a bundle with a config.json")
        try:
            answer = self._ask("create", bundle=bundle, spec=spec)
        except client.Unreachable as why:
            answer = self._stand_in(why).create(bundle, spec)
        if "spec" in answer:
            _replace(path, spec := answer["spec"])
        if not answer.get("follow"):
            runtime.become(self._real, call.words)
        if status := runtime.run(self._real, call.words):
            self._tell("failed")
            return status
        try:
            try:
                if "missed" in answer:
                    raise client.Unreachable(answer["missed"])
                self._ask("created", bundle=bundle, spec=spec)
            except client.Unreachable as why:
                self._stand_in(why).created(bundle, spec)
                self._tell("missed")  # in case the agent is back by now
        except Refusal:
            runtime.run(self._real, [*call.before, "delete", "--force", call.id])
            self._tell("failed")
            raise
        self._keep_for_exec(answer.get("rlimits", {}))
        return 0

    def _keep_for_exec(self, limits: dict[str, tuple[int, int]]) -> None:
        """containerd and CRI-O build an exec from their own copy of the spec. The script reads this file."""
        words = [f"--{kind}={soft}:{hard}" for kind, (soft, hard) in limits.items() if kind in _INHERITABLE]
        path = f"{self._run_dir}/limits.{self._call.id}"
        try:
            if not words:
                return posix.unlink(path)
            with open(path, "w") as file:
                print(*words, file=file)
        except OSError:
            return None

    def update(self) -> int:
        call, words = self._call, self._call.words
        if source := call.value("resources"):
            wanted = _read(0 if source == "-" else source, "give --resources a JSON file")
            try:
                answer = self._ask("update", resources=wanted)
            except client.Unreachable as why:
                answer = self._stand_in(why).update(wanted)
            # The standard input has been read, so it has to be made anew even if nothing changes.
            memory = posix.memfd_create("resources", 0)
            posix.pwrite(memory, answer.get("resources", wanted), 0)
            if source == "-":
                posix.dup2(memory, 0)
                posix.close(memory)
            else:
                words = call.with_value("resources", f"/proc/self/fd/{memory}")
            if not answer.get("follow"):
                runtime.become(self._real, words)
        status = runtime.run(self._real, words)
        self._tell("not updated" if status else "updated")
        return status

    def delete(self) -> int:
        status = runtime.run(self._real, self._call.words)
        if not status:
            self._keep_for_exec({})
        self._tell("deleted")
        return status

    def _bundle(self) -> str:
        return _absolute(self._call.value("bundle") or ".")

    def _ask(self, step: str, **facts: bytes | str) -> "dict[str, Any]":
        return client.ask(self._run_dir, step, client.PATIENCE, id=self._call.id, **facts)

    def _tell(self, step: str) -> None:
        """What has happened stands, whatever the agent says. If it misses this, it finds out by itself."""
        try:
            client.ask(self._run_dir, step, client.SHORT_PATIENCE, id=self._call.id)
        except (client.Unreachable, Refusal):
            return

    def _stand_in(self, why: Exception) -> "Offline":
        from agent.hooks.oci.offline import Offline

        return Offline(self._run_dir, self._state_dir, self._call.id, str(why))


def _absolute(path: str, folder: str = "") -> str:
    return path if path.startswith("/") else f"{folder or posix.getcwd()}/{path}"


def _read(source: str | int, remedy: str) -> bytes:
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            return file.read()
    except OSError as error:
        raise Refusal(f"cannot read {source or 'the standard input'}: {error.strerror}; {remedy}") from None


def _replace(path: str, content: bytes) -> None:
    """A spec may hold secrets, so the new file is never open to more users than the old."""
    draft = f"{path}.bayplan"
    try:
        old = posix.stat(path)
        with open(posix.open(draft, posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC, 0o600), "wb") as file:
            posix.fchown(file.fileno(), old.st_uid, old.st_gid)
            posix.fchmod(file.fileno(), old.st_mode & 0o777)
            file.write(content)
        posix.replace(draft, path)
    except OSError as error:
        raise Refusal(f"cannot replace {path}: {error.strerror}; make the bundle writable") from None


def _complain(call: Command, line: str) -> None:
    """containerd and Podman show what is in the runtime's log; CRI-O and a shell, its standard error."""
    import contextlib
    import json
    import time

    with contextlib.suppress(OSError):
        posix.write(2, f"{line}\n".encode(errors="replace"))
    if path := call.value("log").removeprefix("file:"):
        entry = {"level": "error", "msg": line, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
        with contextlib.suppress(OSError), open(path, "a", errors="replace") as log:
            print(json.dumps(entry) if call.value("log-format") == "json" else line, file=log)
