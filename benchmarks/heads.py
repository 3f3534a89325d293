"""What a deletion costs a linear head on ResNet-18 features of Fashion-MNIST, beside retraining.

    python -m benchmarks.heads --data FOLDER ridge newton ridge-sequence newton-sequence others

Every time is that of a whole `trainer.unlearn` call, with its writes to disk.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import numpy as np
import torch
from sklearn import neighbors
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.clock import now
from benchmarks.heads_features import ResNetFeatures, parser, resnet_features
from lightning_unlearn import CertifiedRemoval, DescentToDelete, LinearProbe, NaiveBayes, NearestCentroid, Newton, Ridge
from lightning_unlearn.mechanisms.fixed_point import UNIT, unit_rows

TARGET = {"epsilon": 1.0, "delta": 1e-5}


class Remembered(ResNetFeatures):
    """Holds ResNet-18's weights, so that a request pays for them, but lets its ready features through."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs if inputs.ndim == 2 else super().forward(inputs)


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    start = now()
    work(*arguments)
    return now() - start


@contextmanager
def fitted(callback: Any, model: LinearProbe, loader: Any, work: Path) -> Iterator[L.Trainer]:
    """A Trainer that has fitted the probe, in a folder that is deleted afterwards."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    work.mkdir(parents=True, exist_ok=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory(dir=work) as root:
        trainer = L.Trainer(accelerator="cpu", default_root_dir=root, callbacks=[callback], max_epochs=1, **quiet)
        print(f"{callback.name}: fit in {timed(trainer.fit, model, loader):.1f} s", flush=True)
        yield trainer


class Bench:
    """The features, and the order in which their rows are forgotten."""

    def __init__(self, features: dict[str, Any], work: Path, rows: int, width: int) -> None:
        self.features, self.work, self.test = features, work, features["test"][:, :width]
        self.inputs, self.labels = features["train"][:rows, :width], features["train_labels"][:rows]
        self.order = np.random.default_rng(0).permutation(len(self.labels))
        self.model = LinearProbe(Remembered(), width, 10)

    def fitted(self, callback: Any, without: int = 0) -> Any:
        self.model = LinearProbe(self.model.backbone, self.model.num_features, 10)
        rows = Subset(TensorDataset(self.inputs, self.labels), np.sort(self.order[without:]).tolist())
        return fitted(callback, self.model, DataLoader(rows, 1024), self.work)

    def accuracy(self, reference: Any = None) -> float:
        if reference is not None:
            return 100 * reference.score(scaled(self.test), self.features["test_labels"])
        hits = self.model(self.test).argmax(dim=1) == self.features["test_labels"]
        return 100 * float(hits.double().mean())

    def requests(self, trainer: L.Trainer, count: int, size: int = 100) -> tuple[list[float], list[dict[str, Any]]]:
        times, costs = [], []
        for request in self.order[: count * size].reshape(count, size):
            times.append(timed(trainer.unlearn, request))
            costs.append(trainer.callbacks[0].cost | {"accuracy": round(self.accuracy(), 2)})
        return times, costs

    def compare(self, times: list[float], refit: float, reference: Any) -> None:
        seconds, images = median(times), self.features["train_seconds"] * (len(self.labels) - 100) / 60_000
        print(f"  unlearn, 100 rows: {1000 * seconds:.1f} ms (median of {len(times)}; the first {1000 * times[0]:.1f})")
        print(f"  backbone over the retained images: {images:.1f} s, {images / seconds:,.0f} times as long")
        print(f"  scikit-learn's refit: {refit:.3f} s, {refit / seconds:.1f} times as long")
        print(f"  accuracy: {self.accuracy():.2f}, scikit-learn's {self.accuracy(reference):.2f}")

    def ridge(self) -> None:
        with self.fitted(callback := Ridge()) as trainer:
            times, _ = self.requests(trainer, 21)
        rows, labels = scaled(self.inputs).astype(np.float32), self.labels.numpy()  # its faster precision
        keep, reference = np.sort(self.order[2100:]), RidgeClassifier(alpha=callback.weight_decay, copy_X=False)
        self.compare(times, median(timed(lambda: reference.fit(rows[keep], labels[keep])) for _ in range(7)), reference)

    def newton(self) -> None:
        with self.fitted(callback := Newton(**TARGET)) as trainer:
            times, costs = self.requests(trainer, 7)
        print(f"  passes over the features: {[cost['passes'] for cost in costs]}")
        print(f"  accuracy after each request: {[cost['accuracy'] for cost in costs]}")
        rows, labels = scaled(self.inputs), self.labels.numpy()
        # scikit-learn stops on the gradient's largest entry and not on its norm, which favours it.
        reference = LogisticRegression(solver="newton-cg", tol=callback.tolerance, fit_intercept=False, warm_start=True)

        def refit(gone: int) -> None:
            keep = np.sort(self.order[gone:])
            reference.set_params(C=1 / (callback.weight_decay * len(keep))).fit(rows[keep], labels[keep])

        self.compare(times, timed(refit, 700), reference)
        warm = timed(refit, 800)
        print(f"  the same, started from its last weights: {warm:.2f} s, {warm / median(times):.1f} times as long")

    def sequence(self, method: Callable[[], Any], count: int) -> None:
        """Single deletions; then more, in turns with a fresh fit on the same rows, since a machine's speed drifts."""
        with self.fitted(method()) as aged:
            times, first = [timed(aged.unlearn, self.order[:1])], self.accuracy()
            times += [timed(aged.unlearn, [row]) for row in self.order[1:count].tolist()]
            tenths = [round(1000 * median(part)) for part in np.array_split(times, 10)]
            print(f"  {count:,} single deletions, median ms of each tenth: {tenths}")
            print(f"  accuracy after the first: {first:.2f}; after the last: {self.accuracy():.2f}")
            with self.fitted(method(), without=count) as fresh:
                turns: dict[L.Trainer, list[tuple[float, int, float]]] = {aged: [], fresh: []}
                for row in self.order[count : count + 21].tolist():
                    for trainer, found in turns.items():
                        self.model, seconds = trainer.lightning_module, timed(trainer.unlearn, [row])
                        found.append((1000 * seconds, trainer.callbacks[0].cost["passes"], self.accuracy()))
        for name, found in zip(("after them", "after a fresh fit"), turns.values(), strict=True):
            print("  {}: {:.1f} ms, {:.0f} passes, accuracy {:.2f}".format(name, *np.median(found, axis=0)))

    def others(self) -> None:
        for callback, count, size, reference in (
            (NearestCentroid(), 5, 100, neighbors.NearestCentroid()),
            (NaiveBayes(), 5, 100, GaussianNB()),
            (DescentToDelete(**TARGET), 1, 100, None),
            (CertifiedRemoval(**TARGET), 3, 1, None),
        ):
            with self.fitted(callback) as trainer:
                times, costs = self.requests(trainer, count, size)
            print(f"  {size} rows: {1000 * median(times):.0f} ms, accuracy {self.accuracy():.2f}")
            if reference is not None:
                keep = self.order[count * size :]
                reference.fit(scaled(self.inputs[keep]), self.labels[keep])
                print(f"  scikit-learn's accuracy: {self.accuracy(reference):.2f}")
            for name in ("passes", "budget_used", "retrained"):
                if any(cost.get(name) for cost in costs):
                    print(f"  {name}: {[round(cost[name], 2) for cost in costs]}")


def scaled(inputs: torch.Tensor) -> np.ndarray:
    """The rows that the heads see."""
    return (unit_rows(inputs)[0] / UNIT).numpy()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("parts", nargs="+", choices=["ridge", "newton", "ridge-sequence", "newton-sequence", "others"])
    options.add_argument("--rows", type=int, default=60_000, help="training rows to use")
    options.add_argument("--width", type=int, default=512, help="features to use")
    options.add_argument("--deletions", type=int, default=1000, help="in a sequence")
    arguments = options.parse_args()
    bench = Bench(resnet_features(arguments.data, arguments.work), arguments.work, arguments.rows, arguments.width)
    for part in arguments.parts:
        if part.endswith("sequence"):
            bench.sequence(Ridge if part.startswith("ridge") else partial(Newton, **TARGET), arguments.deletions)
        else:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
