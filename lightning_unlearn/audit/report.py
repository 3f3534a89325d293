"""An audit's result as text, JSON, a page and a logger's numbers."""

import json
import os
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_unlearn._namespaces import either
from lightning_unlearn.audit import figures, page, wording
from lightning_unlearn.audit.findings import Findings
from lightning_unlearn.records.files import atomic_write

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report(Findings):
    """What `audit` found, and the ways to hand it out. `str(report)` is a summary. `Findings` lists the attributes."""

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
        if self.noise:
            figures_of_noise = vars(self.noise) | (vars(self.noise.spread) if self.noise.spread else {})
            numbers |= {f"noise/{key}": value for key, value in figures_of_noise.items() if isinstance(value, float)}
        for name, model in self.comparison.models.items():
            numbers |= {f"{name}/{key}": value for key, value in vars(model).items() if isinstance(value, float)}
            numbers |= {f"{name}/{key}_auc": attack.auc for key, attack in model.attacks.items()}
        logger.log_metrics({f"audit/{name}": value for name, value in numbers.items()}, step)
        logger.save()
        if isinstance(logger, either(TensorBoardLogger)):
            logger.experiment.add_text("audit/verdict", f"**{self.verdict}**: {wording.verdict(self)}", step)
            for name, figure in figures.draw(self).items():
                logger.experiment.add_figure(f"audit/{name}", figure, step, close=False)
            logger.experiment.flush()

    def __str__(self) -> str:
        heading = f"Audit of {self.method}: {self.verdict.upper()}"
        tables = [_aligned(wording.bounds_table(self)), _aligned(wording.comparison_table(self))]
        verdict, noise, differencing = (
            textwrap.fill(words(self), 110) for words in (wording.verdict, wording.noise, wording.differencing)
        )
        return "\n\n".join(filter(None, [heading, verdict, noise, *tables, differencing]))


def _aligned(table: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)
