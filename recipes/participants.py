"""A study in which each participant has one file of several rows, and may withdraw.

    python -m recipes.participants data/study

writes a stand-in to try it on: the handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998), dealt
out to 120 made-up ids. A file is `ID.csv`, and each of its lines is a label and 64 measurements from 0 to 16.
"""

import argparse
import zlib
from pathlib import Path

import lightning as L
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import UnlearnableModule, UnlearningError

FEATURES, CLASSES, PARTICIPANTS = 64, 10, 120


class Visits(TensorDataset):
    """The rows of some participants' files. `participant[i]` says whose row i is."""

    def __init__(self, files: list[Path]) -> None:
        tables = [_read(file) for file in files]
        rows = torch.from_numpy(np.concatenate(tables))
        super().__init__(rows[:, 1:] / 8 - 1, rows[:, 0].long())  # a constant scale, fitted on nobody
        self.participant = [file.stem for file, table in zip(files, tables, strict=True) for _ in table]


class Study(L.LightningDataModule):
    """Holds out one participant in five, by a hash of the id, so that nobody changes sides when another leaves.

    Args:
        root: The folder of the participants' files.
        batch_size: On each device.
    """

    def __init__(self, root: str = "data/study", batch_size: int = 32) -> None:
        super().__init__()
        self.root, self.batch_size = Path(root), batch_size

    def setup(self, stage: str) -> None:
        files = sorted(self.root.glob("*.csv"))
        train, val = [file for file in files if not held_out(file.stem)], [f for f in files if held_out(f.stem)]
        if not train or not val:
            raise UnlearningError(
                f"{self.root} has {len(files)} participants' files, too few to train and validate on. To try the "
                f"example, run `python -m recipes.participants {self.root}`."
            )
        self.train_set, self.val_set = Visits(train), Visits(val)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size)


class Member(UnlearnableModule):
    """One shard's network.

    Args:
        width: Of the hidden layer.
        lr: Adam's.
    """

    def __init__(self, width: int = 128, lr: float = 0.01) -> None:
        super().__init__(nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, CLASSES)))
        self.lr = lr

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def held_out(participant: str) -> bool:
    """Whether this participant's rows validate, and are never trained on."""
    return zlib.crc32(participant.encode()) % 5 == 0


def write_study(folder: Path) -> None:
    """Write the stand-in into a new folder."""
    pixels, labels = load_digits(return_X_y=True)
    owners = np.random.default_rng(0).integers(PARTICIPANTS, size=len(labels))
    folder.mkdir(parents=True)
    for owner in np.unique(owners):
        np.savetxt(folder / f"P{owner:03d}.csv", np.column_stack([labels, pixels])[owners == owner], "%d", ",")


def _read(file: Path) -> np.ndarray:
    try:
        return np.loadtxt(file, np.float32, delimiter=",", ndmin=2, usecols=range(1 + FEATURES))
    except ValueError as error:
        raise UnlearningError(f"{file} is not lines of a label and {FEATURES} numbers: {error}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    if (target := parser.parse_args().folder).exists():
        parser.error(f"{target} exists already")
    write_study(target)
