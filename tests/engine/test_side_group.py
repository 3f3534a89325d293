"""Ranks that gloo cannot join, though the Trainer's own backend does."""

import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from lightning_unlearn import UnlearningError
from lightning_unlearn.engine import ranks
from lightning_unlearn.engine.ranks import Ranks


def work(rank, patch):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    patch.setattr(ranks, "_gloo_failure", lambda: "Connection refused" if rank else None)
    with pytest.raises(UnlearningError, match="Connection refused\nSet GLOO_SOCKET_IFNAME"):
        Ranks(rank, 2)

    patch.setattr(dist, "get_backend", lambda: "nccl")
    patch.setattr(ranks, "_own_device", lambda: torch.device("cpu", 0))  # a move to it makes a copy
    joined = Ranks(rank, 2)
    assert joined.gather(rank) == [0, 1]
    assert joined.sum_(torch.tensor([rank + 1])).item() == 3
    joined.broadcast_([shared := torch.tensor([rank + 5.0])], source=1)
    assert shared.item() == 6


@pytest.mark.filterwarnings("ignore:The ranks cannot reach")
def test_they_wait_in_nccl_or_are_told_the_remedy(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    children = [multiprocessing.get_context("fork").Process(target=work, args=(n, monkeypatch)) for n in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]


def test_a_failure_to_connect_is_reported(monkeypatch):
    def refuse(**_):
        raise RuntimeError("Connection refused")

    monkeypatch.setattr(dist, "new_group", refuse)
    assert ranks._gloo_failure() == "Connection refused"
