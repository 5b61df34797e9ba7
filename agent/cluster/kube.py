"""The API server, reached as the configured kubeconfig says and in no other way."""

import contextlib
import ssl
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import httpx2
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from agent.cluster import credentials, heartbeat
from agent.errors import SetupError

MERGE, STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
JSON, JSON_PATCH = "application/json", "application/json-patch+json"
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"  # in a pod, in place of a kubeconfig
_TIMEOUT_SECONDS = 15
_WRONG_FILE = ConfigError, httpx2.InvalidURL, OSError, ValueError, LookupError, TypeError, AttributeError


class ApiError(SetupError):
    """The server has answered, with an error."""

    def __init__(self, status: int, message: str, name: str = "") -> None:
        """`name` is of the object that the answer is about."""
        super().__init__(message)
        self.status = status
        # The server names no object if it does not know the whole kind.
        self.lacks_object = status == HTTPStatus.NOT_FOUND and bool(name)


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def owner(node: Any) -> dict[str, str]:
    """For an object that goes when its node does."""
    metadata = node["metadata"]
    return {"apiVersion": "v1", "kind": "Node", "name": metadata["name"], "uid": metadata["uid"]}


def certified_node(kubeconfig: str) -> str:
    """The node that a kubeconfig's client certificate names. Empty if there is none, or it cannot be read."""
    try:
        config = KubeConfig.from_file(kubeconfig).get()
        return credentials.node_name(config) if config else ""
    except (yaml.YAMLError, *_WRONG_FILE):
        return ""


class Api:
    """lightkube reads the kubeconfig and authenticates. Its `Client` cannot list from the server's cache."""

    def __init__(self, kubeconfig: str) -> None:
        try:
            load = KubeConfig.from_service_account if kubeconfig == SERVICE_ACCOUNT else KubeConfig.from_file
            config = load(kubeconfig).get()
            # Where the file names no server, lightkube has filled in a plain one on localhost.
            if not (config and config.user and config.cluster.server.startswith("https://")):
                raise ConfigError("its current context needs a user and an https server")
            config = credentials.resolved(config)
            self.node_name = credentials.node_name(config)  # empty unless a client certificate names one
            options = client_adapter.ConnectionParams(httpx2.Timeout(_TIMEOUT_SECONDS), trust_env=False)
            parameters = options.httpx_params(config)
            # The kubelet's rules for a chain. Python 3.13's strict ones refuse older clusters' certificates,
            # which lack key identifiers. Signatures, dates and the server's name are checked all the same.
            parameters["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
            parameters["verify"].verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            self._client = httpx2.Client(**parameters)
            self.access = credentials.access(config)
        except yaml.YAMLError:  # whose message would quote the file's secrets
            raise SetupError(f"{kubeconfig} is not YAML; correct it, or cluster.kubeconfig") from None
        except _WRONG_FILE as error:
            why = f"{kubeconfig} is no usable kubeconfig ({error!r}); correct it, or cluster.kubeconfig"
            raise SetupError(why) from None
        self._server = config.cluster.server
        self.read: dict[str, list[object]] = {}  # the versions in the last answer to each GET, by path
        self.clock_ahead = 0.0  # the server's clock minus this node's, up to a second too low

    def close(self) -> None:
        self._client.close()

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = JSON,
        accept: str = "*/*",
    ) -> Any:
        try:
            headers = {"Content-Type": content_type, "Accept": accept, "User-Agent": "bayplan"}
            response = self._client.request(method, path, json=body, headers=headers)
        except (httpx2.HTTPError, ConfigError, OSError) as error:
            raise SetupError(f"no answer from {self._server} ({error!r}); the next run catches up") from None
        with contextlib.suppress(KeyError, ValueError):
            self.clock_ahead = parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
        if method == "GET":
            self.read[path] = heartbeat.versions(path, response.status_code, response.content)
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict):
            return answer
        if not isinstance(answer, dict):
            answer = {"message": response.text[:200].strip()}
        remedy = ""
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            remedy = "; check the credentials and the roles in deploy/"
        message = f"{method} {path} gave {response.status_code}: {answer.get('message')}{remedy}"
        raise ApiError(response.status_code, message, (answer.get("details") or {}).get("name", ""))
