"""Untrusted text, made fit to show. The relay uses this too, so it imports nothing."""


def printable(text: str) -> str:
    """With no line break, control sequence or change of direction: each is spelt out, as in \\x1b."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
