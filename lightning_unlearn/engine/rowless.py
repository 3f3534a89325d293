"""A request that forgets no rows. Its data is trained on, so it must not undo or outdate a request that did."""

from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import Roots
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.queued import open_tickets
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.engine.scope import Scope
from lightning_unlearn.engine.training_data import fingerprint, identified, rows_of, screen, validation_without
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.idsets import merge, tally, union
from lightning_unlearn.records.standing import ids_of
from lightning_unlearn.records.tickets import Ticket


class GivenData(Scope):
    """`forget` is data."""

    def resolve(self) -> bool:
        method, run, arguments, known = self.method, self.run, self.arguments, self.known
        if arguments.retain is not None:
            raise UnlearningError(f"{method.name} forgets no rows, and reads no retained ones. Leave out `retain`.")
        _check_lineage(method, run, self.behind)
        queued = open_tickets(run)
        run.ranks.together(lambda: _take_data(method, run, arguments.forget, known, queued))
        run.ranks.agree(
            (None if run.rows is None else fingerprint(union([run.rows.ids])), arguments.request_id),
            "The ranks got different requests. Pass the same data on every rank: seed any random choice.",
        )
        run.validation = validation_without(run, lambda: arguments.validation, method.ids, known)
        return True

    def claim(self, outcome: Outcome) -> Outcome:
        """With what its record must not be taken to say."""
        history, forgotten, sentences = (
            self.run.history,
            self.run.forgotten,
            [outcome.reference, "No row was forgotten."],
        )
        if history.count_rows(forgotten) or (len(forgotten) and not history.facts.tracked):
            sentences.append("Earlier certificates are about earlier weights, and this record does not extend them.")
        return replace(outcome, reference=" ".join(sentences), parameters=outcome.parameters | {"forgets_rows": False})


def _check_lineage(method: Method, run: Run, behind: int | None) -> None:
    """The commit marks every recorded request as done, and the model as having been through them all."""
    history, lineage = run.history, run.lineage
    if len(history.pending):
        raise UnlearningError(
            f"A request to forget rows was recorded in {lineage.folder} but not finished, and {method.name} forgets "
            "no rows. First call `trainer.unlearn([])` with the method that began it, or with Retrain."
        )
    if (behind or 0) < history.requests:
        skipped = run.ranks.on_zero(lambda: lineage.ledger.issued()[behind or 0 :])
        if any(entry.certificate.forgets_rows and not entry.certificate.descends_from for entry in skipped):
            raise UnlearningError(
                f"This model is from before a request to forget rows, so it still carries them, and {method.name} "
                f"forgets none. Pass the clean checkpoint {lineage.checkpoint(history.requests)} as `ckpt_path`."
            )
        run.assumptions.append(
            f"The model is from before record {skipped[0].number} of this lineage. It has none of the effects of that "
            "record or of any since."
        )
    stored = run.ranks.on_zero(lineage.state.exists)
    if history.facts.method != method.name and (stored or history.facts.state):
        rank_zero_warn(
            f"{history.facts.method}'s stored state cannot answer for weights that {method.name} has changed, and is "
            "deleted if this request succeeds. Rows can then be forgotten only by a method that needs no preparation."
        )


def _take_data(method: Method, run: Run, data: Any, known: Roots | None, queued: list[Ticket]) -> None:
    """Set `run.rows` or `run.opaque` to the request's data, less every row that was withdrawn."""
    history, scheme = run.history, run.history.facts.scheme
    data = DataLoader(data, batch_size=64) if isinstance(data, Dataset) else data
    if isinstance(data, str | bytes | range | Tensor | np.ndarray) or not hasattr(data, "__iter__"):
        raise UnlearningError(
            f"{method.name} forgets no rows, and needs data to work on: a DataLoader, a data set or a list of batches. "
            f"It got {data!r:.60}."
        )
    run.forgotten = history.forgotten
    barred = union([run.forgotten, ids_of(*queued)])
    rows = identified(data, run, method.ids, known)
    sure = rows is not None and scheme is not None and (not scheme.positions or (known and known.include(rows.roots)))
    if len(run.forgotten) and not sure:
        run.assumptions.append("The data given with this request holds no forgotten row.")
    if rows is None:
        if len(run.forgotten):
            rank_zero_warn(
                "Forgotten rows cannot be left out of this request's data, because its rows cannot be matched to the "
                f"lineage's ids. Make sure that it holds none, or give {method.name} the `ids` that `fit` had."
            )
        data = screen(data, run, method.ids, known, "this request's data", trusts_length=False)
        run.rows = rows_of(data, None)
        run.opaque = data if run.rows is None else None
        return
    run.rows = rows.without(barred)
    if len(rows) and not len(run.rows):
        raise UnlearningError("Every row of this data has been forgotten, and must not be trained on. Pass other rows.")
    if history.facts.tracked:  # a later request for one of these rows must not hear that it was never trained on
        history.trained, history.counts = merge([(history.trained, history.counts), tally(run.rows.ids)])
