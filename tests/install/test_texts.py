"""The edits to each runtime's configuration."""

import json
import re
import tomllib

import pytest

from agent.install import containerd_text, crio, hooks, podman
from agent.install.containerd_text import CRI, GLOBS, SHIM, Handler
from agent.install.runtimes import below
from agent.policy.annotations import KEYS

NRI = "io.containerd.nri.v1.nri"
V2, V3 = (f'plugins."{CRI[version]}".containerd' for version in (2, 3))
FILES = {
    "bare": "version = 2 # mine",
    "others": f'version = 2\n[plugins]\n  [plugins."{CRI[2]}".cni] # mine\n    a = 1\n[debug]\nb = 2\n',
    "version 3": f"version = 3\n[{V3}.runtimes.runc.options]\nSystemdCgroup = true # mine\n",
    "out of order": f"version = 2\n[{V2}.runtimes.runc]\nruntime_type = '{SHIM}' # mine\n[debug]\nb = 2\n"
    f"[{V2}.runtimes.kata]\nruntime_type = 'kata'\n[plugins.x]\n[{V2}.runtimes.runc.options]\nRoot = '/r'\n",
    "indented": f"version = 2\n[plugins]\n  [{V2}.runtimes.runc] # mine\n    [{V2}.runtimes.runc.options]\n"
    f"      Root = '/r'\n  [{V2}.runtimes.kata]\n    runtime_type = 'kata'\n",
    "inline": f"version = 2\n[{V2}.runtimes]\nrunc = {{ runtime_type = '{SHIM}' }} # mine\n",
    "dotted": f"version = 2\n[{V2}.runtimes.runc]\noptions.SystemdCgroup = true # mine\n",
    "own globs": f"version = 2\r\n[{V2}.runtimes.runc]\r\npod_annotations = [\r\n"
    '  "devices.nri.io/*", # mine\r\n]\r\n',
}


def runc(document):
    for name in "plugins", CRI[document["version"]], "containerd", "runtimes", "runc":
        document = document.setdefault(name, {})
    return document


def change(text, binary, spec, globs):
    present = {"runtime_type": SHIM, **runc(tomllib.loads(text))}
    globs = containerd_text.annotations(Handler.of(present).annotations, globs)
    return containerd_text.set_handlers(text, {"runc": present}, {"runc": Handler(binary, spec, globs)})


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_containerd_gets_the_doors_and_loses_them(text):
    edited, expected = change(text, "/wrapper", "/spec", True), tomllib.loads(text)
    table = runc(expected)
    table["runtime_type"] = SHIM
    original = Handler.of(table)
    table |= {"base_runtime_spec": "/spec", "pod_annotations": original.annotations + GLOBS}
    table.setdefault("options", {})["BinaryName"] = "/wrapper"
    assert tomllib.loads(edited) == expected
    assert change(edited, "/wrapper", "/spec", True) == edited
    restored = change(edited, "", "", False)
    assert Handler.of(runc(tomllib.loads(restored))) == original
    assert "# mine" in restored
    assert {line for line in text.splitlines() if "{" not in line} <= set(restored.splitlines())
    assert change(text, "", "", False) == text


def test_the_implicit_runtime_keeps_its_defaults():
    present = {"runc": {"runtime_type": SHIM, "options": {"SystemdCgroup": True, "Root": ""}}}
    edited = containerd_text.set_handlers("version = 2\n", present, {"runc": Handler("/w", "", [])})
    options = {"SystemdCgroup": True, "BinaryName": "/w"}
    assert runc(tomllib.loads(edited)) == {"runtime_type": SHIM, "options": options}


def test_only_runc_shims_of_a_working_cri_count():
    dump = tomllib.loads(FILES["out of order"])
    assert list(containerd_text.handlers(dump)) == ["runc"]
    assert not containerd_text.handlers({**dump, "disabled_plugins": ["cri"]})


def test_the_globs_let_every_key_through():
    pattern = re.compile("|".join(re.escape(glob).replace(r"\*", "[^/]*") for glob in GLOBS))
    for key in *KEYS, "cpsu.bayplan":
        assert all(pattern.fullmatch(key + scope) for scope in ("", "/pod", "/container.app"))
    assert not pattern.fullmatch("org.systemd.property.CPUQuota")


