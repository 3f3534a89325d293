"""What a request is about: rows to withdraw, or data to work on."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from lightning_unlearn._lightning import host
from lightning_unlearn.data.ids import Roots
from lightning_unlearn.data.rows import Rows, dataset_of
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.records.contents import Withdrawn


@dataclass
class Arguments:
    """What `trainer.unlearn` was given, beside the model."""

    forget: Any
    sources: host.Sources
    ckpt_path: str | os.PathLike[str] | None
    weights_only: bool | None
    retain: Any
    trained_ids: Any
    missing: str
    request_id: str | None
    validation: Any  # as given to this very call
    model_has_run: bool
    compare: bool


@dataclass
class Scope(ABC):
    """Turns a request's arguments into the run's rows and ids.

    Attributes:
        loader: The training data, if it is at hand. `rows` are its rows, if the method reads them.
        behind: How many requests the model has been through, if that is known.
        unswept: The request before this one was killed after its commit, and has only now been finished.
        new: For each open ticket and for the call's own rows, the ids that are new to the ledger.
        request_id: The reference for the certificate.
        untracks: The request's ids are the user's own, and the ledger's no longer count.
    """

    method: Method
    needs: Needs
    run: Run
    arguments: Arguments
    loader: Any
    rows: Rows | None
    adopting: bool
    behind: int | None
    unswept: bool
    new: list[Withdrawn] = field(default_factory=list)
    request_id: str | None = field(init=False)
    untracks: bool = False

    def __post_init__(self) -> None:
        self.request_id = self.arguments.request_id or self.run.history.pending_request_id

    @property
    def known(self) -> Roots | None:
        """The root of the training data."""
        if self.rows is not None:
            return self.rows.roots
        dataset = dataset_of(self.loader)
        return None if dataset is None else Roots.of(dataset)

    @abstractmethod
    def resolve(self) -> bool:
        """Refuse the request, or fill in the run, on every rank. Say whether the method has anything to do."""

    def claim(self, outcome: Outcome) -> Outcome:
        """The method's outcome, as the certificate is to state it."""
        return outcome
