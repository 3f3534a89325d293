"""Langevin on a linear head: the steps that a request takes, beside the published bound and honest retraining.

    python -m benchmarks.langevin_probe --data FOLDER [--task ten] [--rows 1 10]

`pair` is the paper's setting on Fashion-MNIST's pixels: dresses against bags, λ = 1e-6·n, τ = 0.03, δ = 1/n.
`ten` is all classes on ResNet-18 features, at the temperature that makes one row free. Each request is a first one.
Retraining starts at zero, has no noise, and stops within half a point of the unlearned head's test accuracy, which the
noise moves by about that much. Seconds are those of the processor, on one thread. The training is kept in `--work`, so
the benchmark can be run in parts.
"""

import shutil
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.private_step import parser, quiet_trainer
from lightning_unlearn import Langevin, LinearProbe
from lightning_unlearn.accounting import ConvexLangevin
from lightning_unlearn.mechanisms.fixed_point import UNIT
from recipes.datasets import fashion_mnist

CHAIN = ("lr", "strong_convexity", "smoothness", "lipschitz", "train_steps", "num_samples", "num_forgotten")
MOST_PASSES = 300


def pair(arguments):
    def split(rows):
        images, labels = rows.tensors
        chosen = (labels == 3) | (labels == 8)
        return images[chosen].flatten(1), (labels[chosen] == 8).long()

    train, test = map(split, fashion_mnist(arguments.data))
    rows = len(train[0])
    return train, test, 1, 300, {"delta": 1 / rows, "weight_decay": 1e-6 * rows, "temperature": 0.03}


def ten(arguments):
    from benchmarks.heads_features import resnet_features  # needs timm

    kept = resnet_features(arguments.data, arguments.work)
    train, test = ((kept[name], kept[f"{name}_labels"]) for name in ("train", "test"))
    return train, test, 10, 500, {"delta": 1e-5, "weight_decay": 3e-3}


def accuracy(logits, labels):
    guesses = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(dim=1)
    return 100 * (guesses == labels).double().mean().item()


def retraining(train, test, outputs, decay, make_optimizer, goal):
    """The passes after which the test accuracy first reaches `goal`, or `None`; and the best accuracy on the way."""
    weight = torch.zeros(outputs, train[0].shape[1], requires_grad=True)
    optimizer, seen = make_optimizer([weight]), []

    def closure():
        seen.append(accuracy(test[0] @ weight.detach().T, test[1]))
        if seen[-1] >= goal or len(seen) > MOST_PASSES:
            raise StopIteration
        optimizer.zero_grad()
        logits = train[0] @ weight.T
        if outputs == 1:
            loss = F.binary_cross_entropy_with_logits(logits[:, 0], train[1].float())
        else:
            loss = F.cross_entropy(logits, train[1])
        loss = loss + decay * weight.square().sum() / 2
        loss.backward()
        return loss

    try:
        while True:
            optimizer.step(closure)
    except StopIteration:
        return f"{len(seen) - 1}" if seen[-1] >= goal else f">{MOST_PASSES} ({max(seen):.2f})"


def main():
    options = parser(__doc__)
    options.add_argument("--task", choices=["pair", "ten"], default="pair")
    options.add_argument("--work", type=Path, default=Path("checkpoints/heads"), help="folder for features and runs")
    options.add_argument("--rows", type=int, nargs="*", default=[1, 10, 100, 1000], help="the requests' sizes")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    train, test, outputs, steps, settings = {"pair": pair, "ten": ten}[arguments.task](arguments)
    probe = LinearProbe(nn.Identity(), train[0].shape[1], outputs)
    unit_train, unit_test = ((probe.encode(inputs)[0].float() / UNIT, labels) for inputs, labels in (train, test))
    order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))

    trained = arguments.work / f"langevin-{arguments.task}"

    def trainer(folder):
        return quiet_trainer(arguments.work, Langevin(epsilon=1.0, **settings, dirpath=folder), max_steps=steps)

    with tempfile.TemporaryDirectory() as root:
        if not trained.exists():
            trainer(Path(root, "new")).fit(probe, DataLoader(TensorDataset(*train), 1000))
            shutil.move(Path(root, "new"), trained)
            print(f"{len(train[0]):,} rows; {steps} training steps; accuracy {accuracy(probe(test[0]), test[1]):.2f}")
        print("rows  steps  published  ratio  seconds  accuracy  descent  L-BFGS")
        for count in arguments.rows:
            folder = shutil.copytree(trained, Path(root, str(count)))
            probe, start = LinearProbe(nn.Identity(), train[0].shape[1], outputs), time.process_time()
            certificate = trainer(folder).unlearn(order[:count], model=probe)
            seconds, reached = time.process_time() - start, accuracy(probe(test[0]), test[1])

            ran = certificate.parameters
            published = ConvexLangevin(*(ran[name] for name in CHAIN)).published(ran["temperature"])
            needed = published.steps(epsilon=1.0, delta=certificate.delta)
            retained = tuple(part[order[count:]] for part in unit_train)
            passes = [
                retraining(retained, unit_test, outputs, ran["weight_decay"], optimizer, reached - 0.5)
                for optimizer in (
                    lambda weights, lr=ran["lr"]: torch.optim.SGD(weights, lr),
                    lambda weights: torch.optim.LBFGS(weights, line_search_fn="strong_wolfe"),
                )
            ]
            ratio = f"{needed / ran['steps']:.1f}" if ran["steps"] else "-"
            print(
                f"{count:>4}{ran['steps']:>7}{needed:>11}{ratio:>7}{seconds:>9.2f}{reached:>10.2f}", *passes, sep="  "
            )


if __name__ == "__main__":
    main()
