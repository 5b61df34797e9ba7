"""Small files, read and written without pathlib, which costs more than the I/O."""

import os


def read(path: str) -> str | None:
    """The text without surrounding white space, or None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip(" \t\r\n\0")
    except OSError:
        return None


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def replace(path: str, text: str, mode: int = 0o600, *, durable: bool = False) -> None:
    """Readers see the old text or the new, whenever the writer dies. `durable` covers power loss too."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)  # whatever the umask
        file.write(text.encode())
        if durable:
            file.flush()
            os.fsync(file.fileno())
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
