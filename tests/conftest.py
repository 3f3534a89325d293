import logging
import os

import pytest
import torch

torch.set_num_threads(1)  # tests fork, which OpenMP's threads do not survive
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and seed, and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
