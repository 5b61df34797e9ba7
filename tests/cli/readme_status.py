"""The output of `status` in the README. `python -m tests.cli.readme_status` updates it."""

import re
import tempfile
from pathlib import Path

from tests.cli.helpers import bayplan, serving
from tests.fakes.host import Host
from tests.fakes.machines import GIB

README = Path(__file__).parents[2] / "README.md"
BLOCK = re.compile(r"(?<=^\$ sudo bayplan status\n).*?(?=^```)", re.MULTILINE | re.DOTALL)

_CONFIG = """
[cpu]
reserved = "0,32"
[profiles.dpdk]
numa = "single-numa-node"
rlimits = { memlock = "unlimited" }
"""


def output():
    with tempfile.TemporaryDirectory() as folder:
        host = Host(folder, cores=16, caches=2, adjacent=False, memory=64 * GIB, huge_pages={GIB: 8})
        host.configure(_CONFIG)
        with serving(host) as cluster:
            pod = cluster.run_pod("du-0", annotations={"profile.bayplan": "dpdk"}, namespace="ran")
            radio = cluster.describe(pod, "l1", cpu=12, memory=8 * GIB)
            radio.linux.resources.huge_pages.add(page_size="1GB", limit=6 * GIB)
            cluster.start(cluster.create(radio))
            cluster.run("db-0", 16, namespace="shop", name="postgres", memory=32 * GIB)
            cluster.run("cache-0", 3, namespace="shop", name="redis", memory=4 * GIB)
            cluster.run("web-0", 0.5, "burstable", namespace="shop", name="nginx")
            return bayplan(host, "status")


if __name__ == "__main__":
    drawn = output()
    README.write_text(BLOCK.sub(lambda _: drawn, README.read_text("utf-8"), count=1), "utf-8")
    print(drawn, end="")
