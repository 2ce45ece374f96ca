"""`python -m kernels_bench COMMAND`. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from kernels_bench.timing.errors import REFUSED, Refusal

COMMANDS = {
    "audit": "kernels_bench.audit",
    "compile": "kernels_bench.compile_ahead",
    "ops": "kernels_bench.timing.ops",
    "blocks": "kernels_bench.timing.blocks",
    "train": "kernels_bench.timing.train",
    "launch": "kernels_bench.timing.launch_cost",
    "tune": "kernels_bench.tune",
    "all": "kernels_bench.everything",
    "report": "kernels_bench.report",
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m kernels_bench")
    commands = parser.add_subparsers(dest="command", required=True)
    # A command loads only its own module, so that it needs nothing that another one imports.
    for name in [word for word in words[:1] if word in COMMANDS] or COMMANDS:
        module = importlib.import_module(COMMANDS[name])
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser.parse_args(words, argparse.Namespace(words=list(words)))


def main(words: Sequence[str]) -> int:
    arguments = parse(words)
    try:
        return importlib.import_module(COMMANDS[arguments.command]).run(arguments)
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
