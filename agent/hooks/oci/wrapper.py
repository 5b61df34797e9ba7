"""`bayplan-runtime`, for the commands that its script passes on. It imports only modules in C."""

import posix

from agent import system_calls
from agent.errors import Refusal
from agent.hooks import bypass
from agent.hooks.oci import client, exec_affinity, runtime
from agent.hooks.oci.arguments import Command
from agent.hooks.protocol import OciStep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from agent.hooks.oci.offline import Offline

# The runtime has to run under these to pass them on. A limit on memory, threads or time could end it.
_INHERITABLE = ("core", "locks", "memlock", "msgqueue", "nice", "nofile", "rtprio", "rttime", "sigpending")


def main(arguments: list[str]) -> "NoReturn":
    run_dir, state_dir, runtime_path, *words = arguments
    command = Command(words)
    wrapper = _Wrapper(run_dir, state_dir, runtime_path, command)
    if command.name == "exec":  # it needs no agent, so it is the same under the bypass
        runtime.exec_runtime(runtime_path, _with_exec_affinity(run_dir, runtime_path, command))
    handlers = {"create": wrapper.create, "update": wrapper.update, "delete": wrapper.delete}
    handler = handlers.get(command.name)
    if not (handler and command.id):
        runtime.exec_runtime(runtime_path, words)
    if bypass.is_on(run_dir, state_dir):
        handler = wrapper.let_through
    try:
        runtime.exit_with(handler())
    except Refusal as refusal:
        _report_error(command, client.error_line(refusal))
        posix._exit(1)


def _with_exec_affinity(run_dir: str, runtime_path: str, command: Command) -> list[str]:
    """The runtime's arguments. A probe on the wrong CPU does less harm than one that fails."""
    is_crun = "crun" in runtime_path.rpartition("/")[2]
    try:
        with open(command.value("process"), "rb") as file:
            process = exec_affinity.prepare(run_dir, command.id, file.read(), is_crun=is_crun)
        return command.with_value("process", f"/proc/self/fd/{_in_memory(process)}")
    except (OSError, ValueError):
        return command.words


