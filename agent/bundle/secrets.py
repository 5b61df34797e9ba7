"""Takes out of a text what looks like a credential. By pattern, since the TOML may be broken."""

import re

MARK = b"REDACTED"
_URL = re.compile(rb"""\b(https?://)(?:[^\s/"']*@)?([\w.:\[\]-]*)([/?#][^\s"'\\]*)?""", re.IGNORECASE)
_SETTING = re.compile(
    rb"""((?:token|password|passwd|secret|authorization|credentials?|(?:api|licen[cs]e)[_-]?key)"""
    rb"""["']?[ \t]*[=:][ \t]*)"""
    rb"""(?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|.+)""",
    re.IGNORECASE,
)


def redacted(text: bytes) -> bytes:
    return _SETTING.sub(rb'\1"%s"' % MARK, without_urls(text))


def without_urls(text: bytes) -> bytes:
    """Only the host is kept, since a webhook's path is often its password."""
    return _URL.sub(_url, text)


def _url(found: re.Match[bytes]) -> bytes:
    return found[1] + found[2] + (b"/" + MARK if found[3] not in (None, b"/") else b"")
