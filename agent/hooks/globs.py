"""Shell patterns as fnmatch reads them, for a process that cannot afford the re module."""


def matches(name: str, patterns: list[str]) -> bool:
    return any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    ends = {0}  # the lengths of the name's beginnings that the pattern so far matches
    at = 0
    while at < len(pattern) and ends:
        token = _token(pattern, at)
        at += len(token)
        if token == "*":
            ends = set(range(min(ends), len(name) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(name) and _accepts(token, name[end])}
    return len(name) in ends


def _token(pattern: str, at: int) -> str:
    """One character, or a whole set. A set's first member may be "]", and an unclosed "[" is itself."""
    if pattern[at] == "[":
        close = pattern.find("]", at + (3 if pattern.startswith("[!", at) else 2))
        if close >= 0:
            return pattern[at : close + 1]
    return pattern[at]


def _accepts(token: str, character: str) -> bool:
    if len(token) == 1:
        return token in ("?", character)
    negated = token[1] == "!"
    members = token[2:-1] if negated else token[1:-1]
    while members:
        width = 3 if len(members) >= 3 and members[1] == "-" else 1
        if members[0] <= character <= members[width - 1]:
            return not negated
        members = members[width:]
    return negated
