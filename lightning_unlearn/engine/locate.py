"""Which lineage a model belongs to. Rank 0 alone runs this."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.files import local_path
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.checkpoints import Stamp

_ROOT = Path("checkpoints", "unlearning")


def default_root(trainer: Trainer) -> Path:
    """Where lineages without a `dirpath` get their numbered folders."""
    if (root := local_path(trainer.default_root_dir)) is None:
        raise UnlearningError(
            f"`default_root_dir` is the URL {trainer.default_root_dir!r}, but the ledger needs file locks. "
            "Give the callback a `dirpath` on a local or mounted file system. Logs and checkpoints can stay at the URL."
        )
    return (root / _ROOT).absolute()


def find_lineage(
    method: Method, trainer: Trainer, stamp: Stamp | None, weights: Sequence[str], checkpoint: str | None
) -> Lineage | None:
    """The folder to use, or `None` for a model that no known folder has seen.

    A model has no stamp after a spawned fit or a plain `load_from_checkpoint`. Its `weights` digests then identify it.
    """
    if method.given_dirpath is not None:
        return Lineage(method.given_dirpath)
    hints = [checkpoint and Path(checkpoint).parent, stamp and stamp.folder, method.dirpath]
    roots = [local_path(trainer.default_root_dir), Path(trainer.default_root_dir)]  # 0.1 took a URL for a folder's name
    numbered = [folder for root in roots if root for folder in sorted((root / _ROOT).glob("[0-9]*"))]
    folders = [*(Path(hint) for hint in hints if hint), *numbered]
    matches: list[tuple[Lineage, Facts]] = []
    unreadable: list[UnlearningError] = []
    for lineage in map(Lineage, dict.fromkeys(folder.resolve() for folder in folders)):
        if not lineage.ledger.exists():
            continue
        try:
            facts = lineage.ledger.facts()
            if stamp is not None and facts.lineage == stamp.lineage:
                return lineage
            if stamp is None and requests_behind(lineage, weights) is not None:
                matches.append((lineage, facts))
        except UnlearningError as error:
            unreadable.append(error)
    own = [match for match in matches if match[1].callback == method.token]
    if unreadable and not own:  # passing over it could make the model look new, or like an equally seeded twin
        raise UnlearningError(
            f"{unreadable[0]} It may be this model's ledger. If it is not, give this model's folder, or a new one for "
            "a new model, as `dirpath`."
        ) from unreadable[0]
    if stamp is not None:
        raise _missing_ledger(stamp.folder)
    matches = own or matches
    if len(matches) > 1:
        raise UnlearningError(
            f"Several runs ended with these very weights: {first_few([str(found.folder) for found, _ in matches])}. "
            "Name the right one with `dirpath=`, or pass a checkpoint as `ckpt_path=`."
        )
    return matches[0][0] if matches else None


def requests_behind(lineage: Lineage, weights: Sequence[str]) -> int | None:
    """How many requests the weights have been through, if the ledger knows them under one of these digests."""
    counts = (lineage.ledger.requests_behind(digest) for digest in weights)
    return next((count for count in counts if count is not None), None)


def read_lineage(lineage: Lineage, stamp: Stamp | None, weights: Sequence[str]) -> tuple[History | None, int | None]:
    """A folder's history, and how many of its requests the model has been through. `None` stands for unknown."""
    history = lineage.read()
    if history is None:
        if stamp is not None:
            raise _missing_ledger(lineage.folder)
        lineage.check_unused()
        return None, None
    if stamp is not None and stamp.lineage != history.facts.lineage:
        raise UnlearningError(
            f"The ledger in {lineage.folder} is another model's. This model's was last seen in {stamp.folder}: give "
            "that folder, wherever it is now, as `dirpath`."
        )
    if stamp is not None and stamp.requests == history.requests + 1 and len(history.pending):
        raise UnlearningError(
            f"The ledger in {lineage.folder} is older than the model, whose request it has as unfinished. If that "
            "request failed, its checkpoint has no certificate: call `trainer.unlearn([])` on the model from before "
            "it. Otherwise restore the latest ledger."
        )
    if stamp is not None and stamp.requests > history.requests:
        raise UnlearningError(
            f"The ledger in {lineage.folder} is older than the model: it holds {history.requests} certificates, and "
            f"the model has been through {stamp.requests}. Earlier requests would be lost. Restore the latest ledger."
        )
    # Old weights may have been loaded into a model with a newer stamp, so the digest comes first.
    behind = requests_behind(lineage, weights)
    return history, stamp.requests if behind is None and stamp else behind


def check_owner(name: str, needs: Needs, history: History | None) -> None:
    """A prepared method can answer only for training that it ran itself."""
    if needs.prepared and (history is None or history.facts.method != name):
        trained = "without it" if history is None else f"or last unlearned with {history.facts.method}"
        raise UnlearningError(
            f"{name} needs the state that it keeps during `fit`, but this model was trained {trained}. Check "
            "`dirpath`, or use NoisyFinetune or Retrain, which need no preparation."
        )


def _missing_ledger(folder: object) -> UnlearningError:
    return UnlearningError(
        f"This model has a ledger, but it is missing from {folder}. Without it, rows that were forgotten could come "
        "back. If the folder was moved, give its new place as `dirpath`; otherwise restore it from a backup."
    )
