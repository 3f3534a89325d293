"""The time of one step of `PrivateTraining` inside `Trainer.fit`, beside hand-written Opacus loops.

    python -m benchmarks.private_step --data FOLDER

Every step includes drawing and collating its Poisson batch. The loops take turns, and each figure is a median.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial
from itertools import chain, islice, pairwise, repeat
from pathlib import Path

import lightning as L
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn import PrivateTraining, UnlearnableModule
from lightning_unlearn.mechanisms.noise import GaussianNoise, new_key
from recipes.datasets import fashion_mnist

WARM_UP = 3


def small_cnn():
    """26,010 parameters. Tanh suits clipped gradients better than ReLU does."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def mlp():
    """101,770 parameters."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.Tanh(), nn.Linear(128, 10))


def quiet_trainer(root, *callbacks, **flags):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(
        callbacks=list(callbacks), default_root_dir=root, accelerator="cpu", enable_model_summary=False, **quiet | flags
    )


def parser(description):
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    result.add_argument("--data", type=Path, default=Path("data"), help="folder of Fashion-MNIST")
    return result


class Clock(L.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter())


def ours(network, loader, steps):
    clock, model = Clock(), UnlearnableModule(network, optimizer=partial(torch.optim.SGD, lr=0.1))
    with tempfile.TemporaryDirectory() as root:
        quiet_trainer(root, PrivateTraining(epsilon=1.0, delta=1e-5), clock, max_steps=steps).fit(model, loader)
    return clock.times


def opacus(network, loader, steps, *, secure, mode="hooks"):
    """Opacus's own secure mode needs torchcsprng, so `secure` lends it this library's noise."""
    criterion = nn.CrossEntropyLoss()
    network, optimizer, *rest, loader = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=0.1),
        criterion=criterion,
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    criterion, noise, times = rest[0] if rest else criterion, GaussianNoise(new_key()), []

    def add_noise():
        for parameter in optimizer.params:
            parameter.grad = parameter.summed_grad.view_as(parameter)
        noise.add_([parameter.grad for parameter in optimizer.params], 1.0)

    if secure:
        optimizer.add_noise = add_noise
    for images, labels in islice(chain.from_iterable(repeat(loader)), steps):
        optimizer.zero_grad()
        criterion(network(images), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return times


LOOPS = {
    "PrivateTraining": ours,
    "Opacus, same noise": partial(opacus, secure=True),
    "Opacus, torch's noise": partial(opacus, secure=False),
    "Opacus ghost clipping, same noise": partial(opacus, secure=True, mode="ghost"),
}


def main():
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=25, help="in each turn")
    options.add_argument("--turns", type=int, default=3)
    arguments = options.parse_args()
    train, _ = fashion_mnist(arguments.data)
    print(f"{torch.get_num_threads()} threads; ms a step, and PrivateTraining's time over each")
    for make, batch_size in ((small_cnn, 64), (small_cnn, 256), (mlp, 256)):
        gaps = {name: [] for name in LOOPS}
        for _ in range(arguments.turns):
            for name, loop in LOOPS.items():
                times = loop(make(), DataLoader(train, batch_size), arguments.steps)[WARM_UP:]
                gaps[name] += [after - before for before, after in pairwise(times)]
        medians = {name: 1e3 * statistics.median(values) for name, values in gaps.items()}
        print(f"{make.__name__}, batch {batch_size}")
        for name, median in medians.items():
            print(f"  {name:<36}{median:7.2f}{medians['PrivateTraining'] / median:7.2f}")


if __name__ == "__main__":
    main()
