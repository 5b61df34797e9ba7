"""What the wrapper needs to know of runc's and crun's command lines. It imports nothing."""

_GLOBAL_VALUES = ("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager")
_VALUES = ("bundle", "config", "console-socket", "pid-file", "pidfd-socket", "preserve-fds", "resources")
_SHORT = {"b": "bundle", "f": "config", "r": "resources"}


class Command:
    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.command = self.id = ""
        self.before: list[str] = []  # the global options
        self._values: dict[str, tuple[int, int]] = {}  # which word has an option's value, and from where
        at, options = 0, True
        while at < len(words):
            word = words[at]
            if word == "--" and options:
                options = not self.command
            elif word.startswith("-") and word != "-" and options:
                at = self._option(at)
            elif self.command:
                self.id = word
            else:
                self.command, self.before = word, words[:at]
            at += 1

    def _option(self, at: int) -> int:
        """Returns its last word."""
        word = self.words[at]
        name, equals, _ = word.lstrip("-").partition("=")
        known = _VALUES if self.command else _GLOBAL_VALUES
        if self.command and not (self.command == "delete" and name == "f"):
            if name not in known and len(name) > 1 and word[1] in _SHORT:  # getopt's -bPATH
                self._values[_SHORT[word[1]]] = at, 2
                return at
            name = _SHORT.get(name, name)
        if name in known and (equals or at + 1 < len(self.words)):
            self._values[name] = (at, word.index("=") + 1) if equals else (at + 1, 0)
            return self._values[name][0]
        return at

    def value(self, name: str) -> str:
        at, start = self._values.get(name, (None, 0))
        return "" if at is None else self.words[at][start:]

    def with_value(self, name: str, value: str) -> list[str]:
        at, start = self._values[name]
        return [*self.words[:at], self.words[at][:start] + value, *self.words[at + 1 :]]
