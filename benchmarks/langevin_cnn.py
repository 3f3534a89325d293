"""Langevin on a small CNN: what a request costs, and where ordinary retraining to the same accuracy is cheaper.

    python -m benchmarks.langevin_cnn --data FOLDER [--expected 1 10]

Each request is a first one, at ε = 1 and δ = 1e-5. Retraining uses Adam, with neither clip nor noise, and stops once it
matches the unlearned model's test accuracy. Its seconds leave out the evaluations.
"""

import shutil
import tempfile
import time
from itertools import chain, repeat
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

from benchmarks.private_step import parser, quiet_trainer, small_cnn
from lightning_unlearn import Langevin, UnlearnableModule
from recipes.datasets import fashion_mnist

BATCH_SIZE = 512
# For each `expected_forget`: the learning rate, which has to fall as the noise rises, and the requests.
RUNS = {1: (2.0, (1, 2, 10, 100, 1000)), 10: (0.5, (10, 20)), 100: (0.07, (100,)), 1000: (0.01, (1000,))}


@torch.no_grad()
def accuracy(model, test):
    images, labels = test.tensors
    return 100 * (torch.cat([model(part) for part in images.split(500)]).argmax(dim=1) == labels).double().mean().item()


def retraining(rows, test, most_steps):
    """Yield the steps, seconds and test accuracy of ordinary training, at intervals of about a tenth."""
    model = small_cnn()
    optimizer, seconds, due = torch.optim.Adam(model.parameters(), 3e-3), 0.0, 1
    start = time.perf_counter()
    for step, (images, labels) in enumerate(chain.from_iterable(repeat(DataLoader(rows, 128, shuffle=True))), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if step >= due or step == most_steps:
            seconds, due = seconds + time.perf_counter() - start, 1.1 * step
            yield step, seconds, accuracy(model, test)
            start = time.perf_counter()
        if step == most_steps:
            return


def main():
    options = parser(__doc__)
    options.add_argument("--epochs", type=int, default=5)
    options.add_argument("--expected", type=int, nargs="+", choices=RUNS, default=list(RUNS))
    arguments = options.parse_args()
    train, test = fashion_mnist(arguments.data)
    torch.manual_seed(0)
    order, loader = torch.randperm(len(train)), DataLoader(train, BATCH_SIZE)
    curve = list(retraining(Subset(train, order[1000:].tolist()), test, arguments.epochs * len(train) // 128))
    print("Ordinary training: {} steps of 128 rows in {:.1f} s; accuracy {:.2f}".format(*curve[-1]))

    for expected in arguments.expected:
        lr, counts = RUNS[expected]
        with tempfile.TemporaryDirectory() as root:

            def trainer(folder, lr=lr, expected=expected, root=root):
                method = Langevin(epsilon=1.0, delta=1e-5, lr=lr, expected_forget=expected, dirpath=Path(root, folder))
                return quiet_trainer(root, method, max_epochs=arguments.epochs)

            model, start = UnlearnableModule(small_cnn()), time.perf_counter()
            trainer("trained").fit(model, loader)
            seconds = time.perf_counter() - start
            print(f"expected_forget={expected}: trained in {seconds:.1f} s; accuracy {accuracy(model, test):.2f}")
            for count in counts:
                shutil.copytree(Path(root, "trained"), Path(root, str(count)))
                model, start = UnlearnableModule(small_cnn()), time.perf_counter()
                ran = trainer(str(count)).unlearn(order[:count], model=model, train_dataloaders=loader).parameters
                seconds, reached = time.perf_counter() - start, accuracy(model, test)
                step, took, _ = next((point for point in curve if point[2] >= reached), curve[-1])
                print(
                    f"  {count:>4} rows: σ = {ran['noise_multiplier']:.3g}, {ran['steps']} of {ran['train_steps']} "
                    f"steps in {seconds:.2f} s; accuracy {reached:.2f}; retraining {step} steps in {took:.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
