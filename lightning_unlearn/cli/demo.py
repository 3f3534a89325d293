"""Train on scikit-learn's bundled digits, forget some rows, and compare with retraining. Nothing is downloaded."""

import json
import logging
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.trainer import Trainer
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.anchored.noisy_finetune import NoisyFinetune
from lightning_unlearn.methods.anchored.retrain import Retrain
from lightning_unlearn.methods.heads.ridge import Ridge
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.modules.unlearnable import UnlearnableModule
from lightning_unlearn.records.certificate import Certificate

TRAIN_ROWS, FORGET_ROWS, EPOCHS = 1400, 140, 30


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--epsilon", type=float, default=1.0, help="the target epsilon (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="a new folder in which to keep the ledgers and certificates")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    """Print the certificate and the table."""
    if arguments.output and arguments.output.exists() and any(arguments.output.glob("*")):
        raise UnlearningError(f"{arguments.output} is not empty. Give a new folder.")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        folder = arguments.output or Path(temporary)
        try:
            noisy = NoisyFinetune(epsilon=arguments.epsilon, delta=1e-5, dirpath=folder / "noisy")
        except ValueError as error:
            raise UnlearningError(str(error)) from error
        original, unlearned, certificate = _compare(noisy, _network(), "network", "unlearned")
        _, retrained, _ = _compare(Retrain(dirpath=folder / "retrain"), _network(), "network", "retrained")
        probe = LinearProbe(nn.Identity(), 64, 10, expansion=256)
        *head, _ = _compare(Ridge(dirpath=folder / "ridge"), probe, "linear head", "unlearned")
    table = [original, unlearned, retrained, *head]
    if arguments.json:
        print(json.dumps({"format_version": 1, "certificate": asdict(certificate), "table": table}, indent=2))
        return 0
    print(f"{certificate}\n\n{'model':<24}{'method':<15}{'guarantee':<11}test accuracy  forgotten rows  seconds")
    for row in table:
        print(
            f"{row['model']:<24}{row['method'] or '':<15}{row['kind'] or '':<11}{row['test_accuracy']:>13.1%}"
            f"{row['forgotten_accuracy']:>16.1%}{row['seconds']:>9.2f}"
        )
    print("\nNoisyFinetune certifies a model that was trained with no preparation, but saves no training.")
    print("Ridge keeps sums during `fit`, and subtracts the forgotten rows from them.")
    return 0


def _network() -> LightningModule:
    seed_everything(0, verbose=False)
    return UnlearnableModule(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))


def _compare(
    method: UnlearningCallback, model: LightningModule, name: str, result: str
) -> tuple[dict[str, Any], dict[str, Any], Certificate]:
    """The table's rows for the model before and after the request, and the certificate."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, targets = torch.tensor(pixels, dtype=torch.float32)[order] / 8 - 1, torch.tensor(labels)[order]
    train = TensorDataset(images[:TRAIN_ROWS], targets[:TRAIN_ROWS])

    def row(state: str, seconds: float, certificate: Certificate | None = None) -> dict[str, Any]:
        with torch.no_grad():
            hits = (model(images).argmax(1) == targets).double()
        scores = {
            "test_accuracy": hits[TRAIN_ROWS:].mean().item(),
            "forgotten_accuracy": hits[:FORGET_ROWS].mean().item(),
        }
        claim = {"method": certificate and certificate.method, "kind": certificate and certificate.kind}
        return {"model": f"{name}, {state}", **claim, **scores, "seconds": seconds}

    trainer = Trainer(callbacks=[method], max_epochs=EPOCHS, accelerator="cpu", barebones=True)
    started = time.perf_counter()
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True))
    before = row("original", time.perf_counter() - started)
    started = time.perf_counter()
    certificate = trainer.unlearn(DataLoader(Subset(train, range(FORGET_ROWS))))
    after = row(result, time.perf_counter() - started, certificate)
    certificate.verify(model)
    return before, after, certificate
