"""Check a folder that `export` wrote: its signature, its certificate, and the digest of its weights.

It needs neither the model's class nor its lineage, and does not go online.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.releases.folder import check_release


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("folder", type=Path, help="the release")
    parser.add_argument("--public-key", type=Path, metavar="FILE", help="the signer's key, as a PEM file")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the verdict."""
    try:
        verdict = check_release(arguments.folder, arguments.public_key)
    except UnlearningError as error:
        if not arguments.json:
            raise
        print(json.dumps({"format_version": 1, "valid": False, "problem": str(error)}, indent=2))
        return 1
    if arguments.json:
        print(json.dumps({"format_version": 1, "valid": True, "problem": None, **asdict(verdict)}, indent=2))
    else:
        lines = ["The claim follows from its parameters."]
        lines += ["The weights are the certificate's model."] * verdict.model_checked
        lines += ["That key signed exactly these files."] * verdict.signature_checked
        print("\n".join([str(verdict.certificate), "", *lines, *verdict.caveats]))
    return 0
