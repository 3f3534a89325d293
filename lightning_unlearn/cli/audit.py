"""Attack an unlearning method, and set a lower bound on its epsilon beside the certified one.

SUBJECT is FILE.py:FUNCTION or MODULE:FUNCTION, where the function returns the arguments of
`lightning_unlearn.audit.audit` as a dict. A shipped method's name audits it on scikit-learn's bundled digits.

A claim that rests on noise is also tested for that noise. The exit status is 1 if the claim is refuted, and 3 if the
audit is inconclusive.
"""

import importlib
import inspect
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger

from lightning_unlearn.audit import audit
from lightning_unlearn.audit.examples import EXAMPLES, example
from lightning_unlearn.audit.figures import figure_class
from lightning_unlearn.errors import UnlearningError

_OPTIONS: dict[str, tuple[type, str]] = {
    "canaries": (int, "pairs of mislabelled rows (default: 100)"),
    "shadows": (int, "shadow models for the likelihood-ratio attack: 0, 4, 6, ... (default: 4)"),
    "runs": (int, "N of the many-run audit, which trains about 2.5 N models (default: 0)"),
    "alpha": (float, "the most often that a true claim is refuted (default: 0.05)"),
    "seed": (int, "of the audit's own draws (default: a new one)"),
    "title": (str, "a line for the top of the report"),
}
_STATUS = {"refuted": 1, "inconclusive": 3}


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("subject", metavar="SUBJECT", help=f"FILE.py:FUNCTION, or one of {', '.join(EXAMPLES)}")
    for name, (kind, meaning) in _OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind, help=meaning)
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as one page")
    parser.add_argument("--tensorboard", type=Path, metavar="FOLDER", help="log the numbers and figures there")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the report. What could stop it from being saved is refused before any training."""
    if arguments.html or arguments.tensorboard:
        figure_class()
    if arguments.html and (arguments.html.is_dir() or not arguments.html.parent.is_dir()):
        raise UnlearningError(f"`--html` must name a file in a folder that exists, but got {arguments.html}.")
    if arguments.tensorboard and arguments.tensorboard.is_file():
        raise UnlearningError(f"`--tensorboard` must name a folder, but {arguments.tensorboard} is a file.")
    given = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    with redirect_stdout(sys.stderr):  # what the user's code prints is no part of the report
        settings = {**_settings(arguments.subject), **given, **({"progress": False} if arguments.no_progress else {})}
        try:
            inspect.signature(audit).bind(**settings)
        except TypeError as error:
            raise UnlearningError(f"{arguments.subject} did not return the arguments of `audit`: {error}.") from error
        try:
            report = audit(**settings)
        except ValueError as error:
            raise UnlearningError(str(error)) from error
    print(report.to_json() if arguments.json else report)
    if arguments.html:
        report.save_html(arguments.html)
    if arguments.tensorboard:
        report.log(TensorBoardLogger(arguments.tensorboard, name="audit", default_hp_metric=False))
    return _STATUS.get(report.verdict, 0)


def _settings(subject: str) -> Mapping[str, Any]:
    if subject in EXAMPLES:
        return example(subject)
    source, _, name = subject.rpartition(":")
    if not source:
        raise UnlearningError(f"{subject!r} is neither FILE.py:FUNCTION nor one of {', '.join(EXAMPLES)}.")
    path = Path(source)
    if path.suffix == ".py" and not path.is_file():
        raise UnlearningError(f"There is no file {path}.")
    folder, module_name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), source)
    sys.path.insert(0, str(folder.absolute()))  # as when it is run: it may import its neighbours
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise UnlearningError(f"Cannot import {source}: {error}.") from error
    if path.suffix == ".py" and not (module.__file__ and path.samefile(module.__file__)):
        raise UnlearningError(f"Another module is named {module_name!r} already. Rename {path}.")
    if not callable(function := getattr(module, name, None)):
        raise UnlearningError(f"{source} has no function {name!r}.")
    if not isinstance(settings := function(), Mapping):
        raise UnlearningError(f"{subject} must return a dict of `audit`'s arguments, but returned {settings!r:.60}.")
    return settings
