"""Heads on `LayerFeatures` beside a fine-tuned network: their accuracy, and the time to forget 100 rows.

    python -m benchmarks.layer_features images --data FOLDER features grid ridge auto refit newton
    python -m benchmarks.layer_features glosses features grid ridge auto refit

Run benchmarks.fine_tuning first, with the same --work. The features are computed once and kept there, with the time
that they took, and the results go to layer-features.json. A request's time is that of the whole `trainer.unlearn` call.
"""

import json
import re
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import fine_tuning
from benchmarks.clock import now
from benchmarks.fine_tuning_tasks import TASKS, parser
from benchmarks.heads import TARGET, fitted, scaled, timed
from lightning_unlearn import LayerFeatures, LinearProbe, Newton, Ridge

GRID = [10 ** (half / 2) for half in range(-7, 3)]


class Remembered(LayerFeatures):
    """Holds the backbone's weights, so that a request pays for their check, but lets ready features through."""

    def forward(self, inputs: Any) -> Tensor:
        return inputs if isinstance(inputs, Tensor) and inputs.ndim == 2 else super().forward(inputs)


def remembered(task: Any, **options: Any) -> Remembered:
    """`LayerFeatures` on the task's backbone, at its defaults but for `options`."""
    return Remembered(task.backbone(), example=task.inputs(torch.arange(1)), **options)


@torch.no_grad()
def layer_features(task: Any, backbone: LayerFeatures, path: Path, bfloat16: bool) -> dict[str, Any]:
    """The features and labels of `train` and `test`, and the seconds of each pass. `path` keeps them."""
    if not path.exists():
        kept = {"threads": torch.get_num_threads(), "bfloat16": bfloat16, "settings": backbone.extra_repr()}
        for name in ("train", "test"):
            rows, start = task.splits[name], now()
            kept[name], kept[f"{name}_labels"] = torch.empty(len(rows), backbone.num_features), task.labels[rows]
            with torch.autocast("cpu", enabled=bfloat16):
                for batch in task.batches(rows):
                    kept[name][torch.searchsorted(rows, batch)] = backbone(task.inputs(batch))
            kept[f"{name}_seconds"] = now() - start
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(kept, path)
    kept = torch.load(path, weights_only=True, mmap=True)
    if kept["settings"] != backbone.extra_repr():
        raise SystemExit(f"{path} holds other features, with {kept['settings']}. Delete it.")
    return kept


class Bench:
    """One task's features. Each part returns its figures."""

    weight_decay = 0.01

    def __init__(self, name: str, task: Any, work: Path, options: dict[str, Any], bfloat16: bool) -> None:
        self.work, self.classes, self.backbone = work, task.num_classes, remembered(task, **options)
        self.label = "-".join([name, *re.findall(r"[\w.]+", json.dumps(options))])
        self.kept = layer_features(task, self.backbone, work / f"layer-features-{self.label}.pt", bfloat16)
        self.inputs, self.labels = self.kept["train"], self.kept["train_labels"]
        self.order = np.random.default_rng(0).permutation(len(self.labels))
        self.baseline = fine_tuning.results(work).get(name, {})

    def features(self) -> dict[str, Any]:
        found = {name: self.kept[name] for name in ("settings", "bfloat16", "threads", "train_seconds")}
        return {"width": self.backbone.num_features} | found

    def grid(self) -> dict[str, Any]:
        """The test accuracy of `Ridge`'s system at each `weight_decay`: what "auto" is held against."""
        gram, right = 0, 0
        for inputs, labels in zip(self.inputs.split(4096), self.labels.split(4096), strict=True):
            rows = torch.from_numpy(scaled(inputs))
            gram, right = gram + rows.T @ rows, right + rows.T @ (2 * F.one_hot(labels, self.classes) - 1).double()
        test, penalised = torch.from_numpy(scaled(self.kept["test"])), F.pad(torch.ones(len(gram) - 1), (0, 1)).diag()
        heads = {value: torch.cholesky_solve(right, torch.linalg.cholesky(gram + value * penalised)) for value in GRID}
        return {f"{value:.2g}": self.accuracy(test @ head) for value, head in heads.items()}

    def ridge(self) -> dict[str, Any]:
        return self.requests(Ridge(weight_decay=self.weight_decay), 7)

    def auto(self) -> dict[str, Any]:
        return self.requests(Ridge(weight_decay="auto"), 7)

    def newton(self) -> dict[str, Any]:
        return self.requests(Newton(**TARGET), 3)

    def refit(self) -> dict[str, Any]:
        """scikit-learn's refit from the features, in its faster precision and without the time to select the rows."""
        keep = torch.from_numpy(np.sort(self.order[100:]))
        rows = np.concatenate([scaled(self.inputs[part]).astype(np.float32) for part in keep.split(4096)])
        reference = RidgeClassifier(alpha=self.weight_decay, copy_X=False)
        seconds = median(timed(reference.fit, rows.copy(), self.labels[keep].numpy()) for _ in range(3))
        scores = reference.decision_function(scaled(self.kept["test"]))
        return {"seconds": seconds, "accuracy": self.accuracy(torch.from_numpy(scores))}

    def requests(self, callback: Any, count: int) -> dict[str, Any]:
        model = LinearProbe(self.backbone, self.backbone.num_features, self.classes)
        with fitted(callback, model, DataLoader(TensorDataset(self.inputs, self.labels), 1024), self.work) as trainer:
            before = self.accuracy(model(self.kept["test"]))
            times = [timed(trainer.unlearn, request) for request in self.order[: 100 * count].reshape(count, 100)]
        found = {"seconds": median(times), "first": times[0], "accuracy": before}
        found |= {"accuracy_after": self.accuracy(model(self.kept["test"])), "threads": torch.get_num_threads()}
        if "seconds" in self.baseline:
            found["points_below_fine_tuning"] = round(self.baseline["accuracy"] - before, 2)
            found["times_faster_than_fine_tuning"] = round(self.baseline["seconds"] / median(times))
        return found

    def accuracy(self, scores: Tensor) -> float:
        return round(100 * float((scores.argmax(dim=1) == self.kept["test_labels"]).double().mean()), 2)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("parts", nargs="+", choices=["features", "grid", "ridge", "auto", "refit", "newton"])
    options.add_argument("--options", type=json.loads, default={}, help='for LayerFeatures: {"max_features": 2048}')
    options.add_argument("--weight-decay", type=float, default=Bench.weight_decay, help="for ridge and refit")
    arguments = options.parse_args()
    task = TASKS[arguments.task](arguments)
    bench = Bench(arguments.task, task, arguments.work, arguments.options, not arguments.float32)
    bench.weight_decay, path = arguments.weight_decay, arguments.work / "layer-features.json"
    for part in arguments.parts:
        found = getattr(bench, part)()
        print(part, found, flush=True)
        results = json.loads(path.read_text()) if path.exists() else {}
        results.setdefault(bench.label, {})[part] = found
        path.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
