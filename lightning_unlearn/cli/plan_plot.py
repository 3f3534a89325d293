"""The figure of `plan`: how ε moves with the steps and with the noise."""

from pathlib import Path

import numpy as np

from lightning_unlearn.accounting.workload import Plan, Workload
from lightning_unlearn.errors import UnlearningError

_TITLES = {
    "NoisyFinetune": "NoisyFinetune, any request",
    "PrivateTraining": "PrivateTraining, {rows:,} rows",
    "Langevin": "Langevin on a probe, {rows:,} rows at once",
}


def plot(work: Workload, plans: list[Plan], path: Path) -> None:
    """Draw a column for each method with a curve. Each panel holds the other value at the plan's."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnlearningError("`--plot` needs matplotlib: pip install matplotlib.") from error

    curves = [(plan, plan.curve) for plan in plans if plan.curve]
    figure = Figure(figsize=(4.2 * len(curves), 6.4), layout="constrained")
    for (plan, curve), (upper, lower) in zip(curves, figure.subplots(2, len(curves), squeeze=False).T, strict=True):
        noise, steps = plan.noise_scale or 1.0, plan.steps or 0
        most = 3 * work.head_steps if plan.model == "probe" else 10 * steps
        counts = np.unique(np.geomspace(1, most, 30).astype(int)).tolist()
        noises = np.geomspace(noise / 3, noise * 10, 20).tolist()
        upper.loglog(counts, [curve(noise, count) for count in counts])
        upper.set(title=_TITLES[plan.method].format(rows=work.forgotten), xlabel=f"steps T, at s = {noise:.3g}")
        lower.loglog(noises, [curve(value, steps) for value in noises])
        lower.set(xlabel=f"noise s, at T = {steps:,}")
        for axes in (upper, lower):
            axes.axhline(work.epsilon, color="grey", linestyle="--", label="target")
            axes.set(ylabel=f"ε at δ = {work.delta:g}")
            axes.grid(alpha=0.3)
    figure.axes[0].legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise UnlearningError(f"Cannot write the plot to {path}: {error}") from error
