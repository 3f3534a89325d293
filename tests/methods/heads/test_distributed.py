"""Two real processes under Lightning's own launcher, over loopback."""

from pathlib import Path

import pytest
import torch

from lightning_unlearn import Ridge
from tests.methods.heads.runs import people_probe
from tests.support import fitted, python, same_bits


@pytest.mark.slow
def test_both_ranks_end_with_one_head_and_one_certificate():
    python(Path(__file__).with_name("distributed_script.py"), "ddp")
    zero, one = torch.load("rank0.pt"), torch.load("rank1.pt")
    for name in ("Ridge", "Newton"):
        assert zero[name][0] == one[name][0]
        assert same_bits(zero[name][1], one[name][1])
    trainer, alone = fitted(Ridge(ids="names", dirpath="alone"), people_probe())
    trainer.unlearn(["p1", "p2", "p40"])
    assert same_bits(zero["Ridge"][1], alone)
