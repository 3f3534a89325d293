"""After a later fit, certify that the earlier deletions still hold for its weights. It takes the config of `fit`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from jsonargparse import ArgumentParser

from lightning_unlearn.cli.configured import LATEST, Configured
from lightning_unlearn.cli.stops import unfinished_exits
from lightning_unlearn.errors import printable
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.queue import RequestQueue


def declare(parser: ArgumentParser) -> None:
    """The options that `export` has too."""
    parser.add_argument("--json", action="store_true", help="print JSON, and everything else to standard error")
    parser.add_argument("--ckpt-path", type=str | None, help="the model; if null, the latest in the method's folder")


def certified(cli: Configured) -> Certificate:
    """Load the model, and find or issue its certificate."""
    checkpoint = cli.checkpoint(cli.config.ckpt_path or LATEST)
    return cli.trainer.certify(cli.model, ckpt_path=checkpoint, weights_only=cli.config.weights_only)


def report(cli: Configured, certificate: Certificate, **more: object) -> None:
    """Print the certificate with its file, on rank 0."""
    lineage = Lineage(cli.method().dirpath)
    if cli.trainer.is_global_zero:
        path = lineage.certificate(next(e.number for e in lineage.ledger.issued() if e.certificate == certificate))
        if cli.config.json:
            more["open_tickets"] = [ticket.request_id for ticket in RequestQueue(lineage.folder).open()]
            fields = {"format_version": 1, "certificate": asdict(certificate), "certificate_path": str(path), **more}
            print(json.dumps(fields, indent=2))
        else:
            print(printable(f"{certificate}\n\nCertificate: {path}"))


def main(words: Sequence[str]) -> int:
    """Parse the options, and print the certificate."""
    cli = Configured("certify", __doc__, words, declare)
    with unfinished_exits(), redirect_stdout(sys.stderr if cli.config.json else sys.stdout):
        certificate = certified(cli)
    report(cli, certificate)
    return 0
