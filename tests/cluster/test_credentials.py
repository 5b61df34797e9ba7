"""Who the publisher is, against a server that only answers with the credentials that it was given."""

import base64
import contextlib
import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent.cluster import https, kube, publisher
from agent.errors import SetupError
from agent.policy.cluster import Cluster
from agent.policy.config import Config, Paths
from tests.fakes.machines import put
from tests.fakes.processes import start_kubelet
from tests.install.helpers import script

V1 = "client.authentication.k8s.io/v1"
NO_KEY_IDENTIFIERS = "-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none"


def certify(folder, name, subject, *options):
    """With no extension but those in `options`, as older clusters made them."""
    command = f"openssl req -x509 -config /dev/null -nodes -keyout {name}.key -out {name}.crt -subj {subject}"
    command += f" -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 {NO_KEY_IDENTIFIERS}"
    subprocess.run([*command.split(), *options], cwd=folder, check=True, capture_output=True)


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        seen = {"token": self.headers["Authorization"], "certified": bool(self.connection.getpeercert())}
        self.send_header("Content-Length", len(body := json.dumps(seen).encode()))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def kubeconfig(tmp_path):
    """Writes one for a user."""
    signed = "-CA", "ca.crt", "-CAkey", "ca.key"
    for name in "ca", "other-ca":
        certify(tmp_path, name, "/CN=kubernetes", "-addext", "basicConstraints=CA:TRUE")
    certify(tmp_path, "server", "/CN=api", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    certify(tmp_path, "node", "/O=system:nodes/CN=system:node:ip-10-0-0-1.internal", *signed)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    context.load_verify_locations(tmp_path / "ca.crt")
    context.verify_mode = ssl.CERT_OPTIONAL

    def write(user, name="config", authority="ca.crt", address="127.0.0.1"):
        cluster = {"server": f"https://{address}:{server.server_port}", "certificate-authority": authority}
        content = {
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        put(tmp_path, name, json.dumps(content))
        return str(tmp_path / name)

    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield write
        server.shutdown()


def test_an_older_authority_is_accepted_and_verification_stays_on(kubeconfig, monkeypatch):
    usual = ssl.create_default_context

    def as_in_python_3_13(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    assert kube.Api(kubeconfig({"token": "t"})).call("GET", "/")["token"] == "Bearer t"
    for wrong in {"authority": "other-ca.crt"}, {"address": "localhost"}:
        with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
            kube.Api(kubeconfig({"token": "t"}, **wrong)).call("GET", "/")


def exec_user(folder, body):
    script(folder / "bin/plugin", f"import json, os\n{body}", f"{sys.executable} -IS")
    variables = [{"name": "HERE", "value": str(folder)}]
    return {
        "exec": {"apiVersion": V1, "command": "./bin/plugin", "env": variables, "interactiveMode": "Never"}
    }


@pytest.mark.parametrize(
    ("status", "seen"),
    [
        ("token=json.loads(os.environ['KUBERNETES_EXEC_INFO'])['apiVersion']", (f"Bearer {V1}", False)),
        (
            "clientCertificateData=open('node.crt').read(), clientKeyData=open('node.key').read()",
            (None, True),
        ),
    ],
)
def test_exec_credentials_of_version_v1(kubeconfig, tmp_path, status, seen):
    user = exec_user(
        tmp_path, f"os.chdir(os.environ['HERE'])\nprint(json.dumps(dict(status=dict({status}))))"
    )
    assert tuple(kube.Api(kubeconfig(user)).call("GET", "/").values()) == seen


@pytest.mark.parametrize(
    ("body", "words"),
    [("raise SystemExit('no role')", "failed: no role"), ("print('secret')", "printed no ExecCredential")],
)
def test_a_plugin_that_fails_is_named(kubeconfig, tmp_path, body, words):
    with pytest.raises(SetupError, match=f"bin/plugin {words}"):
        kube.Api(kubeconfig(exec_user(tmp_path, body)))


def test_the_nodes_name(kubeconfig, tmp_path, monkeypatch):
    def name(user, configured=""):
        config = Config(Paths(str(tmp_path), state_dir=str(tmp_path)), cluster=Cluster(node_name=configured))
        with publisher.connected(config, kubeconfig(user), print):
            return names.pop()

    names, token = [], {"token": "t"}
    monkeypatch.setattr(publisher, "Objects", lambda _api, node: names.append(node))
    monkeypatch.setattr("socket.gethostname", lambda: "Host")
    certified = {"client-certificate": "node.crt", "client-key": "node.key"}
    inline = {
        f"{key}-data": base64.b64encode((tmp_path / it).read_bytes()).decode()
        for key, it in certified.items()
    }
    assert name(token) == "host"
    start_kubelet(tmp_path, "--hostname-override=Flag --kubeconfig=/kubelet.conf")
    assert name(token) == "flag"
    assert name(certified) == name(inline) == "ip-10-0-0-1.internal"
    assert name(certified, "mine") == "mine"
    kubeconfig(certified, "kubelet.conf")
    assert name(token) == "ip-10-0-0-1.internal"


def seen_by_heartbeat(path):
    with contextlib.closing(https.Connection(**kube.Api(path).access)) as server:
        return json.loads(server.call("GET", "/", {})[1])


def test_the_heartbeat_has_the_publishers_identity_and_verifies_the_server_too(kubeconfig, tmp_path):
    put(tmp_path, "token", "from a file")
    inline = (base64.b64encode((tmp_path / name).read_bytes()).decode() for name in ("node.crt", "node.key"))
    for user in (
        {"token": "t"},
        {"tokenFile": str(tmp_path / "token")},
        {"client-certificate": "node.crt", "client-key": "node.key"},
        dict(zip(("client-certificate-data", "client-key-data"), inline, strict=True)),
        exec_user(tmp_path, "print(json.dumps({'status': {'token': 'asked for'}}))"),
    ):
        assert seen_by_heartbeat(kubeconfig(user)) == kube.Api(kubeconfig(user)).call("GET", "/")
    for wrong in {"authority": "other-ca.crt"}, {"address": "localhost"}:
        with pytest.raises(ssl.SSLCertVerificationError):
            seen_by_heartbeat(kubeconfig({"token": "t"}, **wrong))
    assert kube.Api(kubeconfig({"username": "a", "password": "b"})).access is None
