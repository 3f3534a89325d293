"""What a request costs apart from its method, at 1.28M and 12.8M rows, beside NumPy's set difference of the same ids.

python -m benchmarks.bookkeeping

It times the whole `unlearn` call of a Retrain that takes one step on a model of two weights.
"""

import argparse
import logging
import tempfile
import time
import tracemalloc
import warnings
from statistics import median

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn import Retrain, UnlearnableModule


class Index(Dataset):
    """Rows that cost nothing. With names, they are in no order, as an export from a database might be."""

    def __init__(self, length, named):
        self.length = length
        if named:
            self.names = [f"user-{number:08d}" for number in np.random.default_rng(0).permutation(length).tolist()]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.ones(1), 0


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(length, named, folder, repeats):
    data = Index(length, named)
    ids = np.array(data.names, "S") if named else np.arange(length)
    requests = iter(np.random.default_rng(1).choice(ids, (repeats + 2, 1000), replace=False))
    method = Retrain(dirpath=folder, ids="names" if named else None)
    trainer = L.Trainer(callbacks=[method], max_steps=1, accelerator="cpu", barebones=True)
    fit = seconds(lambda: trainer.fit(UnlearnableModule(torch.nn.Linear(1, 2, bias=False)), DataLoader(data, 8)))
    request = median(seconds(lambda: trainer.unlearn(next(requests))) for _ in range(repeats))
    tracemalloc.start()
    trainer.unlearn(next(requests))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    plain = seconds(lambda: np.setdiff1d(ids, next(requests)))
    print(
        f"{length:>11,} {'names' if named else 'positions':>10} {fit:>7.2f} {request:>10.2f} {peak / 1e6:>8.0f} "
        f"{plain:>13.2f} {request / plain:>6.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_280_000, 12_800_000])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    print("       rows        ids  fit, s  request, s  peak MB  setdiff1d, s  ratio")
    for length in arguments.rows:
        for named in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                measure(length, named, folder, arguments.repeats)


if __name__ == "__main__":
    main()
