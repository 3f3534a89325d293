"""What a method computes. The engine knows methods through this class and its `needs` alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from lightning.pytorch import LightningModule

from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.run import Outcome, Run


class Training:
    """A method's part in one `fit`. As it stands, it has none."""

    def batches(self) -> Iterable[Any] | None:
        """The batches for Lightning's loop, or `None` for the user's own, less the forgotten rows."""
        return None

    def begin(self) -> None:
        """The ledger exists, and no step has been taken."""

    def request_checks(self, run: Run) -> Iterable[Callable[[], object]]:
        """What a request would check, as calls that raise `UnlearningError`. Each refusal becomes a warning.

        Rank 0 alone makes them, before the first step and after the last. `run` is a stand-in for a request's.
        """
        return ()

    def train(self) -> None:
        """With `Loop.OWN`: all of the training. The model is on its device, and must end the same on every rank."""

    def after_steps(self) -> None:
        """Lightning's loop has taken its last step, and the module's `on_train_end` is yet to run."""

    def end(self) -> None:
        """Training is over, and the folder is still locked."""


class Algorithm(ABC):
    """Prepares during `fit`, serves a request, and states its claim. Every rank makes each of these calls."""

    needs = Needs()

    @property
    def name(self) -> str:
        """The method's name in messages, certificates and the ledger."""
        return type(self).__name__

    def copy_first_values(self, run: Run) -> dict[str, Any] | None:
        """What to hold in `run.first_values`, on rank 0. The model is as training will find it, and no hook has run."""
        return None

    def prepare(self, run: Run) -> Training:
        """Refuse a fit, or return this method's part in it. `run.rows` meets `needs`, and nothing is stored yet."""
        return Training()

    def check(self, run: Run) -> Any:
        """Refuse a request, or return a plan for `forget`. It must leave the model and the folder as they are."""
        return None

    @abstractmethod
    def forget(self, run: Run, plan: Any) -> Outcome:
        """Make the model clean, and the same on every rank, and return the claim.

        A kill may come at any moment, and the next call then starts from `run.history` again. So write new files
        under new names, and name the old ones in `Outcome.obsolete`.
        """

    def tidy(self, run: Run) -> None:  # noqa: B027 - most methods have nothing to erase
        """Erase what a commit left to erase. It is repeated after a kill, with `run.history` as committed."""

    def untouched(self, model: LightningModule) -> Collection[str]:
        """Names of tensors that no request writes to, so that they need no backup and no second digest."""
        return ()
