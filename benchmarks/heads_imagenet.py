"""`Ridge` on synthetic features of ImageNet's shape: a deletion of 100 rows, beside its own refit from the cache.

    python -m benchmarks.heads_imagenet

It needs 5.4 GB of disk while it runs. The heap is read from /proc, so it needs Linux.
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

from benchmarks.heads import fitted, timed
from lightning_unlearn import LinearProbe, Ridge
from lightning_unlearn.engine.head_store import HeadState, HeadStore
from lightning_unlearn.mechanisms.summaries import accumulate
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.features import FeatureRows

FEATURES, CLASSES = 2048, 1000


class Synthetic(Dataset):
    """A class's centre plus uniform noise, made a batch at a time."""

    def __init__(self, rows: int) -> None:
        self.rows, self.centres = rows, 0.2 * torch.rand(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.rows

    def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.tensor(indices) % CLASSES
        noise = np.random.default_rng(indices[0]).random((len(indices), FEATURES), np.float32)
        return torch.from_numpy(noise).add_(self.centres[labels]), labels


def watch_heap(peak: list[int]) -> None:
    """Keep the process's largest anonymous memory in `peak[0]`. The mapped cache is the system's to evict."""
    while True:
        status = Path("/proc/self/status").read_text()
        peak[0] = max(peak[0], 1024 * int(status.split("RssAnon:")[1].split()[0]))
        time.sleep(0.02)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--rows", type=int, default=1_281_167)
    options.add_argument("--work", type=Path, default=Path("checkpoints/heads"), help="folder for the run")
    arguments = options.parse_args()
    threading.Thread(target=watch_heap, args=(peak := [0],), daemon=True).start()

    callback, model = Ridge(), LinearProbe(nn.Identity(), FEATURES, CLASSES)
    loader = DataLoader(Synthetic(arguments.rows), batch_size=256, collate_fn=tuple)
    with fitted(callback, model, loader, arguments.work) as trainer:
        requests = np.random.default_rng(0).permutation(arguments.rows)[:700].reshape(7, 100)
        times = [timed(trainer.unlearn, request) for request in requests]
        print(f"  unlearn, 100 rows: {median(times):.3f} s (median of 7; the first {times[0]:.3f})", flush=True)

        lineage, start = Lineage(callback.dirpath), time.perf_counter()
        store = HeadStore(lineage.state, HeadState.of(lineage.ledger.facts().state))
        rows = FeatureRows(store.cache.records(), store.state.rows)
        refit = callback.solve(accumulate({}, rows, lambda *block: callback.terms(*block, CLASSES)), CLASSES)
        seconds = time.perf_counter() - start
    print(f"  refit from the cache: {seconds:.1f} s, {seconds / median(times):.0f} times as long")
    print(f"  the same bits: {torch.equal(refit.weight.float(), model.head.weight)}")
    print(f"  peak heap of the process, over the fit, the requests and the refit: {peak[0] / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
