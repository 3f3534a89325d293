"""What `Ridge` chooses from its sums, scored on the test rows of Fashion-MNIST's ResNet-18 features.

    python -m benchmarks.heads_choices --data FOLDER

The rules' constants were set on the last 10,000 training rows, which these heads leave out.
"""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error

from benchmarks.heads import fitted
from benchmarks.heads_features import parser, resnet_features
from lightning_unlearn import LinearProbe, Ridge

GRID = [10 ** (half / 2) for half in range(-7, 3)]
SHIRT = 6  # the hardest class


def rows_of(features: dict[str, Any], which: Tensor | slice) -> tuple[LinearProbe, DataLoader]:
    inputs, labels = features["train"][which], features["train_labels"][which]
    return LinearProbe(nn.Identity(), inputs.shape[1], 10), DataLoader(TensorDataset(inputs, labels), 1024)


def hits(model: LinearProbe, features: dict[str, Any]) -> Tensor:
    return 100.0 * (model(features["test"]).argmax(dim=1) == features["test_labels"])


def automatic(features: dict[str, Any], rows: int, work: Path) -> None:
    model, loader = rows_of(features, slice(rows))
    with fitted(callback := Ridge(weight_decay="auto"), model, loader, work) as trainer:
        chosen, accuracy, grid = trainer.unlearn([0]).parameters["weight_decay"], hits(model, features).mean(), []
        error = multiclass_calibration_error(model.predict_proba(features["test"]), features["test_labels"], 10, 15)
        for row, weight_decay in enumerate(GRID, 1):  # a request solves again, and one row hardly matters
            callback.weight_decay = weight_decay
            trainer.unlearn([row])
            grid.append(hits(model, features).mean())
    print(f"  {rows:,} rows: {accuracy:.2f}% at {chosen:g}; the grid's best {max(grid):.2f}%; calibration {error:.1%}")


def rare(features: dict[str, Any], work: Path) -> None:
    shirts = features["train_labels"][:50_000] == SHIRT
    which = (~shirts | (shirts.cumsum(0) <= (~shirts).sum() // 49)).nonzero()[:, 0]
    for name, class_weight, most in (("unweighted", None, 100), ("own", "balanced", 100), ("pooled", "balanced", 0)):
        model, loader = rows_of(features, which)
        with (
            patch("lightning_unlearn.methods.heads.least_squares._OWN_CLASSES", most),
            fitted(Ridge(class_weight=class_weight), model, loader, work),
        ):
            found = hits(model, features)
        recall = found[features["test_labels"] == SHIRT].mean()
        print(f"  2% shirts, {name}: recall {recall:.1f}%, accuracy {found.mean():.2f}%")


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    kept = resnet_features(arguments.data, arguments.work)
    for count in (50_000, 1_000):
        automatic(kept, count, arguments.work)
    rare(kept, arguments.work)
