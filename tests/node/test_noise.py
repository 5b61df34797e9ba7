"""`bayplan noise`, against intruders that are planted in the guest. The tests share their pods."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from testnode import probes
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = [pytest.mark.extended, pytest.mark.flavour("trixie", "bookworm")]

CONFIG = """
[profiles.alone]
load_balancing = false
interrupts = false
"""
FORKS = "while true; do /bin/true; sleep 0.2; done"
INSTANCES = "/sys/kernel/tracing/instances"
LEFT = f"shopt -s nullglob; echo {INSTANCES}/bayplan-* /run/bayplan/bayplan-noise-*"
HOSTILE = b"a) \n\x1b[2J\xff pid=1"

# Starts a watch on a terminal, and returns once its progress shows that it counts.
HELPERS = r"""
import json, os, pty, signal, subprocess, time

def start(pod, *wrapper):
    reader, writer = pty.openpty()
    command = [*wrapper, "bayplan", "noise", pod, "--seconds", "600", "--json"]
    run = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=writer,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(writer)
    run.terminal = reader
    steps(run, 2)
    return run

def steps(run, count):
    said = b""
    while said.count(b"watching") < count:
        said += os.read(run.terminal, 4096)

def finish(run):
    os.set_blocking(run.terminal, False)
    try:
        os.read(run.terminal, 4096)
    except BlockingIOError:
        pass
    os.set_blocking(run.terminal, True)
    steps(run, 2)
    run.send_signal(signal.SIGINT)
    return json.loads(run.communicate()[0])

def plant(name, cpu, seconds):
    if pid := os.fork():
        return pid
    with open("/proc/self/comm", "wb") as file:
        file.write(name)
    os.sched_setaffinity(0, [cpu])
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    os._exit(0)
"""
# The clock's update interrupt comes once a second, and any CPU can be given it.
RTC = """
import fcntl
irq = next(line.split(":")[0].strip() for line in open("/proc/interrupts") if "rtc0" in line)
affinity = f"/proc/irq/{irq}/smp_affinity_list"
before = open(affinity).read()
with open(affinity, "w") as file:
    file.write(str(cpu))
try:
    with open("/dev/rtc0", "rb", buffering=0) as clock:
        fcntl.ioctl(clock, 0x7003)  # RTC_UIE_ON
        for _ in range(3):
            clock.read(8)
finally:
    with open(affinity, "w") as file:
        file.write(before)
"""
WITHOUT_MOUNT = "umount -a -t tracefs,debugfs -l; exec"


@pytest.fixture(scope="module")
def configured(node):
    common.configure(node, CONFIG)
    yield
    node.delete("open", "alone")


@pytest.fixture(autouse=True)
def cpu(node, configured):
    """One of the pod `open`, which has no setting that keeps anything away."""
    main = container("main", 4, command=FORKS)
    main["readinessProbe"] = {"exec": {"command": ["/bin/true"]}, "periodSeconds": 2, "timeoutSeconds": 60}
    alone = pod("alone", main, annotations={"profile.bayplan": "alone"}, runtime_class="crun")
    common.ensure(node, alone, pod("open", container("main", 2)))
    return min(probes.container(node, "open", "main").cpus)


def in_guest(node, script, **values):
    """Runs it as the unit `planter`, and returns the JSON that it prints."""
    text = HELPERS + "".join(f"{name} = {value!r}\n" for name, value in values.items()) + script
    command = "systemd-run -q --pipe --wait --collect -u planter -p RuntimeMaxSec=400 python3 -"
    return json.loads(node.sh(command, timeout=450, input=text))


def named(report, name):
    (found,) = [each for each in report["sources"] if each["name"] == name]
    return found


def test_it_names_a_host_thread_a_short_lived_one_and_an_interrupt(node, cpu):
    script = f"""
lasting = plant(b"lasting", cpu + 1, 600)
run = start("open")
own_cpus = sorted(os.sched_getaffinity(run.pid))
brief = plant({HOSTILE!r}, cpu, 0.01)
os.waitpid(brief, 0)
subprocess.run(f"systemd-run -q --wait -u short -p CPUAffinity={{cpu}} /bin/true".split(), check=True)
{RTC}
report = finish(run)
os.kill(lasting, 9)
print(json.dumps([report, own_cpus, lasting, brief, irq]))
"""
    report, own_cpus, lasting, brief, irq = in_guest(node, script, cpu=cpu)
    assert probes.numbers(report["cpus"]) == probes.container(node, "open", "main").cpus
    assert not probes.numbers(report["cpus"]) & set(own_cpus)
    assert (report["traced"], report["lost_events"], report["stopped"]) == (True, 0, "interrupted")
    for name, thread, on in (
        ("lasting", lasting, cpu + 1),
        (HOSTILE.decode(errors="backslashreplace"), brief, cpu),
    ):
        found = named(report, name)
        assert (found["kind"], found["owner"]) == ("foreign-thread", "unit planter.service")
        assert (found["threads"], found["setting"]) == ([thread], "host-processes: off")
        assert on in probes.numbers(found["cpus"])
    assert ("true", "unit short.service") in [(each["name"], each["owner"]) for each in report["sources"]]
    clock = named(report, "rtc0")
    assert (clock["owner"], clock["cpus"], clock["setting"]) == (f"irq {irq}", str(cpu), "interrupts: off")
    assert clock["seconds"] > 0
    assert named(report, "Local timer interrupts")["boot_parameter"] == "nohz_full="
    assert node.sh(LEFT).split() == []


def test_it_accuses_nobody_beside_a_pod_that_forks_and_is_probed(node):
    def probed():
        report = json.loads(node.sh("bayplan noise default/alone --seconds 8 --json"))  # which exits with 0
        assert (report["traced"], report["foreign_threads"], report["stopped"]) == (True, 0, "")
        advice = {each["setting"] for each in report["sources"]}
        assert not advice & {"host-processes: off", "load-balancing: off", "interrupts: off"}
        return [each for each in report["sources"] if each["kind"] == "exec"]

    found = until(probed, "a probe to run during a watch", common.PATIENCE)
    assert {(each["owner"], each["setting"]) for each in found} == {
        ("container default/alone/main", "exec-cpus: housekeeping")
    }


def test_it_needs_no_mount_and_says_what_it_cannot_see_without_tracefs(node, cpu):
    script = """
