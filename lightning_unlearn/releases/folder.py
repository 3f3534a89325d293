"""`export` and `verify_export`."""

import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import distributed, nn

from lightning_unlearn.errors import UnlearningError, first_few, printable
from lightning_unlearn.records import tickets
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.standing import open_notice, still_open
from lightning_unlearn.releases import weights
from lightning_unlearn.releases.both_models import promise
from lightning_unlearn.releases.signing import SIGNATURE, check_signature, signer
from lightning_unlearn.store.checkpoints import Stamp
from lightning_unlearn.store.state import Digests

CERTIFICATE = "certificate.json"
LISTING = "release.json"  # marks files from `save`, one of which may well be called model.safetensors
FORMAT_VERSION = 1

StrPath = str | os.PathLike[str]
Save = Callable[[Any, Path], object]


def export(
    model: nn.Module,
    certificate: Certificate,
    path: StrPath,
    *,
    save: Save | None = None,
    private_key: StrPath | None = None,
) -> Path:
    """Write a model and its certificate into a new folder, which appears whole or not at all.

    It prints what the method promises to someone who also holds the old model, and warns of withdrawals that the
    certificate does not cover. In a distributed run, rank 0 alone writes.

    Args:
        model: The very weights that the certificate is about.
        certificate: From `trainer.unlearn` or `trainer.certify`.
        path: A folder that is empty or does not exist.
        save: Called as `save(model, folder)`, to write other files than `model.safetensors`, such as an adapter.
        private_key: The PEM file of an elliptic-curve key, with which to sign the folder as `model.sig`.

    Returns:
        The folder.

    Raises:
        UnlearningError: If the certificate is another model's, or the key or the folder cannot be used.
    """
    target = Path(path).expanduser()
    if not isinstance(model, nn.Module) or not isinstance(certificate, Certificate):
        raise UnlearningError(
            f"`export` takes a module and a Certificate, but got a {type(model).__name__} and a "
            f"{type(certificate).__name__}."
        )
    if not (save is None or callable(save)):
        raise UnlearningError(f"`save` must be a function of the model and a folder, but got {save!r:.60}.")
    if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
        return target
    sign = None if private_key is None else signer(private_key)
    certificate.verify(model)
    for sentence in _not_covered(model, certificate):
        warnings.warn(sentence, stacklevel=2)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UnlearningError(f"{target} exists already, and is no empty folder. Give each release a new one.")
        place = target.resolve()
        if place == Path.cwd() or place.is_mount():
            raise UnlearningError(
                f"A release replaces its folder, but {place} is the working directory or a mount. Name a folder in it."
            )
        place.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{place.name}-", dir=place.parent) as scratch:
            folder = Path(scratch, place.name)  # the signature states the folder's name
            folder.mkdir()
            _write(model, certificate, folder, save)
            if sign:
                sign(folder)
            if place.exists():
                place.rmdir()
            folder.rename(place)
    except (OSError, SafetensorError) as error:
        raise UnlearningError(f"Cannot write the release {target}: {error}") from error
    if save is not None and Digests.of(model).model != certificate.model_digest:
        warnings.warn(
            "`save` has changed the model in hand, which is no longer the certificate's. Load its checkpoint again "
            "before a request or more training, and have `save` cast or merge a copy.",
            stacklevel=2,
        )
    print(printable(f"Exported {target}, {'signed' if sign else 'without a signature'}.\n{promise(certificate)}"))
    return target


def verify_export(path: StrPath, *, public_key: StrPath | None = None) -> Certificate:
    """Check a folder that `export` wrote, without the model's class or its lineage, and return its certificate.

    It warns of what it could not check: the signer, without `public_key`, and the weights in files from `save`.

    Raises:
        UnlearningError: On a wrong key, a changed, added or missing file, or a certificate of another model.
    """
    verdict = check_release(path, public_key)
    for sentence in verdict.caveats:
        warnings.warn(sentence, stacklevel=2)
    return verdict.certificate


@dataclass(frozen=True)
class Verdict:
    """A release that passed, and whether its signature and its model's digest were among the checks."""

    certificate: Certificate
    signature_checked: bool
    model_checked: bool

    @property
    def caveats(self) -> list[str]:
        """What has to be taken on trust."""
        unsigned = "No signature was checked, since no public key was given. Anyone could have written this folder."
        saved = (
            "The model's files came from a `save` function, so their digest cannot be recomputed. Their link to the "
            "certificate is the signer's word."
        )
        return [unsigned] * (not self.signature_checked) + [saved] * (not self.model_checked)


