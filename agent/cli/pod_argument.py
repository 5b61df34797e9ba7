"""How a command is told a pod. `noise` loads this before it has left the pod's CPUs, so it imports little."""

from argparse import ArgumentParser, Namespace


def declare(parser: ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "pod",
        nargs="?" if optional else None,
        default="",
        metavar="POD",
        help="NAME, NAMESPACE/NAME or a uid",
    )
    parser.add_argument("-n", "--namespace", default="", help="default: any")


def read(arguments: Namespace) -> tuple[str, str]:
    """The namespace, which is empty for any, and the name or uid."""
    namespace, _, pod = arguments.pod.rpartition("/")
    return namespace or arguments.namespace, pod