asleep = plant(b"asleep", cpu, 600)
while open(f"/proc/{asleep}/stat").read().split()[38] != str(cpu) or os.sched_getaffinity(asleep) != {cpu}:
    time.sleep(0.1)
os.kill(asleep, signal.SIGSTOP)
os.waitpid(asleep, os.WUNTRACED)
lasting = plant(b"lasting", cpu, 600)
reports = []
for prefix in "", "setpriv --bounding-set -sys_admin":
    run = start("open", "unshare", "-m", "sh", "-c", f'{unmount} {prefix} "$@"', "-")
    assert "tracefs" not in open(f"/proc/{run.pid}/mounts").read()
    reports.append(finish(run))
for pid in asleep, lasting:
    os.kill(pid, 9)
print(json.dumps(reports))
"""
    traced, sampled = in_guest(node, script, cpu=cpu, unmount=WITHOUT_MOUNT)
    assert (traced["traced"], traced["blind_spots"], sampled["traced"]) == (True, [], False)
    assert "tracefs cannot be used" in sampled["blind_spots"][0]
    for report in traced, sampled:
        assert named(report, "lasting")["owner"] == "unit planter.service"
        assert "asleep" not in [each["name"] for each in report["sources"]]
    assert node.sh(LEFT).split() == []


def test_a_killed_run_leaves_nothing_and_does_not_disturb_another(node):
    script = """
import glob
def instances(run):
    return glob.glob(f"{folder}/bayplan-noise-{run.pid}-*")
def is_on(instance):
    return open(instance + "/tracing_on").read() == "1\\n"

other, killed = start("alone"), start("open")
made = len(instances(killed))
killed.kill()
while instances(killed):
    time.sleep(0.1)

both = start("open")
os.kill(int(open(f"/proc/{both.pid}/task/{both.pid}/children").read()), 9)  # its cleanup process
both.kill()
both.wait()
stale = list(map(is_on, instances(both)))
subprocess.run("bayplan noise open --seconds 1".split(), stdout=subprocess.DEVNULL)
print(json.dumps([made, stale, instances(both), list(map(is_on, instances(other))), finish(other)]))
"""
    made, stale, after_next_run, others, report = in_guest(node, script, folder=INSTANCES)
    assert (made, stale, after_next_run, others) == (3, [False] * 3, [], [True] * 3)
    assert report["traced"]
    assert not [each for each in report["sources"] if "update_pages_handler" in each["detail"]]
    assert node.sh(LEFT).split() == []


def test_a_trace_that_overflows_is_reported(node, cpu):
    script = """
run = start("open")
run.send_signal(signal.SIGSTOP)
os.sched_setaffinity(0, [cpu])
there, back = os.pipe(), os.pipe()
is_child = not os.fork()
for _ in range(30_000):
    if is_child:
        os.write(back[1], os.read(there[0], 1))
    else:
        os.write(there[1], b"x")
        os.read(back[0], 1)
if is_child:
    os._exit(0)
run.send_signal(signal.SIGCONT)
print(json.dumps(finish(run)))
"""
    report = in_guest(node, script, cpu=cpu)
    assert report["lost_events"] > 0
    assert f"lost {report['lost_events']} events" in report["blind_spots"][0]
    assert ("python3", "unit planter.service") in [
        (each["name"], each["owner"]) for each in report["sources"]
    ]


def test_a_resize_stops_the_watch(node):
    before = probes.container(node, "open", "main").cpus
    with ThreadPoolExecutor() as pool:
        watch = pool.submit(node.sh, "bayplan noise open --seconds 150 --json || test $? = 3", timeout=400)
        until(lambda: INSTANCES in node.sh(LEFT), "the command to have found the pod", common.PATIENCE)
        node.resize("open", "main", 4)
        report = json.loads(watch.result())
    node.resize("open", "main", 2)
    assert (report["stopped"], probes.numbers(report["cpus"])) == ("pod-changed", before)
