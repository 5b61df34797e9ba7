"""The generated programs, with a script for a runtime and clients that only say how they were called."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from agent.errors import SetupError
from agent.install import edits
from agent.install.programs import Programs
from agent.policy.config import Paths
from tests.install.helpers import script

ECHO = 'printf "%s\\0" runtime "$@"'
CLIENT = "import json, sys\ndef main(arguments): print(json.dumps([arguments, sys.stdin.read()]))"
ODD = ["", "a b", "*", "$HOME", "'\"\\", "two\nlines", "-n", "é"]


class Installed:
    def __init__(self, folder):
        self.folder, self.package = folder, folder / "it's @RUNTIME@"
        self.runc = script(folder / "bin/runc", ECHO)
        self.python = script(folder / "python", f': >"{folder}/started"; exec "{sys.executable}" "$@"')
        for client in "hook", "wrapper":
            script(self.package / f"agent/hooks/oci/{client}.py", CLIENT)
        self.paths = Paths(run_dir=f"{folder}/run", state_dir=f"{folder}/state")
        self.wrapper, self.hook = self.again().default, self.again().hook

    def programs(self):
        return Programs(self.paths, self.python, str(self.package))

    def again(self):
        programs = self.programs()
        edits.apply(programs.edits())
        return programs

    def passes(self, *arguments, **options):
        said = run(self.wrapper, *arguments, **options).stdout
        return said.split("\0")[:-1] == ["runtime", *arguments] and not (self.folder / "started").exists()


def run(*command, **options):
    return subprocess.run(command, input="state", capture_output=True, text=True, timeout=60, **options)


@pytest.fixture
def it(folder):
    return Installed(folder)


@pytest.mark.parametrize(
    "line",
    [
        "create --bundle b id",
        "delete",
        "--root /r --log /l --log-format json --systemd-cgroup update --resources=- id",
        "--root=/r -log /l -log-format=json -debug -rootless true -criu c delete --force id",
        "--cgroup-manager systemd --log-level error --rootless false --criu c create id",
        "--root start -root kill create id",
        "--debug -- create id",
    ],
)
def test_the_client_gets_create_update_and_delete(it, line):
    arguments = [*line.split(), *(ODD if line != "delete" else ())]
    expected = [it.paths.run_dir, it.paths.state_dir, it.runc, *arguments]
    assert json.loads(run(it.wrapper, *arguments).stdout) == [expected, "state"]


@pytest.mark.parametrize(
    "line",
    [
        *("", "--version", "features", "--root", "--", "--root create", "--root create state id"),
        *("start create", "exec id update", "--log=delete kill id", "-- --debug create", "- create"),
        *("--help create", "-v delete", "created id"),
    ],
)
def test_other_calls_start_no_python(it, line):
    assert it.passes(*line.split())


def test_odd_arguments_arrive(it):
    assert it.passes("exec", *ODD)
    assert it.passes("", "create")


def test_the_runtime_takes_over_the_process(it, folder):
    script(folder / "bin/runc", 'echo $$; cat; echo err >&2; echo far >"/dev/fd/$FAR"; exit 42')
    reader, writer = os.pipe()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "FAR": str(writer)}
    with subprocess.Popen([it.wrapper, "start"], pass_fds=[writer], env=environment, **pipes) as process:
        os.close(writer)
        assert process.communicate(b"in") == (b"%d\nin" % process.pid, b"err\n")
    with open(reader) as far:
        assert (process.returncode, far.read()) == (42, "far\n")


def test_environment_descriptors_and_signal_state_are_as_without_it(it, folder):
    shutil.copy(shutil.which("env"), it.runc)
    options = {"env": {"PATH": os.defpath, "PWD": str(folder), "A": "b\n c"}, "cwd": folder}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for probe in ["-0"], ["ls", "/proc/self/fd"], ["grep", "^Sig[BI]", "/proc/self/status"]:
        wrapped, direct = (run(each, *probe, **options).stdout.split("\0") for each in (it.wrapper, it.runc))
        # bash, where it is sh, adds two variables.
        assert {each for each in wrapped if not each.startswith(("SHLVL=", "_="))} == set(direct) != {""}


def test_a_signal_reaches_the_runtime(it, folder):
    script(folder / "bin/runc", "trap 'exit 7' TERM; echo up; for n in $(seq 999); do sleep 0.01; done")
    with subprocess.Popen([it.wrapper, "events"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
        assert process.wait(60) == 7


def test_the_hook_gets_its_stage_and_state(it):
    expected = [it.paths.run_dir, it.paths.state_dir, "poststop"]
    assert json.loads(run(it.hook, "poststop").stdout) == [expected, "state"]


@pytest.mark.parametrize("gone", ["python", "package"])
def test_without_bayplan_containers_still_start(it, gone):
    os.rename(getattr(it, gone), it.folder / "elsewhere")
    assert it.passes("create", "id")
    done = run(it.hook, "createRuntime")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_rootless_runtime_is_left_alone(it):
    os.mkdir(it.paths.run_dir, 0)
    user = {} if os.geteuid() else {"user": 65534}
    assert it.passes("create", "id", **user)
    assert run(it.hook, "createRuntime", **user).stderr == ""


def test_the_plain_wrapper_uses_crun_without_runc(it, folder):
    os.rename(it.runc, folder / "bin/crun")
    assert it.again().unwrap(it.wrapper) == f"{folder}/bin/crun"


def test_each_runtime_gets_a_wrapper_that_follows_upgrades(it, folder):
    other = script(folder / "other place/runc", "echo other")
    programs = it.programs()
    wrapper = programs.wrap(other)
    assert programs.wrap("runc") == programs.wrap(it.runc) == f"{it.wrapper}-runc" != wrapper
    assert programs.wrap("absent") is None
    edits.apply(programs.edits())
    it.python = script(folder / "newer", "echo newer")
    assert it.again().wrap(wrapper) == wrapper
    assert (run(wrapper, "state").stdout, run(wrapper, "delete").stdout) == ("other\n", "newer\n")


def test_a_wrapper_never_wraps_itself(it, folder):
    (folder / "local/runc").symlink_to(it.wrapper)
    programs = it.again()
    assert programs.wrap(f"{folder}/local/runc") == programs.wrap("runc") == f"{it.wrapper}-runc"
    assert programs.unwrap(it.wrapper) == it.runc
    shutil.copy(it.wrapper, it.runc)
    with pytest.raises(SetupError, match="name the real one"):
        it.programs().wrap(it.wrapper)


def test_an_exec_inherits_the_rlimits_that_the_wrapper_kept_for_its_container(it, folder):
    script(folder / "bin/runc", 'echo "$(ulimit -n) $*"')
    (folder / "run").mkdir()
    (folder / "run/limits.mine").write_text("--nofile=77:77\n")
    assert run(it.wrapper, "exec", "--process", "p", "mine").stdout == "77 exec --process p mine\n"
    assert not run(it.wrapper, "exec", "other").stdout.startswith("77 ")
    assert not (folder / "started").exists()


def test_an_exec_goes_through_the_client_only_if_its_container_has_cpus_for_it(it, folder):
    script(folder / "run/exec/mine", "")
    assert it.passes("exec", "--process", "p", "other")
    assert it.passes("exec", "")
    (folder / "run/limits.mine").write_text("--nofile=77:77\n")
    script(folder / "python", 'echo "$(ulimit -n) $*"')
    said = run(it.wrapper, "--root", "/r", "exec", "--process", "p", "mine").stdout
    assert said.startswith("77 -I -S ")
    assert said.endswith(f"{it.runc} --root /r exec --process p mine\n")
