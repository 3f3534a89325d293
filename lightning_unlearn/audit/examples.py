"""Arguments of `audit` for each shipped method, on scikit-learn's bundled digits. Nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_unlearn as lu

TRAIN_ROWS, WIDTH = 600, 256


def digits(rows: int = TRAIN_ROWS) -> dict[str, Any]:
    """A training loader, the other rows as the test set, and a budget in which `network` learns rows by heart."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, targets = torch.tensor(pixels, dtype=torch.float32)[order] / 8 - 1, torch.tensor(labels)[order]
    return {
        "train": DataLoader(TensorDataset(images[:rows], targets[:rows]), batch_size=200, shuffle=True),
        "test": TensorDataset(images[rows:], targets[rows:]),
        "trainer": {"max_epochs": 30, "accelerator": "cpu"},
    }


def network() -> LightningModule:
    """One hidden layer."""
    layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    return lu.UnlearnableModule(layers, optimizer=partial(torch.optim.Adam, lr=0.01))


def ensemble() -> LightningModule:
    """Two such networks, for SISA."""
    return lu.ShardedModule(network, shards=2)


class RandomFeatures(nn.Module):
    """A backbone that never saw any data: random Fourier features."""

    projection: Tensor

    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("projection", 0.3 * torch.randn(64, WIDTH // 2, generator=generator))

    def forward(self, images: Tensor) -> Tensor:
        angles = images @ self.projection
        return torch.cat([angles.cos(), angles.sin()], 1)


def probe() -> LightningModule:
    """A linear head on those features."""
    return lu.LinearProbe(RandomFeatures(), WIDTH, 10)


_BUDGET: dict[str, Any] = {"epsilon": 1.0, "delta": 1e-5}
EXAMPLES: dict[str, tuple[Callable[[], Any], Callable[[], LightningModule]]] = {
    "NoisyFinetune": (lambda: lu.NoisyFinetune(**_BUDGET), network),
    "Retrain": (lambda: lu.Retrain(), network),
    "SISA": (lambda: lu.SISA(slices=2), ensemble),
    "MergedShards": (lambda: lu.MergedShards(shards=2, slices=2), network),
    "Langevin": (lambda: lu.Langevin(**_BUDGET), network),
    "PrivateTraining": (lambda: lu.PrivateTraining(**_BUDGET, max_forget=100), network),
    "Ridge": (lambda: lu.Ridge(), probe),
    "NearestCentroid": (lambda: lu.NearestCentroid(), probe),
    "NaiveBayes": (lambda: lu.NaiveBayes(), probe),
    "Newton": (lambda: lu.Newton(**_BUDGET, weight_decay=1e-3), probe),
    "DescentToDelete": (lambda: lu.DescentToDelete(**_BUDGET, weight_decay=1e-3), probe),
    "CertifiedRemoval": (lambda: lu.CertifiedRemoval(**_BUDGET, noise_scale=0.015), probe),
}


def example(name: str) -> dict[str, Any]:
    """For `audit(**example(name))`."""
    method, model = EXAMPLES[name]
    return {"method": method(), "model": model, **digits(), "title": "scikit-learn's digits"}
