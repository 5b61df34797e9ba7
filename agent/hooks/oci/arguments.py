"""What the wrapper needs to know of runc's and crun's command lines. It imports nothing."""

# The options that take a value: before the command's name, and after it.
_GLOBAL_OPTIONS = ("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager")
_OPTIONS = (
    "bundle",
    "config",
    "console-socket",
    "pid-file",
    "pidfd-socket",
    "preserve-fds",
    "process",
    "resources",
)
_SHORT_OPTIONS = {"b": "bundle", "f": "config", "p": "process", "r": "resources"}


class Command:
    """A command line of the form `[GLOBAL OPTIONS] NAME [OPTIONS] ID`."""

    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.name = self.id = ""
        self.global_options: list[str] = []
        # For each option, the index of the word with its value, and where in that word the value starts.
        self._values: dict[str, tuple[int, int]] = {}
        index, reads_options = 0, True
        while index < len(words):
            word = words[index]
            if word == "--" and reads_options:
                reads_options = not self.name  # before the name, it ends only the global options
            elif word.startswith("-") and word != "-" and reads_options:
                index = self._read_option(index)
            elif self.name:
                self.id = word
            else:
                self.name, self.global_options = word, words[:index]
            index += 1

    def _read_option(self, index: int) -> int:
        """Returns the index of the option's last word."""
        word = self.words[index]
        option, equals, _ = word.lstrip("-").partition("=")
        known = _OPTIONS if self.name else _GLOBAL_OPTIONS
        is_force = self.name == "delete" and option == "f"
        if self.name and not is_force:
            if option not in known and len(option) > 1 and word[1] in _SHORT_OPTIONS:  # getopt's -bPATH
                self._values[_SHORT_OPTIONS[word[1]]] = index, 2
                return index
            option = _SHORT_OPTIONS.get(option, option)
        if option in known and equals:
            self._values[option] = index, word.index("=") + 1
        elif option in known and index + 1 < len(self.words):
            self._values[option] = index + 1, 0
            return index + 1
        return index

    def value(self, option: str) -> str:
        if option not in self._values:
            return ""
        index, start = self._values[option]
        return self.words[index][start:]

    def with_value(self, option: str, value: str) -> list[str]:
        index, start = self._values[option]
        words = self.words.copy()
        words[index] = words[index][:start] + value
        return words
