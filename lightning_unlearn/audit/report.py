"""An audit's result, and its verdict."""

import json
import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_unlearn.audit import figures, page, wording
from lightning_unlearn.audit.findings import Comparison, Game
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.files import atomic_write

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """What `audit` found. `str(report)` is a summary.

    Attributes:
        alpha: The most often that the verdict refutes a true claim.
        settings: The numbers of rows, canaries, shadows and runs, the reference and the seed.
        certificate: That of the comparison's request, or `None` for a `Claimed` function.
        comparison: Estimates, which the verdict does not rest on.
        games: `one_run`, and `many_runs` if it was played.
    """

    title: str
    method: str
    created: str
    alpha: float
    settings: dict[str, Any]
    certificate: Certificate | None
    comparison: Comparison
    games: dict[str, Game]

    @property
    def verdict(self) -> str:
        """`refuted`, `not refuted`, `inconclusive` if the control was not caught either, or `no claim`."""
        games = self.games.values()
        if any(game.refutes for game in games):
            return "refuted"
        if self.epsilon is None:
            return "no claim"
        return "not refuted" if any(game.has_power for game in games) else "inconclusive"

    @property
    def epsilon(self) -> float | None:
        """The ε that was claimed for forgetting the canaries."""
        return self._deciding.epsilon

    @property
    def lower_bound(self) -> float:
        """With confidence 1 − α, the true ε is at least this."""
        return self._deciding.attack.bound

    @property
    def _deciding(self) -> Game:
        return max(self.games.values(), key=lambda game: (game.refutes, game.attack.bound))

    def to_json(self) -> str:
        """Everything, the attacks' scores included. It names no row."""
        summary = {"verdict": self.verdict, "epsilon": self.epsilon, "lower_bound": self.lower_bound}
        return json.dumps({"format_version": FORMAT_VERSION, **summary, **asdict(self)}, indent=2, allow_nan=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file, no network and no script."""
        text = page.render(self)
        with atomic_write(Path(path)) as file:
            file.write(text.encode(errors="replace"))

    def log(self, logger: Logger, step: int = 0) -> None:
        """Send the numbers to a Lightning logger under `audit/`, and to a TensorBoardLogger the figures as well."""
        numbers = {f"differencing/{key}_auc": attack.auc for key, attack in self.comparison.differencing.items()}
        numbers["differencing/withdrawal_auc"] = self.comparison.withdrawal_auc
        for name, game in self.games.items():
            numbers |= {f"{name}/lower_bound": game.attack.bound, f"{name}/control_bound": game.control.bound}
            numbers |= {} if game.epsilon is None else {f"{name}/claimed_epsilon": game.epsilon}
        for name, model in self.comparison.models.items():
            numbers |= {f"{name}/{key}": value for key, value in vars(model).items() if isinstance(value, float)}
            numbers |= {f"{name}/{key}_auc": attack.auc for key, attack in model.attacks.items()}
        logger.log_metrics({f"audit/{name}": value for name, value in numbers.items()}, step)
        logger.save()
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("audit/verdict", f"**{self.verdict}**: {wording.verdict(self)}", step)
            for name, figure in figures.draw(self).items():
                logger.experiment.add_figure(f"audit/{name}", figure, step, close=False)
            logger.experiment.flush()

    def __str__(self) -> str:
        heading = f"Audit of {self.method}: {self.verdict.upper()}"
        tables = [_aligned(wording.bounds_table(self)), _aligned(wording.comparison_table(self))]
        texts = (textwrap.fill(text, 110) for text in (wording.verdict(self), wording.differencing(self)))
        return "\n\n".join([heading, next(texts), *tables, next(texts)])


def _aligned(table: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)
