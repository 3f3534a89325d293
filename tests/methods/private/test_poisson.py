from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.methods.private.poisson import PoissonLoader, PoissonSampler, poisson_draw


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_every_subset_has_the_chance_that_independent_rows_give_it(rate):
    counts = Counter(int((2 ** poisson_draw(str(seed).encode(), 4, rate)).sum()) for seed in range(20_000))
    chances = [rate ** subset.bit_count() * (1 - rate) ** (4 - subset.bit_count()) for subset in range(16)]
    assert stats.chisquare([counts[subset] for subset in range(16)], 20_000 * np.array(chances)).pvalue > 1e-3


def test_ranks_split_one_draw():
    whole = PoissonSampler(rows=100, rate=0.3, steps=5, key=b"k", groups=2)
    parts = [PoissonSampler(rows=100, rate=0.3, steps=5, key=b"k", groups=2, rank=rank, ranks=3) for rank in range(3)]
    for batch, *shares in zip(whole, *parts, strict=True):
        assert sorted(row for share in shares for row in share) == batch


def test_any_run_of_accumulated_batches_offers_each_row_once():
    batches = list(PoissonSampler(rows=11, rate=1.0, steps=3, key=b"k", groups=3))
    for start in range(7):
        assert sorted(row for batch in batches[start : start + 3] for row in batch) == list(range(11))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_loader_serves_only_its_rows_marks_stand_ins_and_never_repeats_an_epoch(workers):
    source = DataLoader(TensorDataset(torch.arange(40)), sampler=SubsetRandomSampler(range(20, 30)), **workers)
    loader = PoissonLoader(Rows.of(source, None), PoissonSampler(rows=10, rate=0.1, steps=60, key=b"k"))
    next(iter(loader))  # an epoch that is left early
    epochs = [[(loader.size, batch.tolist()) for (batch,) in loader] for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert all(len(batch) == max(size, 1) for size, batch in epoch)
        assert {row for _, batch in epoch for row in batch} <= set(range(20, 30))
        assert 10 < sum(size == 0 for size, _ in epoch) < 32  # 60 · 0.9¹⁰ = 21


@pytest.mark.parametrize("groups", [1, 3])
def test_a_step_holds_each_row_at_the_stated_rate(groups):
    batches = PoissonSampler(rows=300, rate=0.2, steps=1000, key=b"k", groups=groups)
    counts = np.bincount([row for batch in batches for row in batch], minlength=300)
    assert counts.mean() == pytest.approx(200, rel=0.015)  # four standard errors
    assert counts.std() == pytest.approx((1000 * 0.2 * 0.8) ** 0.5, rel=0.17)