def test_a_base_spec_keeps_what_the_operator_put_there():
    theirs = {"process": {"rlimits": [1]}, "hooks": {"poststop": [{"path": "/theirs"}]}, "novel": 1}
    made = hooks.base_spec(json.dumps(theirs), "/theirs.json", "/bin/bayplan-hook")
    spec = json.loads(made)
    assert (spec["process"], spec["novel"]) == ({"rlimits": [1]}, 1)
    assert [hook["path"] for hook in spec["hooks"]["poststop"]] == ["/theirs", "/bin/bayplan-hook"]
    assert hooks.base_spec(made, "/theirs.json", "/bin/bayplan-hook") == made
    assert json.loads(hooks.base_spec(json.dumps(theirs), "", "/h"))["process"] == {}


def test_hooks_go_where_they_are_read():
    for edit, stage in zip(hooks.drop_ins("/h", None, ""), ("createRuntime", "poststop"), strict=True):
        content = json.loads(edit.text)
        assert (content["stages"], content["when"]) == ([stage], {"always": True})
        assert content["hook"]["args"][1:] == [stage] and content["hook"]["timeout"] > 30
    assert {str(edit.path.parent) for edit in hooks.drop_ins("/h", ["/a", "/b"], "")} == {"/b"}


def test_crio_keeps_whole_tables_and_follows_the_operators_files():
    def config(**tables):
        return {"crio": {"runtime": {"runtimes": tables}}}

    builtin = {"runtime_path": "/crun", "runtime_root": "/run/crun", "monitor_env": ["A=b"]}
    dump = config(crun={**builtin, "DisallowedAnnotations": []}, runc={"old": 1}, removed={})
    files = [
        config(runc={"runtime_path": "/earlier", "runtime_root": "/earlier"}, kata={"runtime_type": "vm"}),
        config(runc={"default_annotations": {"a.b": "c"}}, heir={"inherit_default_runtime": True}),
    ]
    assert tomllib.loads(crio.drop_in(dump, files, "w:{}".format)) == config(
        crun={**builtin, "runtime_path": "w:/crun"},
        runc={"default_annotations": {"a.b": "c"}, "runtime_path": "w:runc"},
    )


def test_podman_keeps_its_runtimes_names():
    engines = [{"runtime": "/own", "runtimes": {"runc": ["/gone", "/opt/runc"], "kata": ["/own"]}}]
    text = podman.drop_in(engines, {"/own": "/w0", "/opt/runc": "/w1", "/usr/bin/crun": "/w2"}.get)
    engine = below(tomllib.loads(text), "engine")
    assert engine["runtime"] == "/w0"
    assert {name: paths[:2] for name, paths in engine["runtimes"].items()} == {
        "runc": ["/w1", "/gone"],
        "crun": ["/w2", "/usr/bin/crun"],
    }


@pytest.mark.parametrize(
    "text",
    [
        "# mine\nversion = 2\n",
        'version = 2 # mine\n[plugins]\n  [plugins."io.containerd.grpc.v1.cri"]\n    a = 1\n[debug]\nb = 2',
        f"version = 3\n[plugins.'{NRI}'] # mine\n  disable = true\n  socket_path = '/x'\n",
        f'version = 2\r\n# mine\r\n[plugins."{NRI}"]\r\nplugin_request_timeout = "9s"\r\n',
    ],
)
def test_nri_is_turned_on_and_all_else_stays(text):
    edited, expected = containerd_text.enable_nri(text), tomllib.loads(text)
    expected.setdefault("plugins", {}).setdefault(NRI, {})["disable"] = False
    assert tomllib.loads(edited) == expected
    assert "# mine" in edited
    expected["plugins"][NRI]["disable"] = True
    assert tomllib.loads(containerd_text.restore_nri(edited)) == expected


def test_nri_that_the_operator_turned_on_stays_on():
    text = f'version = 2\n[plugins."{NRI}"]\ndisable = false # mine\n'
    assert containerd_text.restore_nri(text) == text
