"""SISA beside Retrain of one model, on Fashion-MNIST with a small CNN, in one process.

python -m benchmarks.sisa --data FOLDER [single] [shards] [sizes] [--width 8]

Each part times its own Retrain. The results gather in --results, and are plotted beside it.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import fmean

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import SISA, Retrain, ShardedModule
from lightning_unlearn.accounting.sharding import expected_cost
from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.data.shards import place
from recipes.datasets import fashion_mnist

SHARDS, SLICES = 8, 4
REPEATS = {1: 8, 3: 6, 10: 3, 30: 2, 100: 2, 300: 2}  # by request size: the cost of a small request varies most


class SmallCNN(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.lr = lr
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in ((1, width), (width, 2 * width))
        ]
        self.layers = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2 * width * 7 * 7, 10))
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr, fused=True)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Side:
    """A fitted model, whose requests are timed from the call to the certificate."""

    def __init__(self, arguments, data, shards=None, seed=0):
        folder = tempfile.mkdtemp(dir=arguments.scratch)
        member = partial(SmallCNN, arguments.width, arguments.lr if shards is None else arguments.member_lr)
        self.model = member() if shards is None else ShardedModule(member, shards)
        self.method = Retrain(dirpath=folder) if shards is None else SISA(slices=SLICES, seed=seed, dirpath=folder)
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        self.trainer = L.Trainer(max_epochs=arguments.epochs, devices=1, callbacks=[self.method], **off)
        train, self.test = data
        self.left = np.random.default_rng(seed).permutation(len(train))
        self.places = np.stack(place(as_ids(np.arange(len(train))), shards or 1, SLICES, seed), 1)
        started = time.perf_counter()
        self.trainer.fit(self.model, DataLoader(train, 128, shuffle=True))
        self.fit_seconds = time.perf_counter() - started

    def forget(self, count=1, cell=None):
        """Seconds to forget random rows, from one shard and slice if `cell` names them."""
        rows = (self.left if cell is None else self.left[(self.places[self.left] == cell).all(1)])[:count]
        self.left = self.left[~np.isin(self.left, rows)]
        started = time.perf_counter()
        self.trainer.unlearn(rows.tolist())
        return time.perf_counter() - started

    @torch.no_grad()
    def accuracy(self):
        self.model.eval()
        hits = sum(
            (self.model(images).argmax(1) == labels).sum().item() for images, labels in DataLoader(self.test, 250)
        )
        self.model.train()
        return 100 * hits / len(self.test)


def single(arguments, data, baseline):
    """Three seeds, in turns with Retrain. Each loses a row from every shard, two from each slice position."""
    result = {name: [] for name in ("retrain_seconds", "retrain_accuracy", "fit_seconds", "seconds", "accuracy")}
    for seed in range(3):
        result["retrain_seconds"].append(baseline.forget())
        result["retrain_accuracy"].append(baseline.accuracy())
        side = Side(arguments, data, SHARDS, seed)
        result["fit_seconds"].append(side.fit_seconds)
        result["seconds"] += [side.forget(cell=(shard, shard % SLICES)) for shard in range(SHARDS)]
        result["accuracy"].append(side.accuracy())
    retrain, seconds = fmean(result["retrain_seconds"]), fmean(result["seconds"])
    by_slice = ", ".join(f"{fmean(result['seconds'][start::SLICES]):.2f}" for start in range(SLICES))
    print(f"Retrain: {retrain:.1f} s, accuracy {fmean(result['retrain_accuracy']):.2f}")
    print(f"SISA: fit {fmean(result['fit_seconds']):.1f} s, accuracy {fmean(result['accuracy']):.2f}")
    print(f"one deletion: {seconds:.2f} s ({by_slice} by slice), {retrain / seconds:.1f} times faster")
    return result


def shards(arguments, data, baseline):
    """One deletion from each slice position, for each number of shards."""
    retrain, points = baseline.forget(), []
    for count in (1, 2, 4, 8, 16, 32):
        side = Side(arguments, data, count)
        seconds = fmean(side.forget(cell=(number % count, number)) for number in range(SLICES))
        points.append(point(count, seconds / retrain, expected_cost(count, SLICES), side))
    return {"points": points, "retrain_seconds": retrain, "retrain_accuracy": baseline.accuracy()}


def sizes(arguments, data, baseline):
    """Requests for rows picked at random, one after another."""
    retrain, side, points = baseline.forget(), Side(arguments, data, SHARDS), []
    for size, repeats in REPEATS.items():
        seconds = fmean(side.forget(size) for _ in range(repeats))
        points.append(point(size, seconds / retrain, expected_cost(SHARDS, SLICES, size), side))
    return {"points": points, "retrain_seconds": retrain, "retrain_accuracy": baseline.accuracy()}


def point(at, cost, expected, side):
    result = {"at": at, "cost": cost, "accuracy": side.accuracy()}
    print(f"{at:4}: {cost:.3f} of Retrain's time (formula {expected:.3f}), accuracy {result['accuracy']:.2f}")
    return result


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.6), layout="constrained")
    columns = {
        "shards": ("Shards (one row forgotten)", lambda count: expected_cost(count, SLICES)),
        "sizes": (f"Rows in a request ({SHARDS} shards)", lambda size: expected_cost(SHARDS, SLICES, size)),
    }
    axes = figure.subplots(2, 2, sharex="col", sharey="row")
    for (top, bottom), (name, (label, formula)) in zip(axes.T, columns.items(), strict=True):
        at, cost, accuracy = ([point[key] for point in results[name]["points"]] for key in ("at", "cost", "accuracy"))
        grid = range(1, at[-1] + 1)
        top.loglog(grid, list(map(formula, grid)), color="C1", label="Formula")
        top.plot(at, cost, "o", color="C0", label="SISA, measured")
        top.axhline(1, color="gray", linestyle="--", label="Retrain")
        top.set_yticks(ticks := [0.02, 0.05, 0.1, 0.2, 0.5, 1], map(str, ticks))
        bottom.plot(at, accuracy, "o-", color="C0")
        bottom.axhline(results[name]["retrain_accuracy"], color="gray", linestyle="--")
        bottom.set_xticks(at, map(str, at))
        bottom.set_xlabel(label)
    for each in axes.flat:
        each.minorticks_off()
        each.grid(alpha=0.25)
    axes[0, 0].set_ylabel("Wall time, as a share of Retrain's")
    axes[1, 0].set_ylabel("Test accuracy (%)")
    axes[0, 1].legend(loc="lower right")
    figure.suptitle(f"SISA with {SLICES} slices on Fashion-MNIST")
    figure.savefig(path, dpi=100)


def main():
    parts = {part.__name__: part for part in (single, shards, sizes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--data", default="data", help="the folder of Fashion-MNIST's files")
    parser.add_argument("--results", type=Path, default="checkpoints/sisa.json")
    parser.add_argument("--width", type=int, default=8, help="the channels of the first layer")
    parser.add_argument("--lr", type=float, default=0.015, help="the single model's peak learning rate")
    parser.add_argument("--member-lr", type=float, default=0.015, help="a member's")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rows", type=int, help="use only this many, for a quick look")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning[.]")
    data = [Subset(split, range(len(split))[: arguments.rows]) for split in fashion_mnist(arguments.data)]
    L.seed_everything(0, verbose=False)

    stored = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    results = stored.setdefault(f"width {arguments.width}", {})
    with tempfile.TemporaryDirectory() as arguments.scratch:
        baseline = Side(arguments, data)
        print(f"{sum(p.numel() for p in baseline.model.parameters()):,} parameters, {torch.get_num_threads()} threads")
        for name in arguments.parts or parts:
            results[name] = parts[name](arguments, data, baseline)
            arguments.results.parent.mkdir(parents=True, exist_ok=True)
            arguments.results.write_text(json.dumps(stored, indent=1))
    if {"shards", "sizes"} <= results.keys():
        plot(results, arguments.results.with_suffix(".png"))
        print(f"plot: {arguments.results.with_suffix('.png')}")


if __name__ == "__main__":
    main()
