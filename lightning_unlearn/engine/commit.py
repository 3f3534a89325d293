"""From a clean model to its checkpoint, its certificate and the ledger's commit."""

import math
import platform
import sys
from pathlib import Path
from typing import Any

import lightning
import torch

from lightning_unlearn._namespaces import OLD
from lightning_unlearn._version import __version__
from lightning_unlearn.accounting.bounds import find_bound
from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.attributes import unreset
from lightning_unlearn.engine.clean_checkpoint import CleanCheckpoint
from lightning_unlearn.engine.leftovers import leftover_name
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.positions import retained_marks
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.engine.stamping import old_checkpoints, relative_to
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.claims import issued_name
from lightning_unlearn.records.files import now
from lightning_unlearn.records.idsets import NO_IDS, contains
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.checkpoints import STAMP
from lightning_unlearn.store.frozen import prune
from lightning_unlearn.store.state import Digests, plain_name, write_state


def commit(method: Method, algorithm: Algorithm, run: Run, outcome: Outcome, cost: dict[str, Any]) -> Certificate:
    """Certify the model in hand. The ledger's one transaction puts everything in use, or nothing."""
    history, lineage, needs = run.history, run.lineage, algorithm.needs
    if run.stream is not None:
        run.stream.share()
        run.ranks.on_zero(run.stream.certify)
    digests = Digests.of(run.model, known={name: run.before.each[name] for name in algorithm.untouched(run.model)})
    run.ranks.agree(digests.model, "The ranks ended with different weights, so no certificate is issued.")
    run.assumptions += unreset(run) if needs.forgets_rows else []
    checkpoint = CleanCheckpoint(run, digests, outcome.absent)
    assumptions = [sentence for sentences in run.ranks.gather(run.assumptions) for sentence in sentences]

    def write() -> tuple[Certificate, dict[str, Any]]:
        old = old_checkpoints(run)
        name = issued_name(method.name, type(method).__module__, outcome.parameters, outcome.reference)
        purged = [name for name, stamped in old.items() if stamped and method.purge_checkpoints]
        leftovers = [
            *(leftover_name(run, name) for name in old if name not in purged),
            *(relative_to(lineage, p) for p in outcome.leftovers),
        ]
        certificate = _certificate(name, needs, run, outcome, digests.model, checkpoint.layout, assumptions, leftovers)
        obsolete = outcome.obsolete if needs.prepared else [*outcome.obsolete, lineage.state]
        state = history.facts.state if needs.prepared else {}
        changes = {
            "method": method.name,
            "state": state if outcome.state is None else outcome.state,
            "checkpoint": lineage.checkpoint(run.number).name,
            "checkpoint_weights": digests.weights,
            "callback": method.token,
            "logged_steps": run.step + 1,
            "obsolete": [*purged, *(relative_to(lineage, path) for path in obsolete)],
            "marks": retained_marks(history.facts.marks, run.forgotten),
            "later_assumptions": [],
            "swept": False,
        }
        checkpoint.save()
        trained = None if needs.forgets_rows else (history.trained, history.counts)
        lineage.ledger.commit(run.number, certificate, cost, trained, **changes)
        return certificate, changes

    certificate, changes = run.ranks.on_zero(write)
    vars(history.facts).update(changes)
    history.requests, history.certificate, history.renewals = run.number, certificate, []
    history.forgotten, history.pending = run.forgotten, NO_IDS
    finish(method, algorithm, run)
    return certificate


def finish(method: Method, algorithm: Algorithm, run: Run) -> None:
    """Delete what the latest commit made obsolete. After a kill, the next fit or request comes here first."""
    lineage, facts = run.lineage, run.history.facts

    def ours(path: Path) -> bool:  # the folder may have moved since, so that a relative path means another file
        return lineage.owns(path) or checkpoints.lineage_of(path) == facts.lineage

    def sweep() -> bool:
        facts.obsolete = [name for name in facts.obsolete if ours(lineage.folder / name)]
        lineage.sweep(run.history)
        prune(lineage, lineage.checkpoint(run.history.requests))
        return lineage.state.exists()

    has_state = run.ranks.on_zero(sweep)  # another rank may see the folder late, or not at all
    if facts.method == method.name:
        algorithm.tidy(run)
    elif has_state:
        return  # another method's erasing stays due, until it is done or its state is deleted
    facts.obsolete, facts.swept = [], True
    run.ranks.on_zero(lambda: lineage.ledger.update(obsolete=[], swept=True))


def load_clean(run: Run) -> None:
    """Put the latest clean checkpoint into the model, on every rank."""
    model = run.model
    checkpoint = run.ranks.on_zero(lambda: checkpoints.load(run.lineage.checkpoint(run.history.requests)))
    checkpoint[STAMP]["folder"] = str(run.lineage.folder)
    model.on_load_checkpoint(checkpoint)
    state = {plain_name(name): value for name, value in checkpoint["state_dict"].items()}
    own = {name: state[plain_name(name)] for name in model.state_dict() if plain_name(name) in state}
    model.load_state_dict(own, strict=False)  # the certificate's digest is the stricter check
    write_state(model, checkpoint[STAMP]["buffers"])


def _certificate(
    name: str,
    needs: Needs,
    run: Run,
    outcome: Outcome,
    model_digest: str,
    layout: str,
    assumptions: list[str],
    leftovers: list[str],
) -> Certificate:
    history = run.history
    bound = find_bound(outcome.parameters["bound"])
    epsilon = bound.epsilon(outcome.parameters, outcome.delta)
    if epsilon is not None and outcome.epsilon is not None:
        if not epsilon <= outcome.epsilon:
            raise UnlearningError(
                f"The run supports ε = {epsilon}, not {outcome.epsilon}, so no certificate is issued."
            )
        epsilon = outcome.epsilon if math.isclose(epsilon, outcome.epsilon, rel_tol=1e-7) else epsilon
    forgotten = history.count_rows(run.forgotten)
    retained: int | None = int(history.counts.sum()) - forgotten
    if not history.facts.tracked:  # each id that was never recorded stands for one row
        forgotten += int((~contains(history.trained, run.forgotten)).sum())
        retained = None if run.rows is None else len(run.rows)
    elif needs.reads_retained and run.rows is not None:  # `retain=` may have given fewer
        retained = min(int(history.counts.sum()) - forgotten, run.pooled_rows or len(run.rows))
    elif run.stream is not None and run.stream.retained is not None:
        retained = run.stream.retained
    certificate = Certificate(
        method=name,
        created=now(),
        versions=versions() | {"checkpoint_layout": layout},
        request_id=history.pending_request_id,
        kind=bound.KIND,
        epsilon=epsilon,
        delta=outcome.delta,
        reference=outcome.reference,
        parameters=outcome.parameters,
        assumptions=tuple(dict.fromkeys([*history.facts.assumptions, *assumptions])),
        num_forgotten=forgotten,
        num_retained=retained,
        request_digest=history.digest_request(history.pending),
        model_digest=model_digest,
        previous=history.latest.digest if history.latest else None,
        leftovers=tuple(sorted(set(leftovers))),
    )
    certificate = Certificate.from_json(certificate.to_json())  # as an auditor will read it
    certificate.verify()
    return certificate


def versions() -> dict[str, str]:
    """Of what issues a certificate."""
    libraries = {"lightning_unlearn": __version__, "lightning": lightning.__version__}
    if OLD in sys.modules:  # the Trainer may be of its release, which need not be the other's
        libraries[OLD] = sys.modules[OLD].__version__
    return libraries | {"torch": str(torch.__version__), "python": platform.python_version()}
