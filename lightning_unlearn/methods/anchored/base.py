"""The base of the methods that need no preparation, because they start over from an anchor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from lightning_unlearn._lightning.host import has_budget
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.anchored import anchors
from lightning_unlearn.methods.anchored.anchors import Anchor
from lightning_unlearn.methods.anchored.coverage import Coverage, as_patterns, cover


@dataclass(frozen=True)
class Start:
    """What is covered, and the anchor's value for each covered name. It is the same on every rank."""

    coverage: Coverage
    values: dict[str, Any]
    kind: str

    @property
    def description(self) -> str:
        """The anchor, for a certificate's reference."""
        return anchors.DESCRIPTIONS[self.kind]


@dataclass
class _KeepInitial(Training):
    run: Run

    def begin(self) -> None:
        self.run.ranks.on_zero(lambda: anchors.save_initial(self.run))


class AnchoredMethod(UnlearningCallback):
    """Holds `anchor` and `public`."""

    def __init__(self, *, anchor: Anchor, public: str | Iterable[str], **common: Unpack[Common]) -> None:
        super().__init__(**common)
        self.anchor = anchors.held(anchor)
        self.public = as_patterns(public)

    def prepare(self, run: Run) -> Training:
        return _KeepInitial(run) if self.anchor == "initial" else Training()

    def find_start(self, run: Run) -> Start:
        """The anchor for this model, or a refusal."""
        coverage = run.ranks.together(lambda: cover(run, self.public))
        values = run.ranks.on_zero(lambda: anchors.anchor_values(run, self.anchor, coverage))
        return Start(coverage, values, anchors.kind_of(self.anchor))

    def require_budget(self, run: Run, remedy: str = "") -> None:
        """Refuse to train for Lightning's fallback of 1000 epochs."""
        if not has_budget(run.trainer):
            raise UnlearningError(
                f"{self.name} trains for as long as the Trainer does, but this one sets no limit. Give it `max_epochs` "
                f"or `max_steps`{remedy}."
            )
