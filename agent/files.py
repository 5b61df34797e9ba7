"""Small files, read and written without pathlib, which costs more than the I/O."""

import os

INSTALLED_DOORS = "/etc/bayplan/doors"  # their names, as `bayplan install` has set them up
CONTAINERD_BUNDLES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
POLL_OUTCOME = "poll/outcome"  # in the run directory: why the last poll has failed, or nothing
LAST_DRY_RUN = "last-dry-run"  # in the run directory: a digest of what the periodic check saw before it

_SPACE = " \t\r\n\0"
_LONGEST_ATTRIBUTE = 64 << 10  # a list of every second one of 16,384 CPUs has 44 KiB


def read(path: str) -> str | None:
    """The text without surrounding white space, or None if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # a file object would double the system calls
        try:
            parts = []
            while part := os.read(descriptor, 8192):
                parts.append(part)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return b"".join(parts).decode(errors="replace").strip(_SPACE)


def attribute(path: str) -> str | None:
    """As `read`, for a kernel file with one value. The kernel gives all of that in the first read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _LONGEST_ATTRIBUTE).decode(errors="replace").strip(_SPACE)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def number(path: str) -> int | None:
    """None unless the file holds one whole number."""
    text = read(path) or ""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def installed(run_dir: str, state_dir: str) -> tuple[str, str]:
    """Under systemd, the folders of the unit's sockets and sandbox count, not the configuration's."""
    return os.environ.get("BAYPLAN_RUN_DIR", run_dir), os.environ.get("BAYPLAN_STATE_DIR", state_dir)


def replace(path: str, text: str, mode: int = 0o600, *, durable: bool = False) -> None:
    """Readers see the old text or the new, whenever the writer dies. `durable` covers power loss too."""
    draft = f"{path}.new"
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    rest = text.encode()
    try:
        descriptor = os.open(draft, flags, mode)
    except (FileNotFoundError, NotADirectoryError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        descriptor = os.open(draft, flags, mode)
    try:
        os.fchmod(descriptor, mode)  # whatever the umask
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
    os.replace(draft, path)


def set_attribute(path: str, value: str) -> None:
    """Writes a kernel file, never creating it. The newline is what lets an empty value through."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{value}\n".encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
