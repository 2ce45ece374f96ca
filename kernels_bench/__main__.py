"""`python -m kernels_bench COMMAND`. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys

COMMANDS = {
    "audit": "kernels_bench.audit",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kernels_bench")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, path in COMMANDS.items():
        module = importlib.import_module(path)
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args()
    sys.exit(importlib.import_module(COMMANDS[arguments.command]).run(arguments))


if __name__ == "__main__":
    main()
