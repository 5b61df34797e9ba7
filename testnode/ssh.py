"""A root shell in the guest. Commands share one connection, since a handshake is slow under emulation."""

import subprocess
from pathlib import Path

from testnode.host import NodeError


class Ssh:
    def __init__(self, port: int, key: Path, control: Path) -> None:
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": 10,
            "ControlPath": control,
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "KexAlgorithms": "curve25519-sha256",
            "LogLevel": "ERROR",
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
        }
        self._base = ["ssh", "-F", "/dev/null", "-i", str(key), "-p", str(port)]
        self._base += [f"-o{name}={value}" for name, value in options.items()]

    def command(self, *options: str) -> list[str]:
        return [*self._base, *options, "root@127.0.0.1"]

    def _succeeds(self, *options: str) -> bool:
        # The shared connection stays in the background, and would hold a pipe open.
        null = subprocess.DEVNULL
        return subprocess.call(self.command(*options), stdin=null, stdout=null, stderr=null) == 0

    def connect(self) -> bool:
        return self._succeeds("-O", "check") or self._succeeds("-M", "-N", "-f")

    def disconnect(self) -> None:
        self._succeeds("-O", "exit")

    def run(self, script: str, check: bool, timeout: float, input: str | bytes | None) -> str:
        data = input.encode() if isinstance(input, str) else input or b""
        command = [*self.command(), f"set -e\n{script}" if check else script]
        try:
            done = subprocess.run(command, input=data, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"waited {timeout:g} s for the guest to run: {script}") from None
        output = done.stdout.decode(errors="replace")
        if check and done.returncode:
            errors = done.stderr.decode(errors="replace")
            raise NodeError(f"exit status {done.returncode} in the guest from: {script}\n{output}{errors}")
        return output
