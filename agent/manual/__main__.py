"""`python -m agent.manual FOLDER` writes the pages and the completions, laid out as below /usr/share."""

import argparse
from pathlib import Path

from agent.cli import main, parsers
from agent.manual import pages

_SCRIPT_PATHS = {
    "bash": "bash-completion/completions/bayplan",
    "zsh": "zsh/vendor-completions/_bayplan",
    "fish": "fish/vendor_completions.d/bayplan.fish",
}


def write(folder: Path) -> None:
    texts = {f"man/man1/{name}.1": text for name, text in pages.by_name(main.parser()).items()}
    texts |= {path: parsers.completion_script(main.parser(), shell) for shell, path in _SCRIPT_PATHS.items()}
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m agent.manual", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    try:
        write(parser.parse_args().folder)
    except OSError as error:
        parser.exit(1, f"{error}; name a writable folder\n")
