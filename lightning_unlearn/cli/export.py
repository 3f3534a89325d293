"""Write the newest model and its certificate into a folder for deployment, and sign it. It takes the config of `fit`.

After a later fit it first does what `certify` does.
"""

import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

from jsonargparse import ArgumentParser

from lightning_unlearn.cli import certify
from lightning_unlearn.cli.configured import Configured
from lightning_unlearn.cli.stops import unfinished_exits
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.releases.both_models import promise
from lightning_unlearn.releases.folder import export


def _declare(parser: ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FOLDER", help="the release's folder, which must be new or empty")
    parser.add_argument("--private-key", metavar="FILE", help="the PEM file of an elliptic-curve key to sign with")
    certify.declare(parser)


def main(words: Sequence[str]) -> int:
    """Parse the options, and write the release."""
    cli = Configured("export", __doc__, words, _declare)
    options = cli.config
    if options.output is None:
        raise UnlearningError("Name the release's folder with `--output FOLDER`.")
    with unfinished_exits(), redirect_stdout(sys.stderr if options.json else sys.stdout):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* queued ticket")  # `export` says it too
            certificate = certify.certified(cli)
        if cli.trainer.is_global_zero:
            export(cli.model, certificate, options.output, private_key=options.private_key)
    certify.report(cli, certificate, release_path=options.output, both_models=promise(certificate))
    return 0
