"""What a method defines. The engine knows methods through this class alone."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule

from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.engine.run import Outcome, Run


class Method(Callback, ABC):
    """The hooks of an unlearning method. Every rank calls each of them. Subclass `UnlearningCallback`.

    Attributes:
        prepared: It must be there during `fit`, owns `lineage.state`, and refuses any other method's lineage.
        own_loop: `train` replaces Lightning's training loop, and the model is not wrapped for DDP.
        atomic_fit: With `own_loop`: a fit's rows are recorded only by `run.save_state`, in the same transaction.
        syncs_gradients: Lightning's loop runs, but the model is not wrapped for DDP.
        reads_retained: A request needs the retained rows.
        reads_weights: A request starts from the weights in hand, so the ledger must know them. Never with `own_loop`.
        accepts_new_rows: A later `fit` may bring rows that no earlier one saw.
        forgets_rows: If not, `forget` is data to work on, found in `run.rows` or `run.opaque`, and no id is withdrawn.
            Such a method sets `reads_retained` to false as well.
        checkpoint_path: The latest clean checkpoint, once `unlearn` has returned.
        cost: What the latest request cost, beside `training_seconds`.
    """

    prepared = False
    own_loop = False
    atomic_fit = False
    syncs_gradients = False
    reads_retained = True
    reads_weights = True
    accepts_new_rows = True
    forgets_rows = True

    def __init__(self, dirpath: str | os.PathLike[str] | None, ids: IdSource, purge_checkpoints: bool) -> None:
        if not (dirpath is None or isinstance(dirpath, str | os.PathLike)) or "://" in str(dirpath):
            raise ValueError(f"`dirpath` must be a folder on a local or mounted file system, but got {dirpath!r}.")
        if not (ids is None or callable(ids) or (hasattr(ids, "__len__") and not isinstance(ids, set | dict))):
            raise ValueError(f"`ids` must be a sequence, an attribute's name or a function, but got {ids!r:.80}.")
        if not isinstance(purge_checkpoints, bool):
            raise ValueError(f"`purge_checkpoints` must be True or False, but got {purge_checkpoints!r}.")
        self.given_dirpath = None if dirpath is None else Path(dirpath).expanduser().absolute()
        self.dirpath = self.given_dirpath  # the lineage's folder, once it is known
        self.ids = ids
        self.purge_checkpoints = purge_checkpoints
        self.checkpoint_path: Path | None = None
        self.cost: dict[str, Any] = {}
        self.token = secrets.token_hex(8)

    @property
    def name(self) -> str:
        """The method's name in certificates and the ledger."""
        return type(self).__name__

    def bind(self, model: LightningModule) -> None:
        """See the model of a fit or a request first, to refuse it or to set the attributes above."""

    def check_fit(self, run: Run) -> None:
        """Refuse a fit that this method could not answer for, before anything is stored. `run.rows` is known."""

    def train_loader(self, run: Run) -> Iterable[Any] | None:
        """The batches for Lightning's loop, or `None` for the user's own, less the forgotten rows."""
        return None

    def begin_fit(self, run: Run) -> None:
        """The ledger now holds this fit's ids, and no step has been taken."""

    def train(self, run: Run) -> None:
        """With `own_loop`: all of the training. The model is on its device, and must end the same on every rank."""

    def end_fit(self, run: Run) -> None:
        """Training is over, and the folder is still locked."""

    def untouched(self, model: LightningModule) -> Collection[str]:
        """Names of tensors that no request writes to, so that they need no backup and no second digest."""
        return ()

    def check(self, run: Run) -> Any:
        """Refuse a request, or return a plan for `forget`. It must leave the model and the folder as they are."""
        return None

    @abstractmethod
    def forget(self, run: Run, plan: Any) -> Outcome:
        """Make the model clean, and the same on every rank.

        A kill may come at any moment, and the next call then starts from `run.history` again. So write new files
        under new names, and name the old ones in `Outcome.obsolete`.
        """

    def tidy(self, run: Run) -> None:
        """Erase what a commit left to erase. It is repeated after a kill, with `run.history` as committed."""
