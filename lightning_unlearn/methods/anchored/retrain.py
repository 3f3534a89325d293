"""Training again without the forgotten rows: the baseline."""

from collections.abc import Iterable
from typing import Unpack

from lightning_unlearn.engine.habits import trainable_as_in_fit
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.methods.anchored.anchors import Anchor
from lightning_unlearn.methods.anchored.base import AnchoredMethod, Start
from lightning_unlearn.methods.anchored.training import train
from lightning_unlearn.store.state import write_state


class Retrain(AnchoredMethod):
    """Exact, for any model, at the cost of a training. It can take over any other method's lineage.

    Args:
        anchor: Where training starts: "initial", "fresh", "zero", or a factory, module or state dict. "auto" is where
            the first `fit` started if that is known to be clean, and else the model's own initialisation.
        public: Glob patterns, or "frozen", for the tensors that never saw the data. They are left alone.
    """

    needs = Needs(reads_weights=False)

    def __init__(self, *, anchor: Anchor = "auto", public: str | Iterable[str] = (), **common: Unpack[Common]) -> None:
        super().__init__(anchor=anchor, public=public, **common)

    def check(self, run: Run) -> Start:
        self.check_trainer(run)
        return self.find_start(run)

    def forget(self, run: Run, plan: Start) -> Outcome:
        progress = self.progress_of(run, plan, {})
        write_state(run.model, progress.start.values)
        with trainable_as_in_fit(run, plan.coverage.parameters):
            steps = train(run, plan.coverage.public, progress=progress)
        return Outcome(
            parameters={"bound": "exact", "anchor": plan.kind},
            reference=f"Training from {plan.description} on the retained rows alone.",
            leftovers=self.leftovers_of(run, plan),
            cost={"training_steps": steps, "seconds": progress.earlier_seconds},
        )
