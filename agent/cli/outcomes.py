"""A notifier's results, as `bayplan notify` and `bayplan notifications` show them."""

from rich.console import Console

from agent.cli import terminal
from agent.errors import counted
from agent.gen.rpc.bayplan import v1


def show(notification: v1.Notification, console: Console) -> None:
    if notification.repeated:
        terminal.say(
            console, f"request {notification.id} was made before, so nothing was run again", "yellow"
        )
    if not notification.results:
        terminal.say(console, why_empty(notification), "yellow")
        return
    rows = [
        terminal.Row((label(each), each.outcome, f"{each.seconds:.2f}", each.message), style(each))
        for each in notification.results
    ]
    terminal.table(console, ("CONTAINER", "OUTCOME", "SECONDS", "MESSAGE"), rows)
    for each in notification.results:
        for stream, text in ("stdout", each.stdout), ("stderr", each.stderr):
            for line in text.splitlines():
                terminal.say(console, f"{label(each)} {stream}: {line}")
        if each.truncated:
            terminal.say(console, f"note: {label(each)} wrote more; only the end is kept", "yellow")
    if notification.pods_skipped:
        skipped = counted(notification.pods_skipped, "matching pod")
        terminal.say(console, f"note: {skipped} had {_lacking(notification)}", "yellow")


def why_empty(notification: v1.Notification) -> str:
    if notification.expired:
        return "its results are unknown: they are no longer kept"
    if not notification.pods_matched:
        return "nothing matched: no such pod runs on this node"
    return f"nothing matched: {counted(notification.pods_matched, 'pod')} with {_lacking(notification)}"


def succeeded(result: v1.NotifierResult) -> bool:
    return result.outcome == "succeeded"


def style(result: v1.NotifierResult) -> str:
    return "" if succeeded(result) or result.outcome == "pending" else "red"


def label(result: v1.NotifierResult) -> str:
    return f"{result.namespace}/{result.pod}/{result.container}"


def _lacking(notification: v1.Notification) -> str:
    return f"no running container that declares {notification.notifier}"
