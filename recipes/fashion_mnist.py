"""Train a small CNN on Fashion-MNIST, forget a tenth of its rows with NoisyFinetune, and compare with Retrain.

python -m recipes.fashion_mnist [--data FOLDER] [--devices 2]

The control runs the same noisy steps and recovery on a model that was never trained. It ends as well as the unlearned
one, which is why NoisyFinetune saves no training.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from torch.utils.data import DataLoader, Subset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file, as torchrun runs it

from lightning_unlearn import NoisyFinetune, Retrain
from recipes.datasets import fashion_mnist
from recipes.small_cnn import SmallCNN, accuracy

BATCH = 128  # over all processes


def compare(arguments, train, test, seed):
    """One seed's figures for each model, and the certificate."""
    L.seed_everything(seed, verbose=False)
    forget = Subset(train, torch.randperm(len(train))[: len(train) // 10].tolist())
    loader = DataLoader(train, BATCH // arguments.devices, shuffle=True)
    budget = {"epsilon": arguments.epsilon, "delta": 1e-5}
    figures = {}

    def trainer_with(method):
        return L.Trainer(
            callbacks=[method],
            max_epochs=arguments.epochs,
            devices=arguments.devices,
            default_root_dir=arguments.output,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=sys.stdout.isatty(),
        )

    def measure(name, model, work):
        started = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - started
        model.cpu()
        figures[name] = {"test": accuracy(model, test), "forgotten": accuracy(model, forget), "seconds": seconds}
        return result

    model, method = SmallCNN(), NoisyFinetune(**budget, anchor="fresh")  # as the two below start
    trainer = trainer_with(method)
    measure("original", model, lambda: trainer.fit(model, loader))
    certificate = measure("NoisyFinetune", model, lambda: trainer.unlearn(DataLoader(forget)))
    certificate.verify(model)

    # Neither of these needs the trained weights, so each adopts a new model.
    def from_scratch(name, other):
        new = SmallCNN()
        measure(name, new, lambda: trainer_with(other).unlearn(forget, model=new, train_dataloaders=loader))

    from_scratch("Retrain", Retrain(dirpath=f"{method.dirpath}-retrain"))
    from_scratch("control", NoisyFinetune(**budget, dirpath=f"{method.dirpath}-control"))
    return figures, certificate, trainer.is_global_zero


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="data", help="a folder of the idx files, or one to download them into")
    parser.add_argument("--output", type=Path, default=Path(), help="the lineages go under checkpoints/ here")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="use only the first rows, for a quick look")
    parser.add_argument("--json", action="store_true", help="print each seed's figures as JSON")
    arguments = parser.parse_args(argv)
    train, test = (Subset(data, range(len(data))[: arguments.rows]) for data in fashion_mnist(arguments.data))

    runs = []
    for seed in range(arguments.seeds):
        figures, certificate, prints = compare(arguments, train, test, seed)
        runs.append(figures)
    if prints and arguments.json:
        print(json.dumps(runs))
    elif prints:
        print(f"{certificate}\n\n{'model':<16}{'test':>7}{'forgotten':>11}{'seconds':>9}   test, by seed")
        for name in runs[0]:
            mean = {key: fmean(run[name][key] for run in runs) for key in runs[0][name]}
            each = ", ".join(f"{run[name]['test']:.2f}" for run in runs)
            print(f"{name:<16}{mean['test']:>7.2f}{mean['forgotten']:>11.2f}{mean['seconds']:>9.1f}   {each}")


if __name__ == "__main__":
    main()
