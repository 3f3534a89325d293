"""The pictures of a report. They hold no text of the user's, which matplotlib would read as formulas."""

from typing import Any

import numpy as np

from lightning_unlearn.audit.findings import Attack, Findings
from lightning_unlearn.audit.wording import ATTACKS
from lightning_unlearn.errors import UnlearningError

# From Okabe and Ito's palette, which stays distinct with colour blindness.
COLOURS = {"original": "#D55E00", "unlearned": "#0072B2", "retrained": "#009E73", "both together": "#CC79A7"}


def figure_class() -> Any:
    """matplotlib's `Figure`, which needs no display."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnlearningError("Figures need matplotlib: pip install matplotlib.") from error
    return Figure


def draw(report: Findings) -> dict[str, Any]:
    """The figures `roc`, `scores` and `differencing`."""
    models, together = report.comparison.models, report.comparison.differencing["loss"]
    kinds = list(models["original"].attacks)

    roc, axes = _panels(len(kinds), 3.6)
    for panel, kind in zip(axes, kinds, strict=True):
        _roc(panel, ATTACKS[kind].capitalize(), {name: model.attacks[kind] for name, model in models.items()})

    scores, axes = _panels(len(models), 2.7, sharex=True, sharey=True)
    losses = {name: model.attacks["loss"] for name, model in models.items()}
    for panel, (name, attack) in zip(axes, losses.items(), strict=True):
        _histogram(panel, name, attack, _bins(*losses.values()), "Confidence in the label (log odds)")

    differencing, axes = _panels(2, 3.6)
    alone = {name: losses[name] for name in ("original", "unlearned")}
    _roc(axes[0], "One model, or both", alone | {"both together": together})
    _histogram(axes[1], "both together", together, _bins(together), "Fall in confidence from before to after")
    return {"roc": roc, "scores": scores, "differencing": differencing}


def _panels(count: int, height: float, **sharing: bool) -> tuple[Any, Any]:
    figure = figure_class()(figsize=(9, height), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False, **sharing)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _roc(panel: Any, title: str, attacks: dict[str, Attack]) -> None:
    panel.plot([0, 1], [0, 1], ":", color="grey", label="guessing")
    for name, attack in attacks.items():
        panel.plot(*attack.roc(), color=COLOURS[name], label=f"{name}, AUC {attack.auc:.2f}")
    panel.set(title=title, xlabel="Unseen rows wrongly flagged", ylabel="Forgotten rows found")
    panel.legend(loc="lower right", frameon=False, fontsize="small")


def _bins(*attacks: Attack) -> Any:
    scores = np.concatenate([attack.forgotten + attack.unseen for attack in attacks])
    return np.histogram_bin_edges(scores, 24)


def _histogram(panel: Any, name: str, attack: Attack, bins: Any, meaning: str) -> None:
    panel.hist(attack.forgotten, bins, color=COLOURS[name], alpha=0.55, label="forgotten")
    panel.hist(attack.unseen, bins, color="black", histtype="step", label="unseen")
    panel.set(title=name.capitalize(), xlabel=meaning, ylabel="Rows")
    panel.locator_params("y", integer=True)
    panel.legend(frameon=False, fontsize="small")
