import math

import pytest
import torch

from lightning_unlearn.mechanisms.clipping import clip_, clip_factor, total_norm


def exact_norm(tensors):
    return math.sqrt(math.fsum(value * value for tensor in tensors for value in tensor.flatten().tolist()))


def test_a_long_vector_has_its_true_norm():
    values = torch.full((5_000_000,), 0.1)
    assert float(total_norm([values])) == pytest.approx(float(values[0]) * math.sqrt(len(values)), rel=1e-11)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_neither_vanish_nor_overflow(size):
    assert float(total_norm([torch.full((4,), size)])) == pytest.approx(2 * size, rel=1e-6, abs=0)


def test_layouts_and_types_mix():
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (4,), check_invariants=True)
    image = torch.ones(2, 2, 2, 2, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    assert float(total_norm([repeated, image, torch.empty(0)])) == 5
    assert float(total_norm([])) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_clip_is_tight_and_never_overshoots(dtype):
    generator = torch.Generator().manual_seed(0)
    for case in range(200):
        scale, bound = (10 ** (12 * torch.rand(2, generator=generator) - 6)).tolist()
        tensors = [(scale * torch.randn(size, generator=generator)).to(dtype) for size in (1, case % 30)]
        before = exact_norm(tensors)
        assert float(clip_(tensors, bound)) == pytest.approx(before)
        assert min(before, bound) * (1 - 4 * torch.finfo(dtype).eps - 1e-8) <= exact_norm(tensors) <= bound


def test_a_subnormal_factor_does_not_overshoot():
    values = torch.tensor([1e38])
    clip_([values], 1e-7)  # the factor 1e-45 would round up to 1.4e-45
    assert float(values) <= 1e-7


def test_a_short_vector_is_untouched():
    values = torch.tensor([0.3, 0.4])
    clip_([values], 1.0)
    assert torch.equal(values, torch.tensor([0.3, 0.4]))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_non_finite_value_zeroes_everything(bad):
    tensors = [torch.ones(2), torch.tensor([1.0, bad])]
    clip_(tensors, 1.0)
    assert not torch.cat(tensors).any()


def test_factors_for_many_norms():
    norms = torch.tensor([0.0, 1.0, 4.0, math.inf, math.nan], dtype=torch.float64)
    assert clip_factor(norms, 2.0).tolist() == pytest.approx([1, 1, 0.5, 0, 0], rel=1e-6)
    assert not clip_factor(norms, 0.0).any()
