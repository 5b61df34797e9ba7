"""The node's keys. One self-signed certificate is the authority, every server and every client."""

import json
from pathlib import Path

from testnode.host import run

# Pods find the API server at the first address for services, so there the guest needs no kube-proxy.
SERVICES, API_IN_GUEST = "10.0.2.96/28", "10.0.2.97"


def generate(folder: Path) -> None:
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "testnode", "-f", folder / "ssh")
    certify(folder)


def certify(folder: Path) -> None:
    run(
        *("openssl", "req", "-x509", "-nodes", "-days", "3650"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-subj", "/O=system:masters/CN=testnode"),
        *("-addext", f"subjectAltName=DNS:localhost,IP:127.0.0.1,IP:{API_IN_GUEST}"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )


def kubeconfig(server: str, folder: Path) -> str:
    certificate, key = str(folder / "tls.crt"), str(folder / "tls.key")
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": certificate}}],
        "users": [{"name": "test", "user": {"client-certificate": certificate, "client-key": key}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    return json.dumps(config, indent=2)
