"""Every row method on Fashion-MNIST: its accuracy, and the time to delete 1 row and then 100, beside retraining.

python -m benchmarks.headline --data FOLDER [--methods Ridge SISA] [--seeds 0 1 2]

Each run is added to --results and is not repeated, so an interrupted benchmark goes on. Delete the file to start over.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import lightning as L
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader, TensorDataset

import lightning_unlearn as lu
from benchmarks.heads import Remembered, timed
from benchmarks.heads_features import parser, resnet_features
from benchmarks.private_step import quiet_trainer, small_cnn
from recipes.datasets import fashion_mnist
from recipes.small_cnn import SmallCNN, accuracy

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
SIZES = (1, 100)


def probe():
    return lu.LinearProbe(Remembered(), 512, 10)


def private_cnn():  # Opacus cannot take SmallCNN's BatchNorm
    return lu.UnlearnableModule(small_cnn(), optimizer=partial(torch.optim.SGD, lr=0.07))


# The callback, the model, its name, the batch size and the epochs.
CASES = {
    "Retrain": (lu.Retrain, SmallCNN, "CNN", 128, 3),
    "NoisyFinetune": (partial(lu.NoisyFinetune, **BUDGET), SmallCNN, "CNN", 128, 3),
    "SISA": (partial(lu.SISA, slices=4), partial(lu.ShardedModule, SmallCNN, 8), "8 CNNs", 128, 3),
    "PrivateTraining": (partial(lu.PrivateTraining, **BUDGET, max_forget=sum(SIZES)), private_cnn, "tanh CNN", 512, 3),
    "Ridge": (lu.Ridge, probe, "probe", 1024, 1),
    "NearestCentroid": (lu.NearestCentroid, probe, "probe", 1024, 1),
    "NaiveBayes": (lu.NaiveBayes, probe, "probe", 1024, 1),
    "Newton": (partial(lu.Newton, **BUDGET), probe, "probe", 1024, 1),
    "DescentToDelete": (partial(lu.DescentToDelete, **BUDGET), probe, "probe", 1024, 1),
    "CertifiedRemoval": (partial(lu.CertifiedRemoval, **BUDGET), probe, "probe", 1024, 1),
    "Langevin": (partial(lu.Langevin, **BUDGET, weight_decay=0.01), probe, "probe", 1024, 150),
}


def measure(name, seed, train, test):
    make_method, make_model, _, batch_size, epochs = CASES[name]
    L.seed_everything(seed, verbose=False)
    model, requests = make_model(), torch.randperm(len(train))[: sum(SIZES)].split(SIZES)
    with tempfile.TemporaryDirectory() as root:
        method = make_method(seed=seed) if name == "SISA" else make_method()
        trainer = quiet_trainer(root, method, max_epochs=epochs)
        run = {"fit": timed(trainer.fit, model, DataLoader(train, batch_size, shuffle=True))}
        run["seconds"] = [timed(trainer.unlearn, request) for request in requests]
        certificate = trainer.unlearn(requests[-1])  # asked again, it is only read back
    certificate.verify(model)
    return run | {"kind": certificate.kind, "accuracy": accuracy(model, test)}


def summarise(results, backbone_seconds):
    """A row for each method. A network's baseline is Retrain, and a probe's is the backbone's pass and its own fit."""
    rows = []
    for name in (name for name in CASES if name in results):
        runs, model = list(results[name].values()), CASES[name][2]
        fit = median(run["fit"] for run in runs)
        retrain = [seconds for run in results.get("Retrain", {}).values() for seconds in run["seconds"]]
        baseline = backbone_seconds + fit if model == "probe" else median(retrain or [fit])
        rows.append(
            {"name": name, "model": model, "kind": runs[0]["kind"], "fit": fit, "baseline": baseline}
            | {"accuracy": fmean(run["accuracy"] for run in runs)}
            | {"seconds": [fmean(times) for times in zip(*(run["seconds"] for run in runs), strict=True)]}
        )
    return rows


def rounded(value):
    return f"{float(f'{value:.2g}'):,g}"


def print_table(rows):
    print("| Method | Model | Guarantee | Accuracy | `fit` | 1 row | 100 rows |\n|---|---|---|---|---|---|---|")
    for row in rows:
        times = " | ".join(f"{rounded(s)} s ({rounded(row['baseline'] / s)}×)" for s in row["seconds"])
        print(
            f"| `{row['name']}` | {row['model']} | {row['kind']} | {row['accuracy']:.1f}% | {rounded(row['fit'])} s "
            f"| {times} |"
        )


def plot(rows, path):
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    speed, quality = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    names = [f"{row['name']} ({row['model']})" for row in rows]
    for place, (size, marker) in enumerate(zip(SIZES, "ox", strict=True)):
        speed.plot([row["baseline"] / row["seconds"][place] for row in rows], names, marker, label=str(size))
    speed.axvline(1, color="grey", linewidth=0.8)
    speed.set(xscale="log", xlabel="times faster than retraining from the images")
    speed.legend(title="rows deleted")
    speed.invert_yaxis()
    quality.plot([row["accuracy"] for row in rows], names, "s", color="black")
    quality.set(xlabel="test accuracy, %")
    for axes in (speed, quality):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main():
    options = parser(__doc__)
    options.add_argument("--methods", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options.add_argument("--results", type=Path, default=Path("checkpoints/headline.json"))
    arguments = options.parse_args()
    images, kept = fashion_mnist(arguments.data), resnet_features(arguments.data, arguments.work)
    features = [TensorDataset(kept[split], kept[f"{split}_labels"]) for split in ("train", "test")]
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for seed in arguments.seeds:
        for name in arguments.methods:
            if str(seed) not in results.setdefault(name, {}):
                data = features if CASES[name][2] == "probe" else images
                results[name][str(seed)] = run = measure(name, seed, *data)
                arguments.results.write_text(json.dumps(results, indent=1))
                print(f"{name}, seed {seed}: {run['accuracy']:.1f}%", flush=True)
    rows = summarise(results, kept["train_seconds"])
    print_table(rows)
    plot(rows, picture := arguments.results.with_suffix(".png"))
    print(f"\nThe backbone's pass took {kept['train_seconds']:.0f} s. The plot is {picture}.")


if __name__ == "__main__":
    main()
