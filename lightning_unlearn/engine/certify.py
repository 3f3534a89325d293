"""A certificate for the weights of a later fit: the latest request's claim, carried over to them."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import distributed

from lightning_unlearn.engine import locate
from lightning_unlearn.engine.checks import ranks_of
from lightning_unlearn.engine.commit import load_clean, versions
from lightning_unlearn.engine.descent import descends
from lightning_unlearn.engine.loading import Loaded, load_model
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records import tickets
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.files import now
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import NO_IDS
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.standing import open_notice, still_open
from lightning_unlearn.store.checkpoints import Stamp
from lightning_unlearn.store.state import Digests, named_tensors

_REFERENCE = "Then the same later training, which read no forgotten row."
_NOTHING_ELSE = (
    "Nothing else brought the forgotten rows into the later training: no teacher, no older weights or state, no "
    "copy under another id, and no setting that was chosen with them."
)


def certify(
    method: Method,
    trainer: Trainer,
    model: LightningModule,
    ckpt_path: str | os.PathLike[str] | None,
    weights_only: bool | None,
) -> tuple[Certificate, Stamp]:
    """The model's certificate, new if it has none, and its stamp. It starts no processes, and joins any that run."""
    ranks = ranks_of(trainer) if distributed.is_available() and distributed.is_initialized() else Ranks()
    ranks.broadcast_(named_tensors(model).values())  # each rank's BatchNorm has seen its own last batch
    loaded = ranks.together(lambda: load_model(trainer, model, ckpt_path, weights_only))
    with ExitStack() as stack:
        folder, history, behind = ranks.on_zero(lambda: _open(method, trainer, loaded, stack))
        run = Run(trainer, model, ranks, Lineage(folder), history, loaded.digests)
        if ranks.broadcast(_lacks_buffers(history, loaded)):
            load_clean(run)
            run.before = Digests.of(model)
        ranks.agree(run.before.model, "The ranks hold different models, so no certificate is issued.")
        waiting = ranks.on_zero(lambda: still_open(tickets.unmarked(folder), history))
        certificate = ranks.on_zero(lambda: _issue(run, behind, len(waiting)))
    if waiting:
        rank_zero_warn(open_notice(waiting))
    return certificate, Stamp(history.facts.lineage, history.requests, str(folder))


def _open(method: Method, trainer: Trainer, loaded: Loaded, stack: ExitStack) -> tuple[Path, History, int | None]:
    lineage = locate.find_lineage(method, trainer, loaded.stamp, loaded.weights, loaded.checkpoint)
    if lineage is not None and lineage.ledger.exists():
        stack.enter_context(lineage.locked())
    history, behind = (None, None) if lineage is None else locate.read_lineage(lineage, loaded.stamp, loaded.weights)
    if lineage is None or history is None:
        raise UnlearningError(
            f"No ledger in {lineage.folder if lineage else locate.default_root(trainer)} knows this model. Give its "
            "folder as `dirpath`, or one of its checkpoints as `ckpt_path`."
        )
    if len(history.pending):
        raise UnlearningError(
            f"A request in {lineage.folder} is recorded and still open. Call `trainer.unlearn([])`, which finishes it "
            "and certifies its result."
        )
    return lineage.folder, history, behind


def _lacks_buffers(history: History, loaded: Loaded) -> bool:
    """Whether it came from the clean checkpoint, of which Lightning loads only the state dict."""
    clean = loaded.checkpoint is not None and loaded.digests.weights == history.facts.checkpoint_weights
    return clean and history.certificate is not None and loaded.digests.model != history.certificate.model_digest


def _issue(run: Run, behind: int | None, waiting: int) -> Certificate:
    history, lineage, deletion = run.history, run.lineage, run.history.certificate
    if deletion is None:
        queued = " Tickets are open, which `trainer.unlearn([])` serves." * bool(waiting)
        raise UnlearningError(f"No row has been forgotten in {lineage.folder}, so there is nothing to certify.{queued}")
    if not descends(run, run.before):
        raise UnlearningError(_why_not(run, deletion, behind))
    for known in (deletion, *history.renewals):
        if known.model_digest == run.before.model:
            lineage.restore_copies(last=1 + len(history.renewals))  # a kill may have come before the copy
            return known
    certificate = _renewal(run, deletion, waiting)
    lineage.restore_copies(last=1)
    lineage.ledger.renew(run.number, certificate)
    lineage.restore_copies(last=1)
    return certificate


def _renewal(run: Run, deletion: Certificate, waiting: int) -> Certificate:
    history, lineage, facts = run.history, run.lineage, run.history.facts
    assumptions = [*deletion.assumptions, *facts.assumptions, *facts.later_assumptions, _NOTHING_ELSE]
    if waiting:
        assumptions.append(f"Queued tickets that were still open ({waiting:,}) are no part of this claim.")
    retained = int(history.counts.sum()) - history.count_rows(history.forgotten)
    files = {name: lineage.folder / name for name in deletion.leftovers}
    certificate = replace(
        deletion,
        created=now(),
        versions={**deletion.versions, **versions(), "at_deletion": deletion.versions["lightning_unlearn"]},
        request_id=None,
        reference=f"{deletion.reference} {_REFERENCE}",
        parameters={
            **deletion.parameters,
            "descends_from": deletion.digest,
            "retained_at_deletion": deletion.num_retained,
        },
        assumptions=tuple(dict.fromkeys(assumptions)),
        num_retained=retained if facts.tracked else None,
        request_digest=history.digest_request(NO_IDS),
        model_digest=run.before.model,
        previous=(history.latest or deletion).digest,
        leftovers=tuple(name for name, path in files.items() if path.exists() or not lineage.owns(path)),
    )
    certificate.verify()
    return certificate


def _why_not(run: Run, deletion: Certificate, behind: int | None) -> str:
    number = run.history.requests
    if not deletion.forgets_rows:
        return (
            f"{deletion.method} has changed the model last, and its record says nothing about rows, so there is no "
            "claim to carry over."
        )
    remedy = f"Train on from the clean checkpoint {run.lineage.checkpoint(number)}, with the callback on the Trainer."
    if run.history.facts.attributes:
        remedy += " Build the module anew: one from before the request keeps what its plain attributes have learnt."
    if behind is not None and behind < number:
        return f"This model is from before certificate {number}, so it still carries the forgotten rows. {remedy}"
    return (
        f"The ledger does not know these weights to descend from the model of certificate {number}. They were changed "
        "outside a recorded `fit`, or that fit began from other weights, or had a hook that replaced them; or the "
        f"model has been trained on rows without ids. {remedy}"
    )
