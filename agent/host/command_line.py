"""The parameters of the kernel's command line that keep its work off some CPUs. No I/O."""

import itertools
import re
from typing import NamedTuple

from agent.topology import cpulist
from agent.topology.cpulist import Mask

NOHZ_FULL, RCU_NOCBS, ISOLCPUS = "nohz_full", "rcu_nocbs", "isolcpus"
# The flags of isolcpus=.
NOHZ, DOMAIN, MANAGED_IRQ = "nohz", "domain", "managed_irq"

_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5})(?::([0-9]{1,5})/([0-9]{1,5}))?)?")


class Parameter(NamedTuple):
    text: str  # as it stands on the command line
    name: str
    flags: tuple[str, ...]
    cpus: Mask  # empty for a list that the kernel cannot read

    @property
    def stops_tick(self) -> bool:
        return self.name == NOHZ_FULL or NOHZ in self.flags

    @property
    def stops_balancing(self) -> bool:
        """With no flag that the kernel knows, isolcpus= means `domain`."""
        return self.name == ISOLCPUS and (DOMAIN in self.flags or not {NOHZ, MANAGED_IRQ} & set(self.flags))


def make(name: str, cpus: Mask, *flags: str) -> Parameter:
    return Parameter(f"{name}={','.join([*flags, cpulist.render(cpus)])}", name, flags, cpus)


def parse(command_line: str, last_cpu: int) -> list[Parameter]:
    """In their order. `last_cpu` is the highest possible one, which a list can name as N."""
    words = re.findall(r'(?:"[^"]*"|\S)+', command_line)
    found = []
    for word in itertools.takewhile(lambda each: each != "--", words):  # the rest is for init
        name, _, value = word.replace('"', "").partition("=")
        name = name.replace("-", "_")  # the kernel takes either
        if name not in (NOHZ_FULL, RCU_NOCBS, ISOLCPUS):
            continue
        parts = value.split(",")
        flags = tuple(itertools.takewhile(_is_flag, parts)) if name == ISOLCPUS else ()
        found.append(Parameter(word, name, flags, _cpus(parts[len(flags) :], last_cpu)))
    return found


def _is_flag(part: str) -> bool:
    return part[:1].isalpha()


def _cpus(parts: list[str], last_cpu: int) -> Mask:
    """A range such as 0-15:2/4 means the first 2 CPUs of each 4."""
    cpus = 0
    for part in filter(None, parts):
        match = _RANGE.fullmatch(re.sub("(?i)^all", "0-N", part).replace("N", str(last_cpu)))
        if not match:
            return 0
        first, last = int(match[1]), int(match[2] or match[1])
        used, group = int(match[3] or 1), int(match[4] or 1)
        if not (first <= last <= cpulist.HIGHEST and used <= group and group):
            return 0
        cpus |= cpulist.of(cpu for cpu in range(first, last + 1) if (cpu - first) % group < used)
    return cpus
