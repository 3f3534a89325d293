"""Forget the ids of a request file, and print the certificate. It takes the config that `fit` took."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace

from lightning_unlearn.cli.configured import LATEST, Configured
from lightning_unlearn.cli.stops import unfinished_exits
from lightning_unlearn.data.request_files import read_ids
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import Stamp


def _declare(parser: ArgumentParser) -> None:
    # Without a type, jsonargparse leaves a value as it was typed: 007 is not 7, and `null` is a name.
    parser.add_argument("--forget", metavar="FILE", help="the request file: text, CSV or JSON")
    parser.add_argument("--column", metavar="NAME", help="the heading of its ids, if that is not plain to see")
    parser.add_argument("--id", action="append", help="an id to forget, in place of a file; it may be repeated")
    parser.add_argument("--finish", action="store_true", help="only finish a request that was interrupted")
    parser.add_argument("--request-id", metavar="TEXT", help="your own ticket reference, for the certificate")
    parser.add_argument(
        "--missing",
        type=Literal["error", "ignore"],
        default="error",
        help="for ids that were never trained on; 'ignore' keeps them out of later training",
    )
    parser.add_argument("--trained-ids", metavar="FILE", help="the manifest of a model that was trained elsewhere")
    parser.add_argument("--json", action="store_true", help="print JSON, and everything else to standard error")
    parser.add_argument("--ckpt-path", type=str | None, help="the model; if null, the latest in the method's folder")


def main(words: Sequence[str]) -> int:
    """Parse the options and serve the request. Rank 0 prints."""
    cli = Configured("unlearn", __doc__, words, _declare)
    options, method = cli.config, cli.method()
    with unfinished_exits(), redirect_stdout(sys.stderr if options.json else sys.stdout):
        certificate = cli.trainer.unlearn(
            _request(options),
            model=cli.model,
            datamodule=cli.datamodule,
            ckpt_path=cli.checkpoint(options.ckpt_path or LATEST),
            weights_only=options.weights_only,
            trained_ids=options.trained_ids,
            missing=options.missing,
            request_id=options.request_id,
        )
    stamp = Stamp.of(cli.model)
    if cli.trainer.is_global_zero and stamp is not None:
        path = Lineage(method.dirpath).certificate(stamp.requests)
        if options.json:
            files = {"certificate_path": str(path), "checkpoint_path": str(method.checkpoint_path)}
            report = {"format_version": 1, "certificate": asdict(certificate), **files, "cost": method.cost}
            print(json.dumps(report, indent=2))
        else:
            print(f"{certificate}\n\nCertificate: {path}\nClean model: {method.checkpoint_path}\n{_cost(method.cost)}")
    return 0


def _request(options: Namespace) -> Any:
    if (options.forget is not None) + bool(options.id) + options.finish != 1:
        raise UnlearningError("Say what to forget with exactly one of `--forget FILE`, `--id ID` and `--finish`.")
    if options.forget is None:
        if options.column is not None:
            raise UnlearningError("`--column` names a column of the file given as `--forget`, and there is none.")
        return options.id or []
    return options.forget if options.column is None else read_ids(options.forget, column=options.column)


def _cost(cost: dict[str, Any]) -> str:
    if not cost:
        return "No row of this request was still in the model, so this is the latest certificate and not a new one."
    share = cost.get("share_of_training")
    return f"It took {cost['seconds']:,.1f} s" + ("." if share is None else f", {share:.2%} of the training's time.")
