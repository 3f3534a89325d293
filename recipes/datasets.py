"""Real data for the recipes and benchmarks."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import FashionMNIST


def fashion_mnist(folder: str | Path = "data") -> tuple[TensorDataset, TensorDataset]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as training and test sets of 1 × 28 × 28 images in [-1, 1].

    `folder` holds the four idx files, gzipped or not. If it does not, torchvision downloads them into it.
    The scale is a constant, since a mean fitted on the rows would outlive their deletion.
    """
    folder = Path(folder)
    if not any(folder.glob("train-images-idx3-ubyte*")):
        folder = Path(FashionMNIST(folder, download=True).raw_folder)
    return _split(folder, "train"), _split(folder, "t10k")


def wordnet_glosses(folder: str | Path = "/usr/share/wordnet") -> tuple[list[str], torch.Tensor]:
    """The distinct glosses of WordNet's nouns (Princeton University), and the class of each, from 0 to 25.

    The class is the file in which WordNet's lexicographers put the noun, such as animal, food or time. `folder` holds
    `data.noun`; the default is where Debian's `wordnet-base` puts it.
    """
    classes: dict[str, int] = {}  # by gloss, so that no split can put one on both sides
    for line in (Path(folder) / "data.noun").read_text("utf-8").splitlines():
        if not line.startswith(" "):  # the licence is indented
            fields, _, gloss = line.partition(" | ")
            classes.setdefault(gloss.strip(), int(fields.split()[1]) - 3)  # the nouns' files are 3 to 28
    return list(classes), torch.tensor(list(classes.values()))


def _split(folder: Path, name: str) -> TensorDataset:
    images = _idx(folder / f"{name}-images-idx3-ubyte", header=16).reshape(-1, 1, 28, 28)
    labels = _idx(folder / f"{name}-labels-idx1-ubyte", header=8)
    return TensorDataset(images / 127.5 - 1, labels.long())


def _idx(path: Path, header: int) -> torch.Tensor:
    content = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".gz").read_bytes())
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header))
