"""Check a certificate: recompute its epsilon, and compare a checkpoint's digest with it.

This shows that the claim is consistent, not that the run took place.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.certificate import Certificate


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("certificate", type=Path, help="the certificate's JSON file")
    parser.add_argument("checkpoint", type=Path, nargs="?", help="the model that it is said to be about")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the verdict."""
    certificate, problem, absent = None, None, []
    try:
        certificate = Certificate.load(arguments.certificate)
        certificate.verify(arguments.checkpoint)
        if arguments.checkpoint is not None:
            from lightning_unlearn.store.checkpoints import left_out  # a certificate alone needs no torch

            absent = left_out(arguments.checkpoint)
    except UnlearningError as error:
        if not arguments.json:
            raise
        problem = str(error)
    if arguments.json:
        verdict: dict[str, object] = {
            "valid": problem is None,
            "problem": problem,
            "model_checked": arguments.checkpoint is not None,
        }
        verdict["left_out"] = absent
        print(
            json.dumps({"format_version": 1, **verdict, "certificate": certificate and asdict(certificate)}, indent=2)
        )
    else:
        model = "and the checkpoint is its model" if arguments.checkpoint else "but no model was given to compare"
        print(f"{certificate}\n\nThe claim follows from its parameters, {model}.")
        if absent:
            print(f"The checkpoint has only the digests of {first_few(absent)}. Verify a loaded model to check those.")
    return 0 if problem is None else 1
