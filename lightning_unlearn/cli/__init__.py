"""The `lightning-unlearn` command. Each subcommand is a module, imported when named.

It has `add_arguments` and `run`, or else a `main` that parses its own options.
"""

import importlib
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from lightning_unlearn import __version__
from lightning_unlearn.cli.stops import Stopped, stoppable, unfinished_exits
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
    """Run a command, and return its exit status.

    That is 0 on success, 1 on a refusal or a failed check, 2 on bad usage, 130 after Ctrl-C and 143 after SIGTERM.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with stoppable():
            return _dispatch(words)
    except (UnlearningError, Stopped) as error:
        print(f"{' '.join(['lightning-unlearn', *words[:1]])}: {error}", file=sys.stderr)
        return error.status if isinstance(error, Stopped) else 1


def _dispatch(words: list[str]) -> int:
    parser = ArgumentParser(prog="lightning-unlearn", description="Certified machine unlearning for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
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
    with unfinished_exits():
        return int(arguments.run(arguments))
