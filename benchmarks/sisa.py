"""SISA beside Retrain of one model, on Fashion-MNIST with a small CNN, in one process.

python -m benchmarks.sisa --data FOLDER [tune] [single] [shards] [sizes]

Each side's batch size and rate are chosen first, on rows held out of the training set. `tune` stops there.
Every measurement is saved in --results at once, and is not made again. The plot is drawn beside that file.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import SISA, Retrain, ShardedModule
from lightning_unlearn.accounting.sharding import expected_cost
from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.methods.sharded.placement import place
from recipes.datasets import fashion_mnist
from recipes.small_cnn import SmallCNN, accuracy

SHARDS, SLICES = 8, 4
SIDES = {"Retrain": None, "SISA": SHARDS}
BATCH_SIZE, RATE = 64, 0.015
CANDIDATES = ((BATCH_SIZE, RATE), (128, RATE), (BATCH_SIZE, 0.005))
SEEDS = (0, 1, 2)
OTHER_SHARDS = (4, 16, 32)
REPEATS = {5: 2, 30: 1, 300: 1}  # by request size: the cost of a small request varies most
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Side:
    """A model whose requests are timed from the call to the certificate: SISA's, or without `shards`, Retrain's."""

    def __init__(self, arguments, data, shards=None, seed=0, setting=None):
        L.seed_everything(seed, verbose=False)
        batch_size, lr = setting or arguments.chosen["SISA" if shards else "Retrain"]
        folder, member = tempfile.mkdtemp(dir=arguments.scratch), partial(SmallCNN, arguments.width, lr)
        self.model = ShardedModule(member, shards) if shards else member()
        method = SISA(slices=SLICES, seed=seed, dirpath=folder) if shards else Retrain(dirpath=folder)
        self.trainer = L.Trainer(max_epochs=arguments.epochs, devices=1, callbacks=[method], **QUIET)
        train, self.test = data
        self.loader = DataLoader(train, batch_size, shuffle=True)
        self.left = np.random.default_rng(seed).permutation(len(train))
        self.places = np.stack(place(as_ids(np.arange(len(train))), shards or 1, SLICES, seed), 1)
        if shards:  # Retrain discards the weights, so it can as well adopt an untrained model
            self.trainer.fit(self.model, self.loader)

    def forget(self, count=1, cell=None):
        """Seconds to forget random rows, from one shard and slice if `cell` names them."""
        rows = (self.left if cell is None else self.left[(self.places[self.left] == cell).all(1)])[:count]
        self.left = self.left[~np.isin(self.left, rows)]
        started = time.perf_counter()
        self.trainer.unlearn(rows.tolist(), model=self.model, train_dataloaders=self.loader)
        return time.perf_counter() - started

    def result(self, seconds):
        return {"seconds": seconds, "accuracy": accuracy(self.model, self.test)}


def trial(arguments, data, shards, setting):
    """The accuracies of one setting, trained without a random sixth of the training rows."""
    order = np.random.default_rng(0).permutation(len(data[0])).tolist()
    validation, train = Subset(data[0], order[: len(order) // 6]), Subset(data[0], order[len(order) // 6 :])
    side = Side(arguments, (train, None), shards, setting=setting)
    if not shards:
        side.trainer.fit(side.model, side.loader)
    return {"validation": accuracy(side.model, validation), "test": accuracy(side.model, data[1])}


def choose(arguments, data, results, save):
    """For each side, the batch size and rate with the best validation accuracy."""
    chosen, candidates = {}, CANDIDATES
    if arguments.batch_size or arguments.lr:
        candidates = list(product(arguments.batch_size or [BATCH_SIZE], arguments.lr or [RATE]))
    for name, shards in SIDES.items():
        trials = {}
        for setting in candidates:
            label = "{}, batch size {}, rate {}".format(name, *setting)
            if label not in results:
                results[label] = trial(arguments, data, shards, setting)
                save()
            trials[setting] = results[label]
            print(f"{label}: {trials[setting]['validation']:.2f}% on validation", flush=True)
        chosen[name] = best = max((scores["validation"], setting) for setting, scores in trials.items())[1]
        print(f"{name} takes {best}, which scores {trials[best]['test']:.2f}% on the test set")
    return chosen


def measurements(arguments, data):
    """For each part, the functions that make its measurements, by name."""

    def retrain(seed):
        side = Side(arguments, data, seed=seed)
        return side.result([side.forget()])

    def one_row(shards, seed, requests):
        """Equally many rows from each slice position, so that the mean is that of a row picked at random."""
        side = Side(arguments, data, shards, seed)
        return side.result([side.forget(cell=(number % shards, number % SLICES)) for number in range(requests)])

    ensemble = cache(lambda: Side(arguments, data, SHARDS))

    def many_rows(size):
        return ensemble().result([ensemble().forget(size) for _ in range(REPEATS[size])])

    single = {}
    for seed in SEEDS:  # in turns, so that a drift in the machine's speed hits both
        single |= {f"retrain {seed}": partial(retrain, seed), f"single {seed}": partial(one_row, SHARDS, seed, SHARDS)}
    return {
        "tune": {},
        "single": single,
        "shards": {f"shards {count}": partial(one_row, count, 0, SLICES) for count in OTHER_SHARDS},
        "sizes": {f"sizes {size}": partial(many_rows, size) for size in REPEATS},
    }


def mean(results, names):
    """Seconds a request, and accuracy."""
    return fmean(fmean(results[name]["seconds"]) for name in names), fmean(results[name]["accuracy"] for name in names)


def report(results, path):
    from matplotlib.figure import Figure

    retrain, single = (mean(results, [n for n in results if n.startswith(side)]) for side in ("retrain", "single"))
    print(f"Retrain: {retrain[0]:.1f} s, accuracy {retrain[1]:.2f}")
    print(f"SISA: {single[0]:.2f} s, accuracy {single[1]:.2f}, {retrain[0] / single[0]:.1f} times faster")
    columns = {
        "shards": ("Shards (one row forgotten)", SHARDS, OTHER_SHARDS, lambda count: expected_cost(count, SLICES)),
        "sizes": (f"Rows in a request ({SHARDS} shards)", 1, REPEATS, lambda size: expected_cost(SHARDS, SLICES, size)),
    }
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    axes = figure.subplots(2, 2, sharex="col", sharey="row")
    for (top, bottom), (part, (label, common, others, formula)) in zip(axes.T, columns.items(), strict=True):
        points = {at: mean(results, [name]) for at in others if (name := f"{part} {at}") in results}
        points = dict(sorted((points | {common: single}).items()))
        for at, (seconds, right) in points.items():
            print(f"{part} {at:3}: {seconds / retrain[0]:.3f} of Retrain (formula {formula(at):.3f}), {right:.2f}%")
        grid = range(min(points), max(points) + 1)
        top.loglog(grid, list(map(formula, grid)), color="C1", label="Formula")
        top.plot(list(points), [seconds / retrain[0] for seconds, _ in points.values()], "o", label="SISA, measured")
        top.axhline(1, color="gray", linestyle="--", label="Retrain")
        top.set_yticks(ticks := [0.02, 0.05, 0.1, 0.2, 0.5, 1], map(str, ticks))
        bottom.plot(list(points), [right for _, right in points.values()], "o-")
        bottom.axhline(retrain[1], color="gray", linestyle="--")
        bottom.set_xticks(list(points), map(str, points))
        bottom.set_xlabel(label)
    for each in axes.flat:
        each.minorticks_off()
        each.grid(alpha=0.25)
    axes[0, 0].set_ylabel("Wall time, as a share of Retrain's")
    axes[1, 0].set_ylabel("Test accuracy (%)")
    axes[0, 1].legend(loc="lower right")
    figure.suptitle(f"SISA with {SLICES} slices on Fashion-MNIST")
    figure.savefig(path, dpi=100)
    print(f"plot: {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="tune, single, shards or sizes; by default all")
    parser.add_argument("--data", default="data", help="the folder of Fashion-MNIST's files")
    parser.add_argument("--results", type=Path, default="checkpoints/sisa.json", help="delete it to measure again")
    parser.add_argument("--width", type=int, default=8, help="the channels of the first layer")
    parser.add_argument("--lr", type=float, nargs="+", help="peak learning rates to choose among")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, nargs="+", help="sizes to choose among")
    parser.add_argument("--rows", type=int, help="use only this many, for a quick look")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning[.]")
    warnings.filterwarnings("ignore", "`anchor=.fresh.`")
    data = [Subset(split, range(len(split))[: arguments.rows]) for split in fashion_mnist(arguments.data)]
    parts = measurements(arguments, data)
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")

    settings = ", ".join(f"{name} {vars(arguments)[name]}" for name in ("width", "epochs", "rows"))
    stored = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    print(f"{settings}, {torch.get_num_threads()} threads")

    def save():
        arguments.results.write_text(json.dumps(stored, indent=1))

    with tempfile.TemporaryDirectory() as arguments.scratch:
        arguments.chosen = choose(arguments, data, stored.setdefault(settings, {}), save)
        results = stored.setdefault(f"{settings}, {arguments.chosen}", {})
        for shards in (None, 1):  # neither side pays for torch's first calls
            Side(arguments, [Subset(data[0], range(256)), None], shards).forget()
        for part in arguments.parts or parts:
            for name in [name for name in parts[part] if name not in results]:
                results[name] = parts[part][name]()
                save()
                print("{}: {:.2f} s a request, accuracy {:.2f}".format(name, *mean(results, [name])), flush=True)
    if "single 0" in results:
        report(results, arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
