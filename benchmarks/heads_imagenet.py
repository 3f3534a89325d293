"""A deletion of 100 rows from a head of ImageNet's shape, 2,048 synthetic features and 1,000 classes.

    python -m benchmarks.heads_imagenet ridge                # beside its own refit from the cache
    python -m benchmarks.heads_imagenet newton --rows 5000   # too wide for dense curvature

All 1.28 million rows need 5.3 GB of disk while it runs. The heap is read from /proc, so it needs Linux.
"""

import argparse
import threading
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.heads import TARGET, fitted, timed
from lightning_unlearn import LinearProbe, Newton, Ridge
from lightning_unlearn.methods.heads.task import Release, Task

FEATURES, CLASSES = 2048, 1000


class Synthetic(Dataset):
    """A class's centre plus two rows of uniform noise, which a row's number picks."""

    def __init__(self, rows: int) -> None:
        self.rows, self.centres = rows, 0.2 * torch.rand(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
        self.noise = torch.rand(2 * FEATURES, FEATURES, generator=torch.Generator().manual_seed(1)) / 2

    def __len__(self) -> int:
        return self.rows

    def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        rows, kinds = torch.tensor(indices), len(self.noise)
        noise, labels = self.noise[rows % kinds].add_(self.noise[rows % (kinds - 1)].flip(1)), rows % CLASSES
        return noise.add_(self.centres[labels]), labels


def watch_heap(peak: list[int]) -> None:
    """Keep the process's largest anonymous memory in `peak[0]`. The mapped cache is the system's to evict."""
    while True:
        status = Path("/proc/self/status").read_text()
        peak[0] = max(peak[0], 1024 * int(status.split("RssAnon:")[1].split()[0]))
        time.sleep(0.02)


class TimedRidge(Ridge):
    """Times the part of `fit` that follows the pass over the data: the sums over the whole cache, and the solve."""

    def fit_head(self, task: Task) -> Release:
        start, release = time.perf_counter(), super().fit_head(task)
        if len(task.added):
            self.refit_seconds = time.perf_counter() - start
        return release


def ridge(model: LinearProbe, loader: DataLoader, work: Path) -> None:
    with fitted(callback := TimedRidge(), model, loader, work) as trainer:
        requests = np.random.default_rng(0).permutation(len(loader.dataset))[:700].reshape(7, 100)
        times = [timed(trainer.unlearn, request) for request in requests]
    seconds, refit = median(times), callback.refit_seconds
    print(f"  unlearn, 100 rows: {seconds:.3f} s (median of 7; the first {times[0]:.3f})")
    print(f"  fit from the cache: {refit:.1f} s, {refit / seconds:.0f} times as long")


def newton(model: LinearProbe, loader: DataLoader, work: Path) -> None:
    with fitted(callback := Newton(**TARGET), model, loader, work) as trainer:
        seconds = timed(trainer.unlearn, range(100))
    print(f"  unlearn, 100 rows: {seconds:.1f} s, {callback.cost['passes']} passes over the features")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("method", choices=["ridge", "newton"])
    options.add_argument("--rows", type=int, default=1_281_167)
    options.add_argument("--work", type=Path, default=Path("checkpoints/heads"), help="folder for the run")
    arguments = options.parse_args()
    threading.Thread(target=watch_heap, args=(peak := [0],), daemon=True).start()
    loader = DataLoader(Synthetic(arguments.rows), batch_size=256, collate_fn=tuple)
    measure = ridge if arguments.method == "ridge" else newton
    measure(LinearProbe(nn.Identity(), FEATURES, CLASSES), loader, arguments.work)
    print(f"  peak heap of the process, the fit included: {peak[0] / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
