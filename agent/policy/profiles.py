"""Which profile a pod gets: the one that it names, else the first that matches it."""

from agent.errors import NotPermitted, Refusal, quoted
from agent.policy.config import Config, Match
from agent.policy.settings import Setting
from agent.policy.values import listed, matches
from agent.workload import Pod


def named(setting: Setting, namespace: str, config: Config) -> str:
    name: str = setting.value
    if (profile := config.profiles.get(name)) is None:
        usable = [other for other, it in config.profiles.items() if matches(namespace, it.namespaces)]
        remedy = f"use {listed(usable)}" if usable else "add it to the node's [profiles]"
        raise Refusal(f"{setting.origin} names profile {quoted(name)}, which this node lacks; {remedy}")
    check_namespace(f"profile {name}", namespace, profile.namespaces, f"profiles.{name}")
    return name


def matching(pod: Pod, config: Config) -> str:
    """Empty if none does. A pod's author chooses its labels, so `namespaces` still has the last word."""
    for name, profile in config.profiles.items():
        if profile.match and _fits(pod, profile.match) and matches(pod.namespace, profile.namespaces):
            return name
    return ""


def check_namespace(what: str, namespace: str, patterns: tuple[str, ...], table: str) -> None:
    if not matches(namespace, patterns):
        message = f"{what} is not open to namespace {quoted(namespace)}; add it to {table}.namespaces"
        raise NotPermitted(message, (*table.split(".", 1), "namespaces"), namespace)


def _fits(pod: Pod, match: Match) -> bool:
    return (
        matches(pod.namespace, match.namespaces)
        and matches(pod.runtime_handler, match.runtime_handlers)
        and all(
            key in has and matches(has[key], [want])
            for has, wanted in ((pod.labels, match.labels), (pod.annotations, match.annotations))
            for key, want in wanted.items()
        )
    )
