"""Forget the ids of a request file and of all open tickets, and print the certificate. It takes the config of `fit`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace

from lightning_unlearn.cli.configured import LATEST, Configured
from lightning_unlearn.cli.request import add_file_parts, names_a_part
from lightning_unlearn.cli.stops import unfinished_exits
from lightning_unlearn.data.request_files import read_ids
from lightning_unlearn.errors import UnlearningError, printable
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.queue import RequestQueue
from lightning_unlearn.store.checkpoints import Stamp


def _declare(parser: ArgumentParser) -> None:
    # Without a type, jsonargparse leaves a value as it was typed: 007 is not 7, and `null` is a name.
    parser.add_argument("--forget", metavar="FILE", help="the request file: text, CSV, JSON or .xlsx")
    add_file_parts(parser)
    parser.add_argument("--id", action="append", help="an id to forget, in place of a file; it may be repeated")
    parser.add_argument("--finish", action="store_true", help="only finish a request that was interrupted")
    parser.add_argument("--queued", action="store_true", help="serve the open tickets; status 3 if none is ready")
    parser.add_argument("--min-batch", type=int, default=1, help="with --queued, wait until this many ids are queued")
    parser.add_argument("--days-ahead", type=int, default=1, help="but not beyond this many days before a deadline")
    parser.add_argument("--no-compare", action="store_true", help="do not validate before and after")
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
    forget = _request(options)
    if options.queued and _waits(cli):
        return 3
    with unfinished_exits(), redirect_stdout(sys.stderr if options.json else sys.stdout):
        certificate = cli.trainer.unlearn(
            forget,
            model=cli.model,
            datamodule=cli.datamodule,
            ckpt_path=cli.checkpoint(options.ckpt_path or LATEST),
            weights_only=options.weights_only,
            trained_ids=options.trained_ids,
            missing=options.missing,
            request_id=options.request_id,
            compare=not options.no_compare,
        )
    stamp = Stamp.of(cli.model)
    if cli.trainer.is_global_zero and stamp is not None:
        path = Lineage(method.dirpath).certificate(stamp.requests)
        if options.json:
            files = {"certificate_path": str(path), "checkpoint_path": str(method.checkpoint_path)}
            report = {"format_version": 1, "certificate": asdict(certificate), **files, "cost": method.cost}
            print(json.dumps(report | {"metrics": method.metrics}, indent=2))
        else:
            places = f"Certificate: {path}\nClean model: {method.checkpoint_path}"
            print(printable(f"{certificate}\n\n{places}\n{_cost(method.cost)}"))
    return 0


def _request(options: Namespace) -> Any:
    if (options.forget is not None) + bool(options.id) + options.finish + options.queued != 1:
        raise UnlearningError(
            "Say what to forget with exactly one of `--forget FILE`, `--id ID`, `--queued` and `--finish`."
        )
    if options.min_batch < 1 or options.days_ahead < 0 or (options.min_batch > 1 and not options.queued):
        raise UnlearningError("`--min-batch` needs `--queued` and is at least 1, and `--days-ahead` is at least 0.")
    if names_a_part(options):
        return read_ids(options.forget, options.column, sheet=options.sheet)
    return (options.id or []) if options.forget is None else options.forget


def _waits(cli: Configured) -> bool:
    """Whether the queue is not ready to be served, which it then says."""
    options, folder = cli.config, cli.folder()
    if folder is None:
        raise UnlearningError("`--queued` needs the lineage's folder. Pass `--method.dirpath FOLDER`.")
    queue = RequestQueue(folder)
    if queue.ready(options.min_batch, days_ahead=options.days_ahead):
        return False
    count = len(queue.open())
    why = f"too few ids wait in {count:,} open ticket{'s' * (count > 1)}, and no deadline is near"
    if options.json:
        print(json.dumps({"format_version": 1, "certificate": None, "open_tickets": count}, indent=2))
    else:
        print(f"Nothing was forgotten: {why if count else 'no ticket is open'}.")
    return True


def _cost(cost: dict[str, Any]) -> str:
    if not cost:
        return "No row of this request was still in the model, so this is the latest certificate and not a new one."
    share = cost.get("share_of_training")
    return f"It took {cost['seconds']:,.1f} s" + ("." if share is None else f", {share:.2%} of the training's time.")
