"""The base of the methods that need no preparation, because they start over from an anchor."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.host import has_budget
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.anchored import anchors, initial
from lightning_unlearn.methods.anchored.anchors import Anchor
from lightning_unlearn.methods.anchored.anchors import Start as Start
from lightning_unlearn.methods.anchored.coverage import as_patterns, cover
from lightning_unlearn.methods.anchored.preparation import Preparation
from lightning_unlearn.methods.anchored.progress import Progress


class AnchoredMethod(UnlearningCallback):
    """Holds `anchor` and `public`."""

    def __init__(self, *, anchor: Anchor, public: str | Iterable[str], **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self.anchor = anchors.held(anchor)
        self.public = as_patterns(public)

    def copy_first_values(self, run: Run) -> dict[str, Any] | None:
        return initial.copy_of(run.model) if self.anchor in ("auto", "initial") and initial.is_at_start(run) else None

    def prepare(self, run: Run) -> Training:
        return Preparation(run, self.public, self.anchor == "initial", self.check_trainer, self._try_start)

    def check_trainer(self, run: Run) -> None:
        """Refuse a Trainer that cannot serve a request."""
        self.require_budget(run)

    def check_start(self, start: Start) -> Any:
        """Refuse an anchor that the method cannot work from."""

    def find_start(self, run: Run) -> Start:
        """The anchor for this model, or a refusal."""
        coverage = run.ranks.together(lambda: cover(run, self.public))
        start = run.ranks.on_zero(lambda: anchors.find_anchor(run, self.anchor, coverage))
        for caveat in start.caveats:
            rank_zero_warn(caveat)
        return start

    def progress_of(self, run: Run, start: Start, settings: Mapping[str, Any]) -> Progress:
        """What an interrupted attempt has kept, if it had the same inputs. Its `start` is the one to use."""

        def draw() -> Start:
            return run.ranks.on_zero(lambda: anchors.find_anchor(run, self.anchor, start.coverage))

        return Progress(run, start, {"the method": self.name, **settings}, draw)

    def _try_start(self, run: Run) -> None:
        start = anchors.find_anchor(run, self.anchor, cover(run, self.public))
        self.check_start(start)
        for caveat in start.caveats if self.anchor == "auto" else ():  # another anchor is the user's own choice
            rank_zero_warn(caveat)

    def leftovers_of(self, run: Run, start: Start) -> list[Path]:
        """The method's files that still carry the forgotten rows' influence."""
        return [run.lineage.initial] if start.outdated else []

    def require_budget(self, run: Run, remedy: str = "") -> None:
        """Refuse to train for Lightning's fallback of 1000 epochs."""
        stops = any(isinstance(callback, either(EarlyStopping)) for callback in callbacks_of(run.trainer))
        if not stops and not has_budget(run.trainer):
            raise UnlearningError(
                f"{self.name} trains for as long as the Trainer does, but this one sets no limit. Give it `max_epochs` "
                f"or `max_steps`{remedy}."
            )
