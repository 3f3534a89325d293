"""The user's own validation metrics before and after a request. They depend on the old model, and are never stored."""

import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.bases import overrides
from lightning_unlearn._lightning.validation import validate_inner
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.scope import Scope
from lightning_unlearn.engine.training_data import validation_without
from lightning_unlearn.errors import printable
from lightning_unlearn.mechanisms.seeding import seeded
from lightning_unlearn.store.state import Snapshot, scrub_model

Metrics = dict[str, dict[str, float]]  # "before" and "after", each by the metric's name


@dataclass
class Comparison:
    """Validates on the same rows twice. Neither run leaves a trace on the model, or can fail the request."""

    scope: Scope
    untouched: Collection[str]
    metrics: Metrics = field(default_factory=dict)
    seconds: float = 0.0
    loaders: Any = None

    def __post_init__(self) -> None:
        scope, run = self.scope, self.scope.run
        self.wanted = scope.arguments.compare and scope.needs.forgets_rows and run.trainer.limit_val_batches != 0
        self.wanted &= overrides("validation_step", run.model)

    def measure(self, side: str) -> None:
        """On every rank. A model that the ledger does not know is not the one that was served, and has no "before"."""
        scope, started = self.scope, time.perf_counter()
        if not self.wanted or (side == "before" and scope.behind is None and not scope.adopting):
            return
        try:
            with seeded(0, scope.run.device):
                if found := self._validate(scope.run):
                    self.metrics[side] = found
        except Exception as error:
            self.wanted = False
            rank_zero_warn(f"The metrics {side} this request are left out, since validation failed: {error!r}")
        self.seconds += time.perf_counter() - started

    def figures(self) -> dict[str, float]:
        """For the loggers."""
        return {f"{side}/{name}": value for side, values in self.metrics.items() for name, value in values.items()}

    def _validate(self, run: Run) -> dict[str, float]:
        if self.loaders is None:
            self.loaders = self._loaders(run)
        if self.loaders is None or not host.loaders_in(self.loaders):
            self.wanted = False
            return {}
        snapshot = Snapshot(run.model, self.untouched)
        try:
            scrub_model(run.model)
            with tempfile.TemporaryDirectory() as root:
                return validate_inner(run.trainer, run.model, self.loaders, Path(root))
        finally:
            snapshot.restore()

    def _loaders(self, run: Run) -> Any:
        scope, sources = self.scope, self.scope.arguments.sources
        datamodule = sources.datamodule
        unset = not scope.needs.reads_retained and sources.built is None and sources.built_val is None
        if datamodule is not None and unset and overrides("val_dataloader", datamodule):
            datamodule.setup("fit")  # the method had no need of it
            run.stack.callback(datamodule.teardown, "fit")
        unclaimed = replace(run, assumptions=[])  # the certificate does not rest on this data
        return validation_without(unclaimed, sources.val_loaders, scope.method.ids, scope.known)()


def table(metrics: Metrics) -> str:
    """The two sides, for a terminal."""
    before, after = metrics.get("before", {}), metrics.get("after", {})
    names = list({**before, **after})
    width = max(map(len, ["Validation", *names]))
    lines = [f"{'Validation':<{width}}  {'before':>10}  {'after':>10}  {'change':>10}"]
    for name in names:
        cells = [f"{side[name]:.4g}" if name in side else "-" for side in (before, after)]
        change = f"{after[name] - before[name]:+.3g}" if name in before and name in after else "-"
        lines.append(f"{name:<{width}}  {cells[0]:>10}  {cells[1]:>10}  {change:>10}")
    return printable("\n".join(lines))
