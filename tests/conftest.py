import gc
import logging
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import registry

from lightning_unlearn.engine.randomness import SeedWatch

torch.set_num_threads(1)  # tests fork, which OpenMP's threads do not survive
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
registry.entry_points = cache(registry.entry_points)  # each new Trainer would read every package's metadata


def pytest_collection_finish():
    """Lightning collects garbage after every run, which would walk all the imported libraries each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and seed, and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    torch.manual_seed(0)
    monkeypatch.setattr(SeedWatch, "reseeded_in_a_run", False)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def fashion_folder():
    """Fashion-MNIST's idx files: those that $FASHION_MNIST names, or Debian's dataset-fashion-mnist."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not any(folder.glob("train-images-idx3-ubyte*")):
        pytest.skip("needs Fashion-MNIST: install Debian's dataset-fashion-mnist, or set FASHION_MNIST")
    return folder
