"""Where a wide `Ridge` request spends its time, on synthetic features.

    python -m benchmarks.heads_wide --widths 4608 8192

The rows hardly matter, since a request reads only the forgotten ones. The write runs beside the solve.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.heads import Remembered, fitted, timed
from benchmarks.heads_features import parser
from lightning_unlearn import LinearProbe, Ridge

CLASSES, REQUESTS = 10, 3


class Split(Ridge):
    """Notes the seconds of each part of its work."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def clocked(self, part: str, work: Callable[..., Any], *arguments: Any) -> Any:
        start, result = time.perf_counter(), work(*arguments)
        self.seconds[part].append(time.perf_counter() - start)
        return result

    def check(self, run: Any) -> Any:
        return self.clocked("check", super().check, run)

    def updated_sums(self, task: Any) -> Any:
        return self.clocked("update", super().updated_sums, task)

    def release(self, task: Any, sums: Any) -> Any:
        return self.clocked("solve", super().release, task, sums)

    def fit_head(self, task: Any) -> Any:
        return super().fit_head(replace(task, save=partial(self.clocked, "write", task.save)))


def synthetic(rows: int, width: int) -> TensorDataset:
    """Rectified mixtures of a few causes, so that the features are as correlated as a network's."""
    generator = torch.Generator().manual_seed(0)
    causes = torch.randn(rows, 64, generator=generator) / torch.arange(1, 65).sqrt()
    features = (causes @ torch.randn(64, width, generator=generator) + 0.5).relu()
    return TensorDataset(features, causes[:, :CLASSES].argmax(dim=1))


def measure(rows: int, width: int, work: Path) -> None:
    model, callback = LinearProbe(Remembered(), width, CLASSES), Split()
    requests = iter(np.random.default_rng(0).permutation(rows)[: 200 * REQUESTS].reshape(-1, 100))
    with fitted(callback, model, DataLoader(synthetic(rows, width), 1024), work) as trainer:
        for weight_decay in (0.01, "auto"):
            callback.weight_decay = weight_decay
            callback.seconds.clear()
            whole = median(timed(trainer.unlearn, next(requests)) for _ in range(REQUESTS))
            parts = ", ".join(f"{part} {median(times):.3f}" for part, times in callback.seconds.items())
            print(f"  {width:,} features, weight_decay={weight_decay}: {whole:.3f} s ({parts})", flush=True)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--widths", type=int, nargs="+", default=[4608, 8192])
    options.add_argument("--rows", type=int, default=10_000)
    arguments = options.parse_args()
    for width in arguments.widths:
        measure(arguments.rows, width, arguments.work)
