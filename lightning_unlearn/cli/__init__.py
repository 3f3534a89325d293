"""The `lightning-unlearn` command. Each subcommand is a module, imported when named.

It has `add_arguments` and `run`, or else a `main` that parses its own options.
"""

import importlib
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from lightning_unlearn import __version__
from lightning_unlearn.cli.stops import Stopped, stoppable, unfinished_exits
from lightning_unlearn.cli.terminal import escape_complaints
from lightning_unlearn.errors import UnlearningError, printable

COMMANDS = {
    "demo": "train on scikit-learn's digits, forget some rows, and compare with retraining",
    "plan": "work out the noise, the steps and the cost before any training",
    "fit": "train the model of a YAML config, with its unlearning method",
    "request": "queue a withdrawal at once, without the model",
    "unlearn": "forget the ids of a request file and of the queue, and print the certificate",
    "certify": "after a later fit, certify that the earlier deletions still hold",
    "export": "write the model and its certificate into a signed folder",
    "verify-export": "check such a folder, with a public key alone",
    "verify": "check a certificate, and that a checkpoint is the model it is about",
    "history": "list a lineage's requests and tickets, check its certificates, or print a receipt",
    "audit": "attack a method, and set a lower bound on its epsilon beside the certified one",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 0 on success, 1 on a refusal or a failed check, 2 on bad usage, 3 if nothing was decided or done,
    130 after Ctrl-C and 143 after SIGTERM.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    words[:1] = [word.replace("_", "-") for word in words[:1]]
    try:
        with stoppable():
            return _dispatch(words)
    except (UnlearningError, Stopped) as error:
        print(printable(f"{' '.join(['lightning-unlearn', *words[:1]])}: {error}"), file=sys.stderr)
        return error.status if isinstance(error, Stopped) else 1


def _dispatch(words: list[str]) -> int:
    parser = ArgumentParser(prog="lightning-unlearn", description="Certified machine unlearning for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=RawDescriptionHelpFormatter)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            if hasattr(module, "main"):
                return int(module.main(words[1:]))
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
            escape_complaints(command)
    escape_complaints(parser)
    arguments = parser.parse_args(words)
    with unfinished_exits():
        return int(arguments.run(arguments))