class _Wrapper:
    """Each handler returns the runtime's wait status, or execs the runtime if nothing is left to do."""

    def __init__(self, run_dir: str, state_dir: str, runtime_path: str, command: Command) -> None:
        self._run_dir, self._state_dir = run_dir, state_dir
        self._runtime_path, self._command = runtime_path, command

    def let_through(self) -> int:
        command, line = self._command, ""
        if command.name == "create":
            self._link_runtime()
        status = runtime.run(self._runtime_path, command.words)
        if command.name == "create" and not status:
            line = f"{command.id} {self._bundle()}"
        if command.name == "delete" and not status:
            self._remove_files()
        client.record_missed(self._run_dir, line)
        if not bypass.is_on(self._run_dir, self._state_dir):  # it was turned off meanwhile
            self._notify(OciStep.MISSED)
        return status

    def create(self) -> int:
        command = self._command
        bundle = self._bundle()
        path = _absolute(command.value("config") or "config.json", bundle)
        spec = _read(path, "give the runtime a bundle with a config.json")
        try:
            answer = self._ask(OciStep.CREATE, bundle=bundle, spec=spec)
        except client.Unreachable as why:
            answer = self._offline(why).create(bundle, spec)
        if "spec" in answer:
            spec = answer["spec"]
            try:
                _replace(path, spec)
            except Refusal:
                self._notify(OciStep.CREATE_FAILED)
                raise
        self._link_runtime()
        if not answer.get("follow"):  # the agent does not need to hear how it went
            runtime.exec_runtime(self._runtime_path, command.words)
        if status := runtime.run(self._runtime_path, command.words):
            self._notify(OciStep.CREATE_FAILED)
            return status
        try:
            self._report_created(bundle, spec, answer)
        except Refusal:
            runtime.run(self._runtime_path, [*command.global_options, "delete", "--force", command.id])
            self._notify(OciStep.CREATE_FAILED)
            raise
        self._save_exec_limits(answer.get("rlimits", {}))
        return 0

    def _report_created(self, bundle: str, spec: bytes, answer: "dict[str, Any]") -> None:
        """Raises Refusal if the container must not start."""
        try:
            if "missed" in answer:  # the agent has not answered the first step, so it is not waited for again
                raise client.Unreachable(answer["missed"])
            self._ask(OciStep.CREATED, bundle=bundle, spec=spec)
        except client.Unreachable as why:
            self._offline(why).created(bundle, spec)
            self._notify(OciStep.MISSED)  # in case the agent is back by now

    def _save_exec_limits(self, limits: dict[str, tuple[int, int]]) -> None:
        """containerd and CRI-O build an exec from their own copy of the spec. The script reads this file."""
        words = [f"--{kind}={soft}:{hard}" for kind, (soft, hard) in limits.items() if kind in _INHERITABLE]
        path = f"{self._run_dir}/limits.{self._command.id}"
        try:
            if words:
                with open(path, "w") as file:
                    print(*words, file=file)
            else:
                posix.unlink(path)
        except OSError:
            return

    def _link_runtime(self) -> None:
        """For every container, since a resize can give it a housekeeping core."""
        try:
            posix.symlink(self._runtime_path, exec_affinity.runtime_link(self._run_dir, self._command.id))
        except OSError:
            return

    def _remove_files(self) -> None:
        self._save_exec_limits({})
        try:
            posix.unlink(exec_affinity.runtime_link(self._run_dir, self._command.id))
        except OSError:
            return

    def update(self) -> int:
        command, words = self._command, self._command.words
        if source := command.value("resources"):
            wanted = _read(0 if source == "-" else source, "give --resources a JSON file")
            try:
                answer = self._ask(OciStep.UPDATE, resources=wanted)
            except client.Unreachable as why:
                answer = self._offline(why).update(wanted)
            # The standard input has been read, so it has to be replaced even if nothing changes.
            memory = _in_memory(answer.get("resources", wanted))
            if source == "-":
                posix.dup2(memory, 0)
                posix.close(memory)
            else:
                words = command.with_value("resources", f"/proc/self/fd/{memory}")
            if not answer.get("follow"):
                runtime.exec_runtime(self._runtime_path, words)
        status = runtime.run(self._runtime_path, words)
        self._notify(OciStep.UPDATE_FAILED if status else OciStep.UPDATED)
        return status

    def delete(self) -> int:
        status = runtime.run(self._runtime_path, self._command.words)
        if not status:
            self._remove_files()
        self._notify(OciStep.DELETED)
        return status

    def _bundle(self) -> str:
        return _absolute(self._command.value("bundle") or ".")

    def _ask(self, step: str, **fields: bytes | str) -> "dict[str, Any]":
        return client.ask(self._run_dir, step, client.TIMEOUT, id=self._command.id, **fields)

    def _notify(self, step: str) -> None:
        """For what has already happened, so the answer does not matter. The agent can also find it out."""
        try:
            client.ask(self._run_dir, step, client.SHORT_TIMEOUT, id=self._command.id)
        except (client.Unreachable, Refusal):
            return

    def _offline(self, why: Exception) -> "Offline":
        from agent.hooks.oci.offline import Offline

        return Offline(self._run_dir, self._state_dir, self._command.id, str(why))


def _absolute(path: str, folder: str = "") -> str:
    return path if path.startswith("/") else f"{folder or posix.getcwd()}/{path}"


def _in_memory(content: bytes) -> int:
    """A file for the runtime to inherit."""
    descriptor = system_calls.memfd_create("bayplan", 0)
    posix.pwrite(descriptor, content, 0)
    return descriptor


def _read(source: str | int, remedy: str) -> bytes:
    try:
        with open(source, "rb", closefd=isinstance(source, str)) as file:
            return file.read()
    except OSError as error:
        raise Refusal(f"cannot read {source or 'the standard input'}: {error.strerror}; {remedy}") from None


def _replace(path: str, content: bytes) -> None:
    """A spec may hold secrets, so the new file is never open to more users than the old."""
    temporary = f"{path}.bayplan"
    try:
        old = posix.stat(path)
        with open(posix.open(temporary, posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC, 0o600), "wb") as file:
            posix.fchown(file.fileno(), old.st_uid, old.st_gid)
            posix.fchmod(file.fileno(), old.st_mode & 0o777)
            file.write(content)
        posix.replace(temporary, path)
    except OSError as error:
        import contextlib

        with contextlib.suppress(OSError):
            posix.unlink(temporary)
        raise Refusal(f"cannot replace {path}: {error.strerror}; make the bundle writable") from None


def _report_error(command: Command, line: str) -> None:
    """containerd and Podman show what is in the runtime's log; CRI-O and a shell, its standard error."""
    import contextlib
    import json
    import time

    with contextlib.suppress(OSError):
        posix.write(2, f"{line}\n".encode(errors="replace"))
    if path := command.value("log").removeprefix("file:"):
        entry = {"level": "error", "msg": line, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
        with contextlib.suppress(OSError), open(path, "a", errors="replace") as log:
            print(json.dumps(entry) if command.value("log-format") == "json" else line, file=log)
