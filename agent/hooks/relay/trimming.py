"""Takes out of a very large pod or container the labels and annotations that bayplan does not read. No I/O.

A pod may have 256 KiB of annotations, and CRI-O repeats them in each of its containers.
"""

from agent.hooks.relay.protobuf import Message, bytes_tag, field, spans

LARGE = 64 << 10  # a smaller pod or container is left as it is
# Each key that `agent.policy.annotations` reads or warns of has one of these in it.
WORDS = (".bayplan", ".nri.", "noderesource.dev", "crio.io", "cri-o.", "koordinator.sh", "openshift.io")
# These name a container's CDI devices. They have room of their own, so that they displace no setting.
CDI_WORD = "cdi.k8s.io/"
_MOST_CDI_BYTES = 8 << 10

# Pods and containers have the same numbers for these.
_MAPS = (bytes_tag(5), bytes_tag(6))
_LAST_NAME = 4  # up to here are the ids, the names and a container's state
_KEY, _VALUE = 1, 2
_ENTRY_START = 330  # holds the longest key that Kubernetes allows
# What is kept of those that are read. Each limit is past the agent's, which then refuses the pod.
_LONGEST_VALUE = 65 << 10
_MOST_NEEDED_BYTES = 80 << 10
_MOST_CANDIDATES = 2048
# The first few short ones stay too, in case a profile matches on a key that the fallback file lacks as yet.
_FIRST_ENTRIES = 64
_SHORT_ENTRY = 256


def trimmed(item: bytes, match_keys: list[str], most_fields: int = -1) -> bytes:
    """`match_keys` are those that profiles match on. With more than `most_fields`, it stays as it is."""
    fields = spans(item, 0, len(item), most_fields)
    if len(fields) == most_fields:
        return item
    kept, entries, at = [], [], 0
    for span in fields:
        tag, _, end = span
        if tag in _MAPS:
            entries.append(span)
        else:
            kept.append(item[at:end])
        at = end
    needed = _needed(item, entries, [*WORDS, *map(str.lower, match_keys)], _MOST_NEEDED_BYTES)
    if CDI_WORD.encode() in item:
        needed |= _needed(item, entries, [CDI_WORD], _MOST_CDI_BYTES)
    for index, (tag, start, end) in enumerate(entries[:_FIRST_ENTRIES]):
        if index not in needed and end - start <= _SHORT_ENTRY:
            kept.append(field(tag >> 3, item[start:end]))
    return b"".join([*kept, *needed.values()])


def names_only(item: bytes) -> bytes:
    """For a pod or container that there is no room for. The agent then knows that it exists."""
    fields = spans(item, 0, len(item), _LAST_NAME)
    return item[: max((end for tag, _, end in fields if tag >> 3 <= _LAST_NAME), default=0)]


def _needed(
    item: bytes, entries: list[tuple[int, int, int]], words: list[str], most_bytes: int
) -> dict[int, bytes]:
    """As encoded fields, by their index. Searching is far cheaper than decoding, so it comes first."""
    starts = [item[start:end][:_ENTRY_START].lower() for _, start, end in entries]
    joined = b"".join(starts)
    present = [word for word in map(str.encode, words) if word in joined]
    candidates = {index for word in present for index, text in enumerate(starts) if word in text}
    found, size = {}, 0
    for index in sorted(candidates)[:_MOST_CANDIDATES]:
        tag, start, end = entries[index]
        entry = Message(item[start:end])
        key = entry.blob(_KEY)
        if any(word in key.lower() for word in present):
            value = entry.blob(_VALUE)[:_LONGEST_VALUE]
            found[index] = field(tag >> 3, field(_KEY, key) + field(_VALUE, value))
            size += len(found[index])
            if size > most_bytes:
                break
    return found
