"""`bayplan history`. It reads the files itself, so it works when the agent does not."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from agent import config_files
from agent.cli import pod_argument, terminal
from agent.errors import SetupError, quoted
from agent.state import history

_STYLES = {"warning": "yellow", "error": "red"}


def declare(parser: ArgumentParser) -> None:
    pod_argument.declare(parser, optional=True)
    parser.add_argument(
        "--limit",
        type=_count,
        default=50,
        metavar="N",
        help="the latest N, or 0 for all; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of lines")


def run(arguments: Namespace) -> None:
    namespace, pod = pod_argument.read(arguments)
    folder = config_files.find_paths(arguments.config).state_dir
    try:
        found = [
            entry
            for entry in history.read(folder)
            if pod in ("", entry.pod, entry.uid) and namespace in ("", entry.namespace)
        ]
    except PermissionError:
        raise SetupError(f"{folder} is for root only; use sudo") from None
    except OSError as error:
        raise SetupError(f"cannot read the history: {error}; check paths.state_dir") from None
    shown = found[-arguments.limit :]
    if arguments.json:
        terminal.print_json({"entries": [entry._asdict() for entry in shown]})
        return
    console = terminal.console()
    if not found:
        about = f" of {quoted(f'{namespace}/{pod}'.strip('/'))}" if namespace or pod else ""
        terminal.say(console, f"There is no history{about} in {folder}.")
    if left_out := len(found) - len(shown):
        terminal.say(console, f"({left_out} earlier; --limit 0 shows all)", "dim")
    for entry in shown:
        when = terminal.moment(entry.time)
        terminal.say(console, f"{when}  {entry.event:8}  {entry.sentence}", _STYLES.get(entry.level, ""))


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ArgumentTypeError("use a whole number, or 0 for all")
    return int(text)
