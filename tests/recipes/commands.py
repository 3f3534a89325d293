"""`lightning-unlearn` in this process, as if it were a new one."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

from lightning_unlearn import Certificate
from lightning_unlearn.cli import main

QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_model_summary=false", "--trainer.num_sanity_val_steps=0"]


def run(*words, status=0):
    """What the command prints, or for any other status than 0 its complaint."""
    with mock.patch("sys.path", sys.path[:]), redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        try:
            ended = main(list(map(str, words)))
        except SystemExit as exit:
            ended = exit.code
    assert ended == status, err.getvalue()
    return (err if status else out).getvalue()


def unlearn(*words):
    """The certificate of a request, checked against its checkpoint, and that checkpoint's path."""
    return checked(run("unlearn", *words, "--json"))


def checked(printed):
    report = json.loads(printed)
    certificate = Certificate.load(report["certificate_path"])
    assert json.loads(certificate.to_json()) == report["certificate"]
    certificate.verify(report["checkpoint_path"])
    return certificate, report["checkpoint_path"]
