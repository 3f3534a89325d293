"""The `lightning-unlearn` command. Each subcommand is a module, imported when named.

It has `add_arguments` and `run`, or else a `main` that parses its own options.
"""

import importlib
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from lightning_unlearn.errors import UnlearningError

COMMANDS = {
    "demo": "train on scikit-learn's digits, forget some rows, and compare with retraining",
    "plan": "work out the noise, the steps and the cost before any training",
    "fit": "train the model of a YAML config, with its unlearning method",
    "unlearn": "forget the ids of a request file, and print the certificate",
    "verify": "check a certificate, and that a checkpoint is the model it is about",
    "history": "list a lineage's requests, check its certificates, or print a receipt for one id",
    "audit": "attack a method, and set a lower bound on its epsilon beside the certified one",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0 on success, 1 on a refusal or a failed check, and 2 on bad usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(words)
    except UnlearningError as error:
        print(f"lightning-unlearn {words[0]}: {error}", file=sys.stderr)
        return 1


def _dispatch(words: list[str]) -> int:
    parser = ArgumentParser(prog="lightning-unlearn", description="Certified machine unlearning for PyTorch Lightning.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=RawDescriptionHelpFormatter)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            if hasattr(module, "main"):
                return int(module.main(words[1:]))
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    arguments = parser.parse_args(words)
    return int(arguments.run(arguments))
