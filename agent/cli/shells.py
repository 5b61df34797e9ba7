"""Completion scripts. They are static, so that pressing Tab starts no Python and no agent.

shtab's scripts do not complete the value in `--option=value`, and its script for zsh cannot be sourced.
"""

import re
from collections.abc import Callable, Iterator
from shlex import quote

from agent.cli.outline import Argument, Command

_BASH = """\
_bayplan() {
    local current=${COMP_WORDS[COMP_CWORD]} command=bayplan option= word words= paths=
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        if [[ $option ]]; then
            [[ $word == = ]] || option=  # bash splits --option=value into three words
            continue
        fi
        case "$command $word" in
            %(commands)s) command+=" $word" ;;
            %(with_value)s) option=$word ;;
        esac
    done
    if [[ $option ]]; then
        [[ $current == = ]] && current=
    elif [[ $current == -* ]]; then
        option=-
    fi
    case "$command $option" in
%(cases)s
    esac
    mapfile -t COMPREPLY < <(compgen $paths -W "$words" -- "$current")
    [[ -z $paths ]] || compopt -o filenames 2>/dev/null
    return 0
}
complete -F _bayplan bayplan
"""

_FISH = """\
function __bayplan_is
    set -l command bayplan
    set -l skip 0
    for word in (commandline -opc)[2..]
        if test $skip = 1
            set skip 0
        else if contains -- "$command $word" %(commands)s
            set command "$command $word"
        else if contains -- "$command $word" %(with_value)s
            set skip 1
        end
    end
    test "$command" = "$argv"
end

complete -c bayplan -f
%(rules)s
"""


def _commands(root: Command) -> list[str]:
    return [quote(command.name) for command in root.walk() if command is not root]


def _options_with_value(root: Command) -> list[str]:
    """The options that take the next word, each behind its command."""
    return [
        quote(f"{command.name} {flag}")
        for command in root.walk()
        for option in command.options
        for flag in option.flags
        if option.value
    ]


def _bash(root: Command) -> str:
    cases = (f"        {line} ;;" for command in root.walk() for line in _bash_cases(command))
    parts = {"commands": "|".join(_commands(root)), "with_value": "|".join(_options_with_value(root))}
    return _BASH % (parts | {"cases": "\n".join(cases)})


def _bash_cases(command: Command) -> Iterator[str]:
    def case(keys: tuple[str, ...], words: list[str], *arguments: Argument) -> str:
        words = words + [choice for each in arguments for choice in each.choices]
        paths = ""  # the option of compgen that lists them
        if any(each.is_file for each in arguments):
            paths = "-f"
        elif any(each.is_folder for each in arguments):
            paths = "-d"
        patterns = "|".join(quote(f"{command.name} {key}") for key in keys)
        return f"{patterns}) words={quote(' '.join(words))} paths={paths}"

    yield case(("",), [each.words[-1] for each in command.commands], *command.positionals)
    yield case(("-",), [flag for option in command.options for flag in option.flags])
    yield from (case(option.flags, [], option) for option in command.options if option.value)


def _zsh(root: Command) -> str:
    functions = "\n".join(line for command in root.walk() for line in _zsh_function(command))
    # The first branch is for a file in $fpath, the second for one that is sourced.
    start = 'if [[ $funcstack[1] == _bayplan ]]; then _bayplan "$@"; else compdef _bayplan bayplan; fi'
    return f"#compdef bayplan\n\n{functions}\n{start}\n"


def _zsh_function(command: Command) -> Iterator[str]:
    specs = [_zsh_option(flag, option) for option in command.options for flag in option.flags]
    for positional in command.positionals:
        repeat = "*" if positional.many else ""
        specs.append(repeat + _zsh_value(positional))
    if command.commands:
        specs += [":command:->command", "*::argument:->argument"]
    yield f"{_zsh_name(command)}() {{"
    yield "    local curcontext=$curcontext state state_descr line"
    yield "    local -A opt_args"
    yield " \\\n        ".join(["    _arguments -C", *map(quote, specs)])
    if command.commands:
        described = " ".join(quote(f"{each.words[-1]}:{each.summary}") for each in command.commands)
        yield f"    local -a choices=({described})"
        yield "    case $state:$words[1] in"
        yield "        command:*) _describe command choices ;;"
        yield from (f"        argument:{each.words[-1]}) {_zsh_name(each)} ;;" for each in command.commands)
        yield "    esac"
    yield "}\n"


def _zsh_name(command: Command) -> str:
    return "_" + "_".join(command.words)


def _zsh_option(flag: str, option: Argument) -> str:
    description = f"[{_zsh_text(option.help)}]"
    if not option.value:
        return flag + description
    equals = "=" if flag.startswith("--") else ""
    return flag + equals + description + _zsh_value(option)


def _zsh_value(argument: Argument) -> str:
    if argument.choices:
        action = f"({' '.join(argument.choices)})"
    elif argument.is_file:
        action = "_files"
    elif argument.is_folder:
        action = "_files -/"
    else:
        action = " "  # shows the placeholder, and offers nothing
    return f":{_zsh_text(argument.value)}:{action}"


def _zsh_text(text: str) -> str:
    return re.sub(r"[][:\\]", r"\\\g<0>", text)


def _fish(root: Command) -> str:
    rules = (
        f"complete -c bayplan -n '__bayplan_is {command.name}' {rule}"
        for command in root.walk()
        for rule in _fish_rules(command)
    )
    parts = {"commands": " ".join(_commands(root)), "with_value": " ".join(_options_with_value(root))}
    return _FISH % (parts | {"rules": "\n".join(rules)})


def _fish_rules(command: Command) -> Iterator[str]:
    for each in command.commands:
        yield f"-a {each.words[-1]} -d {_fish_text(each.summary)}"
    for argument in (*command.options, *command.positionals):
        rule = [f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}" for flag in argument.flags]
        if argument.flags and argument.value:
            rule.append("-r" if argument.is_file else "-x")
        if argument.is_file:
            rule.append("-F")
        elif argument.is_folder:
            rule.append("-a '(__fish_complete_directories)'")
        elif argument.choices:
            rule.append(f"-a {_fish_text(' '.join(argument.choices))}")
        if rule:
            yield " ".join([*rule, "-d", _fish_text(argument.help)])


def _fish_text(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


SCRIPTS: dict[str, Callable[[Command], str]] = {"bash": _bash, "zsh": _zsh, "fish": _fish}