def check_release(path: StrPath, public_key: StrPath | None) -> Verdict:
    """As `verify_export`, without its warnings."""
    folder = Path(path).expanduser()
    try:
        if not folder.is_dir():
            raise UnlearningError(f"{folder} is not a folder. Give the one that `export` wrote.")
        names = _files(folder)
        if public_key is not None:  # first, so that nothing unsigned is parsed
            check_signature(folder, public_key)
        if CERTIFICATE not in names:
            raise UnlearningError(f"{folder} is not a whole release: {CERTIFICATE} is missing.")
        certificate = Certificate.load(folder / CERTIFICATE)
        certificate.verify()
        check = _check_listing if LISTING in names else _check_weights
        check(folder, names - {CERTIFICATE, SIGNATURE, LISTING}, certificate)
    except OSError as error:
        raise UnlearningError(f"Cannot read the release {folder}: {error}") from error
    return Verdict(certificate, public_key is not None, LISTING not in names)


def _write(
    model: nn.Module, certificate: Certificate, folder: Path, save: Callable[[Any, Path], object] | None
) -> None:
    if save is None:
        try:
            weights.write_weights(model, folder, certificate.digest)
            _check_weights(folder, _files(folder), certificate)
        except (UnlearningError, KeyError, ValueError) as error:
            raise UnlearningError(
                "The model's state has more than tensors and plain data, or a type that safetensors lacks, so its "
                "files could not be verified. Write them yourself, with `save=`."
            ) from error
    else:
        save(model, folder)
        names = _files(folder)
        if not names or names & {CERTIFICATE, SIGNATURE, LISTING}:
            raise UnlearningError(
                f"`save(model, folder)` must write at least one file into that folder, and none called {CERTIFICATE}, "
                f"{SIGNATURE} or {LISTING}."
            )
        files = {name: _sha256(folder / name) for name in sorted(names)}
        listing = {"format_version": FORMAT_VERSION, "certificate": certificate.digest, "files": files}
        (folder / LISTING).write_text(json.dumps(listing, indent=2) + "\n", "utf-8")
    certificate.save(folder / CERTIFICATE)
    for name in _files(folder) if save is None else ():  # safetensors writes for its owner alone
        (folder / name).chmod((folder / CERTIFICATE).stat().st_mode)


def _check_weights(folder: Path, names: set[str], certificate: Certificate) -> None:
    _check_names(folder, names, {weights.WEIGHTS} | names.intersection(weights.FILES))
    model, marked = weights.read_digests(folder)
    if model != certificate.model_digest:
        raise UnlearningError(
            f"The model in {folder} has another digest than its certificate states. A file was changed or is missing, "
            "or the certificate is another model's."
        )
    _check_mark(folder, marked, certificate)


def _check_listing(folder: Path, names: set[str], certificate: Certificate) -> None:
    try:
        listing = json.loads((folder / LISTING).read_bytes())
        if listing["format_version"] > FORMAT_VERSION:
            raise UnlearningError(f"{folder} has format {listing['format_version']}. Upgrade lightning_unlearn.")
        files, marked = dict(listing["files"].items()), listing["certificate"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UnlearningError(f"{folder / LISTING} was changed or is damaged.") from error
    _check_names(folder, names, set(files))
    if changed := sorted(name for name in names if _sha256(folder / name) != files[name]):
        raise UnlearningError(f"In {folder}, {first_few(changed)} changed after the export.")
    _check_mark(folder, marked, certificate)


def _check_names(folder: Path, names: set[str], expected: set[str]) -> None:
    if missing := sorted(expected - names):
        raise UnlearningError(f"{folder} is not a whole release: it lacks {first_few(missing)}.")
    if added := sorted(names - expected):
        raise UnlearningError(f"{folder} has files that were added after the export: {first_few(added)}.")


def _check_mark(folder: Path, marked: object, certificate: Certificate) -> None:
    if marked != certificate.digest:
        raise UnlearningError(f"{folder / CERTIFICATE} was changed, or is another model's than the one exported.")


def _files(folder: Path) -> set[str]:
    """Every file below a folder, by its relative path."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    if odd := sorted(
        name for name, path in paths.items() if path.is_symlink() or not (path.is_file() or path.is_dir())
    ):
        raise UnlearningError(f"A release holds plain files only, but {first_few(odd)} is a link or a special file.")
    return {name for name, path in paths.items() if path.is_file()}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _not_covered(model: nn.Module, certificate: Certificate) -> list[str]:
    """The withdrawals that the model's lineage has heard of since the certificate."""
    stamp = next(filter(None, map(Stamp.of, model.modules())), None)  # a compiled model holds the stamped one
    lineage = Lineage(Path(stamp.folder if stamp else ""))
    history = lineage.read() if stamp else None
    if stamp is None or history is None or history.facts.lineage != stamp.lineage:
        return [
            "This model's lineage is not at hand, so later requests and open tickets could not be looked for. "
            "`trainer.certify(model)` finds it."
        ]
    sentences = []
    if certificate.num_forgotten < (history.certificate or certificate).num_forgotten:
        sentences.append(
            "A later request has removed more rows, which this model still carries. Export the model of "
            f"{lineage.certificate(history.requests)} instead."
        )
    if len(history.pending):
        sentences.append("A request is recorded and still open, so this model carries its rows. Finish it first.")
    if waiting := still_open(tickets.unmarked(lineage.folder), history):
        sentences.append(open_notice(waiting))
    return sentences
