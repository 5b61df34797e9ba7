"""`bayplan explain`."""

from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import pod_argument, terminal
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    pod_argument.declare(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of sentences")


def run(arguments: Namespace) -> None:
    namespace, pod = pod_argument.read(arguments)
    request = v1.ExplainRequest(namespace=namespace, pod=pod)
    explanation = client.call(arguments.config, lambda stub: stub.explain(request))
    if arguments.json:
        terminal.print_json(client.as_json(explanation))
        return
    console = terminal.console()
    for each in explanation.containers:
        terminal.say(console, f"{each.namespace}/{each.pod}/{each.name}", "bold")
        for reason in each.reasons:
            if not any(reason.startswith(problem.message) for problem in explanation.problem_list):
                terminal.say(console, f"  {reason}")
        if refusal := each.refusal:
            times = "once, at" if refusal.times == 1 else f"{refusal.times} times, last at"
            when = terminal.moment(refusal.last)
            terminal.say(console, f"  {refusal.event} refused {times} {when}: {refusal.message}", "red")
    for problem in explanation.problem_list:
        terminal.say(console, terminal.problem_line(client.as_problem(problem)), "red")
