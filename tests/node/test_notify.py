"""The manual's example pod, resized and notified."""

import json
import re
from pathlib import Path

import pytest
import yaml

from testnode import probes
from testnode.pods import container, pod
from testnode.wait import until

pytestmark = pytest.mark.extended

MANUAL = (Path(__file__).parents[2] / "docs/notifications.md").read_text()


@pytest.fixture
def example(node):
    manifest = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    (main,) = manifest["spec"]["containers"]
    # The node has one image, and no scheduler.
    manifest["spec"] = pod("db", main | container("main"))["spec"]
    node.apply(manifest)
    try:
        node.wait_running("db")
        yield f"/proc/{node.pid('db', 'main')}/root/tmp"
    finally:
        node.delete("db")
        node.sh("rm -f /var/lib/bayplan/notifications.db")  # or the id would be used up


def test_the_example_follows_a_resize_and_is_quiesced_once(node, example):
    def reports(number):
        """What the container has seen in its file and in the kernel, each time that it looked."""
        lists = re.findall(r"[0-9][0-9,-]*", node.sh(f"cat {example}/cpus", check=False))
        return len(lists) >= 2 * number and [probes.numbers(each) for each in lists]

    before, _ = until(lambda: reports(1), "the container to set its trap", 180)
    node.resize("db", "main", 4, wait=False)
    seen = until(lambda: reports(2), "the container to trap its signal", 180)
    after = probes.container(node, "db", "main").cpus
    assert (len(before), len(after), seen) == (2, 4, [before, before, after, after])

    command = re.search(r"^# (bayplan notify .*)", MANUAL, re.MULTILINE)[1]
    first, again = node.sh(f"{command}; echo ==; {command} --json").split("==\n")
    assert re.search(r"default/db/main +succeeded", first)
    assert "default/db/main stdout: flushed by 1000" in first
    again = json.loads(again)
    assert (again["repeated"], again["results"][0]["stdout"]) == (True, "flushed by 1000\n")
    assert node.sh(f"cat {example}/flushes") == "flushed by 1000\n"
