"""A kubeconfig's credentials, used as the kubelet uses them, and the node that they name."""

import base64
import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightkube import ConfigError, SingleConfig
from lightkube.config.models import User, UserExec

from agent import files

_EXEC_SECONDS = 60
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END", re.DOTALL)
# In DER: the identifier of a common name, the tag of a string, and its length in the short or a long form.
_COMMON_NAME = re.compile(rb"\x06\x03\x55\x04\x03[\x0c\x13](?:([\x00-\x7f])|\x81(.)|\x82(..))", re.DOTALL)
_NODE_USER = re.compile(rb"(?:system|bayplan):node:([a-z0-9.-]+)")


def resolved(config: SingleConfig) -> SingleConfig:
    """With what its `exec` plugin gives. A run of the publisher is short, so the plugin is asked once.

    lightkube would refuse version v1, give the plugin no request, and take no certificate from it.
    """
    user = config.user
    if not (user and user.exec) or user.token or user.token_file or user.client_cert or user.client_cert_data:
        return config
    status = _run_plugin(config, user.exec)
    certificate, key = (
        base64.b64encode(status[name].encode()).decode() if status.get(name) else None
        for name in ("clientCertificateData", "clientKeyData")
    )
    if not (status.get("token") or (certificate and key)):
        raise ConfigError(f"{user.exec.command} gave neither a token nor a certificate with its key")
    user = User(token=status.get("token") or None, client_cert_data=certificate, client_key_data=key)
    return config._replace(user=user)


def node_name(config: SingleConfig) -> str:
    """The node in the client certificate's common name, or nothing. Raises OSError or ValueError."""
    user = config.user
    first = _PEM.search(_content(config, user.client_cert_data, user.client_cert)) if user else None
    certificate = base64.b64decode(first[1]) if first else b""
    for name in _COMMON_NAME.finditer(certificate):
        length = int.from_bytes(b"".join(name.groups(b"")))
        if node := _NODE_USER.fullmatch(certificate, name.end(), name.end() + length):
            return node[1].decode()
    return ""


def access(config: SingleConfig) -> dict[str, Any] | None:
    """The arguments of `https.Connection`. None for the unusual ways in that it does not know."""
    user, cluster, url = config.user, config.cluster, urlsplit(config.cluster.server)
    authority = _source(
        config, None if cluster.certificate_auth else cluster.certificate_auth_data, cluster.certificate_auth
    )
    if not (user and authority) or user.username or url.path.strip("/") or url.username:
        return None
    identity = [
        _source(config, user.client_cert_data, user.client_cert),
        _source(config, user.client_key_data, user.client_key),
    ]
    headers = {"User-Agent": "bayplan"}
    if token := files.read(user.token_file) if user.token_file else user.token:
        headers["Authorization"] = f"Bearer {token}"
    return {
        "host": url.hostname,
        "port": url.port or 443,
        "headers": headers,
        "authority": authority,
        "identity": identity if all(identity) else [],
    }


def _source(config: SingleConfig, data: str | None, file: str | None) -> str | bytes:
    """A file stays a path, so that a key is not copied without need, and a renewed one is used."""
    if data:
        return base64.b64decode(data)
    return os.path.abspath(config.abs_file(file)) if file else ""


def _content(config: SingleConfig, data: str | None, file: str | None) -> bytes:
    source = _source(config, data, file) or b""
    return Path(source).read_bytes() if isinstance(source, str) else source


def _run_plugin(config: SingleConfig, plugin: UserExec) -> Mapping[str, str]:
    authority = _content(config, config.cluster.certificate_auth_data, config.cluster.certificate_auth)
    cluster = {
        "server": config.cluster.server,
        "certificate-authority-data": base64.b64encode(authority).decode(),
    }
    request = {
        "apiVersion": plugin.apiVersion,
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": cluster},
    }
    variables = {each.name: each.value for each in plugin.env or ()}
    # A bare name is looked for on PATH, and a relative path starts at the kubeconfig.
    program = config.abs_file(plugin.command) if "/" in plugin.command else plugin.command
    try:
        done = subprocess.run(
            [program, *(plugin.args or ())],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_EXEC_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{plugin.command} gave no credentials in {_EXEC_SECONDS} s") from None
    if done.returncode:
        raise ConfigError(f"{plugin.command} failed: {done.stderr.decode(errors='replace').strip()[-200:]}")
    try:
        return dict(json.loads(done.stdout)["status"])
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{plugin.command} printed no ExecCredential") from None
