"""What the callback adds to `fit`, for a small CNN on Fashion-MNIST.

python -m benchmarks.overhead --data FOLDER

Two fits differ by more from run to run than the callback costs, so it also times the callback's own code within a fit.
"""

import argparse
import logging
import tempfile
import time
from functools import wraps
from statistics import median

import lightning as L
from torch.utils.data import DataLoader

from lightning_unlearn import NoisyFinetune
from lightning_unlearn.engine.fitting import Fitting
from lightning_unlearn.engine.stamping import Stamper
from recipes.datasets import fashion_mnist
from recipes.small_cnn import SmallCNN

# Every way in which a fit enters this library: the callback's hooks, the loaders' filters and the checkpoints' stamp.
ENTRIES = {
    NoisyFinetune: [name for name in vars(L.Callback) if name.startswith("on_") or name in ("setup", "teardown")],
    Fitting: ["_open", "_train_loader", "_val_loaders"],
    Stamper: ["saving", "may_remove"],
}


def time_entries(spent):
    def timed(function):
        @wraps(function)
        def call(*args, **kwargs):
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(time.perf_counter() - started)

        return call

    for owner, names in ENTRIES.items():
        for name in names:
            if getattr(owner, name) is not getattr(L.Callback, name, None):
                setattr(owner, name, timed(getattr(owner, name)))


def fit_seconds(train, epochs, callbacks):
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            callbacks=callbacks,
            max_epochs=epochs,
            devices=1,
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        started = time.perf_counter()
        trainer.fit(SmallCNN(), DataLoader(train, 128, shuffle=True))
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="data")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    train, _ = fashion_mnist(arguments.data)
    spent = []
    time_entries(spent)
    fit_seconds(train, 1, [])  # warms the kernels up
    plain, watched, shares = [], [], []
    for _ in range(arguments.repeats):
        plain.append(fit_seconds(train, arguments.epochs, []))
        spent.clear()
        watched.append(fit_seconds(train, arguments.epochs, [NoisyFinetune(epsilon=1.0, delta=1e-5)]))
        shares.append(sum(spent) / (watched[-1] - sum(spent)))
    for name, seconds in (("without the callback", plain), ("with it", watched)):
        print(f"{name}: median {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"ratio of the medians: {median(watched) / median(plain):.3f}")
    print(f"the callback's own time, against the rest of its fit: {median(shares):.2%}")


if __name__ == "__main__":
    main()
