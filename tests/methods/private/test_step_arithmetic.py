"""The batches, the gradient and the projected step of DP-SGD, each against a plain version, without a Trainer."""

import hashlib
import math
import multiprocessing
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, get_worker_info

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.private.poisson import PoissonLoader, PoissonSampler, poisson_draw
from lightning_unlearn.methods.private.private_gradient import PrivateGradient, ProjectedDescent

KEY = bytes(32)


def plain_draw(stream, count, rate):
    place, drawn = -1, []
    for start in range(0, len(stream), 8):
        uniform = ((int.from_bytes(stream[start : start + 8], "little") >> 11) + 1) / 2**53
        place += 1 + math.floor(math.log(uniform) / math.log(1 - rate))
        drawn += [place] if place < count else []
    return drawn


@pytest.mark.parametrize("rate", [0.02, 0.6])
def test_a_draw_follows_its_stream_to_the_last_row(rate):
    for key in (bytes([number]) for number in range(20)):
        assert poisson_draw(key, 50, rate).tolist() == plain_draw(hashlib.shake_256(key).digest(480), 50, rate)


def test_a_draw_that_outruns_its_first_read_is_not_cut_short(monkeypatch):
    class Lucky:
        def digest(self, size):
            return b"\xff" * size

    monkeypatch.setattr(hashlib, "shake_256", lambda key: Lucky())
    for count in (16, 17, 100):
        assert poisson_draw(KEY, count, 0.001).tolist() == list(range(count))


def test_no_two_batches_ranks_epochs_or_purposes_share_a_seed():
    samplers = [PoissonSampler(5, 0.5, 3, KEY, rank=rank, ranks=2, epochs=epoch) for rank in (0, 1) for epoch in (0, 1)]
    seeds = [seed for one in samplers for n, draw in enumerate(one) for seed in (draw.seed, one.seed(n, "step"))]
    assert len(set(seeds)) == 24


def test_each_batch_is_claimed_once_and_draws_from_a_seed_of_its_own():
    rows, sampler = Rows.of(DataLoader(TensorDataset(torch.arange(9))), None), PoissonSampler(9, 0.4, 4, KEY)
    loader, before, drawn = PoissonLoader(rows, sampler), random.getstate(), []
    assert not loader.claim()
    next(iter(loader)), next(iter(loader))  # two epochs that are left early
    assert not loader.claim()
    for _ in loader:
        assert [loader.claim(), loader.claim()] == [True, False]
        drawn.append(random.random())
    assert drawn == [random.Random(sampler.seed(number, "step")).random() for number in range(4)]
    assert random.getstate() == before


def test_workers_draw_from_each_batchs_seed_and_cannot_overtake_each_other():
    class Racing(list):
        def __getitem__(self, index):
            if get_worker_info().id:
                served.release()
            elif not waited:
                waited.extend(served.acquire(timeout=30) for _ in range(2))
            return random.random()

    served, waited, sampler = multiprocessing.Semaphore(0), [], PoissonSampler(1, 1.0, 4, KEY)
    rows = Rows.of(DataLoader(Racing([0]), num_workers=2, in_order=False, multiprocessing_context="fork"), None)
    drawn = [batch.item() for batch in PoissonLoader(rows, sampler)]
    assert drawn == [random.Random(sampler.seed(number, "worker")).random() for number in range(4)]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_a_released_gradient_is_the_clipped_sum_over_ranks_and_one_draw_of_noise():
    layer, inputs = nn.Linear(3, 1).double(), torch.tensor([[0.1, 0, 0], [3, 4, 12], [0, 9, 0]]).double()
    rows = torch.cat([inputs, torch.ones(3, 1)], dim=1)
    clipped = (rows * (2 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    gradient, twin = PrivateGradient(layer, clip=2.0, noise_multiplier=0.3, normaliser=5.0, key=KEY), GaussianNoise(KEY)
    gradient.rows.attach()
    for batches, passes in ((2, 0), (0, 0), (1, 1)):
        for row in [*inputs] * passes:
            layer.zero_grad()
            gradient.collect_row(layer(row).sum())
        for _ in range(batches):
            gradient.rows.expect(3)
            layer(inputs).mean().backward()
            gradient.collect(scale=3)
        gradient.release(lambda total: total.mul_(3))
        twin.add_([expected := 3 * (batches + passes) * clipped], 0.6)
        torch.testing.assert_close(flat(p.grad for p in layer.parameters()), expected / 5, rtol=0, atol=2e-3)
    layer.bias.requires_grad_(False)
    gradient.release(lambda total: None)
    assert layer.bias.grad is None


def test_a_sparse_gradient_gets_noise_everywhere_but_on_the_padding():
    words = nn.Embedding(4, 2, padding_idx=1)
    gradient = PrivateGradient(words, clip=1.0, noise_multiplier=1.0, normaliser=1.0, key=KEY)
    words.weight.grad = torch.zeros(4, 2).to_sparse()
    gradient.release(lambda total: None)
    assert words.weight.grad.ne(0).sum(dim=1).tolist() == [2, 0, 2, 2]


@pytest.mark.parametrize(("radius", "factor"), [(None, 1), (9.0, 1), (2.5, 0.5)])
def test_the_projected_step_leaves_constants_and_frozen_weights_out(radius, factor):
    weight, frozen = nn.Parameter(torch.tensor([[5.0], [70], [10]])), nn.Parameter(torch.ones(1), requires_grad=False)
    optimizer = ProjectedDescent([weight, frozen])
    optimizer.configure(lr=0.1, weight_decay=2.0, radius=radius, constants={weight: 1})
    optimizer.param_groups[0]["lr"] = 9.0
    optimizer.step(lambda: (weight.flatten() @ torch.tensor([10.0, 1, 40])).backward())
    assert flat([weight, frozen]).tolist() == pytest.approx([3 * factor, 70, 4 * factor, 1])
