"""The noisy steps so far: a masked iterate while they run, and then the model that the bound covers."""

from functools import cached_property
from typing import Any

from lightning_unlearn.methods.anchored.masking import Mask
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent
from lightning_unlearn.methods.anchored.progress import Progress
from lightning_unlearn.store.state import named_tensors, write_state

_UNCOUNTED = 100  # batches between two iterates that are kept, if nothing tells the length of an epoch


class KeptNoise:
    """Keeps one attempt's noisy steps, and takes up those of an earlier one. Neither key nor noise is stored."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._run = progress, progress.run
        self._earlier: dict[str, Any] = progress.read("noise") or {"steps": 0}
        self.steps: int = self._earlier["steps"]
        self.finished = "weights" in self._earlier
        self._every = self._total = 0

    @cached_property
    def _mask(self) -> Mask:
        tensors = named_tensors(self._run.model)
        return Mask(tensors[name] for name in self._progress.start.coverage.parameters)

    def prepare(self, steps: int, accumulate: int) -> None:
        """While the model still has its old weights, before a run of this many steps in all."""
        batches = min(self._run.ranks.gather(self._progress.epoch_batches or _UNCOUNTED))
        self._every, self._total = max(batches // accumulate, 1), steps
        if self._every < steps or self.steps:
            _ = self._mask

    def resume(self, descent: NoisyDescent) -> None:
        """Move a new descent to where the earlier one stood."""
        if self.steps:
            descent.load(self._mask.reveal(self._earlier.pop("iterate")))

    def after_step(self, descent: NoisyDescent) -> None:
        """Once an epoch."""
        if descent.steps % self._every == 0 and descent.steps < self._total:
            self._progress.keep("noise", lambda: {"steps": descent.steps, "iterate": self._mask.hide(descent.state())})

    def keep_result(self, non_finite: int) -> None:
        """The last iterate takes the place of any earlier one, and is never drawn again."""
        progress = self._progress
        record = {"steps": self._total, "non_finite": non_finite}
        ranks = self._run.ranks.gather(progress.attributes())
        if not progress.keep("noise", lambda: record | {"weights": progress.weights(), "attributes": ranks}):
            progress.drop("noise")

    def restore_result(self) -> int:
        """Give the model what an earlier attempt's noisy steps left. Return how many gradients were not finite."""
        write_state(self._run.model, self._earlier.pop("weights"))
        self._progress.restore_attributes(self._earlier["attributes"][self._run.ranks.rank])
        return int(self._earlier["non_finite"])
