"""Every row method on Fashion-MNIST: its accuracy and the time of a deletion, beside a fine-tuned ResNet-18.

python -m benchmarks.headline --data FOLDER [--methods Ridge SISA] [--seeds 0 1 2]

Run `benchmarks.fine_tuning images` first, with the same --work. Each run is added to --results and is not repeated, so
an interrupted benchmark goes on. Delete the file to start over.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import lightning as L
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

import lightning_unlearn as lu
from benchmarks import fine_tuning, heads, layer_features
from benchmarks.fine_tuning_tasks import Images
from benchmarks.heads_features import parser, resnet_features
from benchmarks.private_step import quiet_trainer, small_cnn
from recipes.datasets import fashion_mnist
from recipes.small_cnn import SmallCNN, accuracy

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
SIZES = (1, 100)
LAYERS, LAST = "several layers", "last layer"
MARKS = {"exact": ("o", "tab:blue"), "certified": ("s", "tab:orange"), "conditional": ("^", "tab:green")}
CNN = partial(SmallCNN, lr=0.015)  # with batches of 64, the best on validation rows for Retrain and for SISA


class Case(NamedTuple):
    method: Callable
    model: str
    batch_size: int = 1024
    epochs: int = 1
    sizes: tuple = SIZES  # a method that trains again whatever the request is timed on one


CASES = {
    "Ridge": Case(lu.Ridge, LAYERS),
    "Newton": Case(partial(lu.Newton, **BUDGET), LAST),
    "NearestCentroid": Case(lu.NearestCentroid, LAYERS),
    "NaiveBayes": Case(lu.NaiveBayes, LAYERS),
    "Retrain": Case(lu.Retrain, "CNN", 64, 5, SIZES[1:]),
    "NoisyFinetune": Case(partial(lu.NoisyFinetune, **BUDGET), "CNN", 64, 5, SIZES[1:]),
    "SISA": Case(partial(lu.SISA, slices=4), "8 CNNs", 64, 5),
    "DescentToDelete": Case(partial(lu.DescentToDelete, **BUDGET), LAST),
    "CertifiedRemoval": Case(partial(lu.CertifiedRemoval, **BUDGET), LAST),
    "Langevin": Case(partial(lu.Langevin, **BUDGET, weight_decay=0.01), LAST, epochs=150),
    "PrivateTraining": Case(partial(lu.PrivateTraining, **BUDGET, max_forget=sum(SIZES)), "tanh CNN", 512, 3),
}


def subject(model, arguments):
    """A new model of that name, with its training and test sets. A head's are the backbone's ready features."""
    if model == LAYERS:
        task = Images(arguments)
        backbone = layer_features.remembered(task)
        kept = layer_features.layer_features(task, backbone, arguments.work / "layer-features-images.pt", True)
        module = lu.LinearProbe(backbone, backbone.num_features, 10)
    elif model == LAST:
        kept, module = resnet_features(arguments.data, arguments.work), lu.LinearProbe(heads.Remembered(), 512, 10)
    else:
        private = partial(lu.UnlearnableModule, optimizer=partial(torch.optim.SGD, lr=0.07))
        networks = {"CNN": CNN, "8 CNNs": partial(lu.ShardedModule, CNN, 8), "tanh CNN": lambda: private(small_cnn())}
        return networks[model](), *fashion_mnist(arguments.data)
    return module, *(TensorDataset(kept[split], kept[f"{split}_labels"]) for split in ("train", "test"))


def measure(name, seed, arguments):
    case = CASES[name]
    L.seed_everything(seed, verbose=False)
    model, train, test = subject(case.model, arguments)
    requests = torch.randperm(len(train))[: sum(case.sizes)].split(case.sizes)
    with tempfile.TemporaryDirectory() as root:
        method = case.method(seed=seed) if name == "SISA" else case.method()
        trainer = quiet_trainer(root, method, max_epochs=case.epochs)
        run = {"fit": heads.timed(trainer.fit, model, DataLoader(train, case.batch_size, shuffle=True))}
        run["seconds"] = [heads.timed(trainer.unlearn, request) for request in requests]
        certificate = trainer.unlearn(requests[-1])  # asked again, it is only read back
    certificate.verify(model)
    return run | {"kind": certificate.kind, "accuracy": accuracy(model, test)}


def summarise(results):
    """A row for each method, with its means over the seeds, from the most accurate down."""
    rows = []
    for name in CASES:
        if runs := list(results.get(name, {}).values()):
            row = {"name": name, "model": CASES[name].model, "kind": runs[0]["kind"]}
            row |= {key: fmean(run[key] for run in runs) for key in ("fit", "accuracy")}
            rows.append(row | {"seconds": [fmean(run["seconds"][place] for run in runs) for place in (0, -1)]})
    return sorted(rows, key=lambda row: -row["accuracy"])


def rounded(value):
    return f"{float(f'{value:.2g}'):,g}"


def print_table(rows, tuned):
    again = f"{rounded(tuned['seconds'])} s"
    print("| Method | Model | Guarantee | Accuracy | `fit` | 1 row | 100 rows |\n|---|---|---|---|---|---|---|")
    print(f"| Fine-tuning again | ResNet-18 | | {tuned['accuracy']:.1f}% | {again} | {again} | {again} |")
    for row in rows:
        times = " | ".join(f"{rounded(seconds)} s" for seconds in (row["fit"], *row["seconds"]))
        print(f"| `{row['name']}` | {row['model']} | {row['kind']} | {row['accuracy']:.1f}% | {times} |")


def plot(rows, tuned, path):
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(tuned["accuracy"], color="black", linewidth=0.8, linestyle="--")
    axes.plot(
        tuned["seconds"], tuned["accuracy"], "*", color="black", markersize=12, label="fine-tuning ResNet-18 again"
    )
    for kind, (marker, colour) in MARKS.items():
        points = [(row["seconds"][-1], row["accuracy"]) for row in rows if row["kind"] == kind]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=kind)
    offsets = {
        "Retrain": (7, -2),
        "NoisyFinetune": (-72, -2),
        "SISA": (7, -8),
        "NearestCentroid": (7, 2),
        "Newton": (7, -4),
        "Ridge": (7, -8),
    }
    for row in rows:
        place, offset = (row["seconds"][-1], row["accuracy"]), offsets.get(row["name"], (7, -6))
        axes.annotate(row["name"], place, offset, textcoords="offset points", fontsize=9)
    axes.set(xscale="log", xlabel="seconds to forget 100 rows", ylabel="test accuracy on Fashion-MNIST, %")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main():
    options = parser(__doc__)
    options.add_argument("--methods", nargs="*", choices=CASES, default=list(CASES))
    options.add_argument("--seeds", type=int, nargs="+", default=[0])
    options.add_argument("--results", type=Path, default=Path("checkpoints/headline.json"))
    arguments = options.parse_args()
    tuned = fine_tuning.results(arguments.work).get("images", {})
    if "seconds" not in tuned:
        raise SystemExit("Run `python -m benchmarks.fine_tuning images` first, with the same --data and --work.")
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for seed in arguments.seeds:
        for name in arguments.methods:
            if str(seed) not in results.setdefault(name, {}):
                results[name][str(seed)] = run = measure(name, seed, arguments)
                arguments.results.write_text(json.dumps(results, indent=1))
                print(f"{name}, seed {seed}: {run}", flush=True)
    rows = summarise(results)
    print_table(rows, tuned)
    plot(rows, tuned, picture := arguments.results.with_suffix(".png"))
    print(f"\nThe plot is {picture}.")


if __name__ == "__main__":
    main()
