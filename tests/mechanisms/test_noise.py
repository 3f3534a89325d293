import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from lightning_unlearn.mechanisms import chacha, noise, ziggurat
from lightning_unlearn.mechanisms.noise import GaussianNoise, describe_generator, new_key

CPU = torch.device("cpu")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def draw(count, key, dtype=torch.float64, std=1.0):
    values = torch.zeros(count, dtype=dtype)
    GaussianNoise(key).add_([values], std)
    return values


def assert_uncorrelated(a, b):
    for f in (lambda x: x, torch.abs):
        assert abs(np.corrcoef(f(a), f(b))[0, 1]) < 4.5 / math.sqrt(len(a))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_keys_from_the_system_ignore_global_seeds():
    keys = set()
    for _ in range(3):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        keys.add(new_key())
    assert len(keys) == 3


def test_seeded_keys_depend_on_every_part():
    parts = [(0,), (1,), (2**32,), (0, 1), (0, "1"), (0, 1, 2), (0, 12), (0, "a", "b"), (0, "ab")]
    assert len({new_key(*part) for part in parts}) == len(parts)
    assert new_key(3, np.int64(4), "x") == new_key(3, 4, "x")


@pytest.mark.parametrize(
    "sample", [lambda n: draw(n, new_key(0)), lambda n: chacha.standard_normal(new_key(0), n, CPU)], ids=["host", "gpu"]
)
def test_draws_are_standard_normal(sample):
    values = sample(2_000_001).numpy()
    assert stats.kstest(values[:500_000], "norm").pvalue > 1e-3
    edges = np.r_[-np.inf, np.linspace(-4.2, 4.2, 85), np.inf]
    assert stats.chisquare(np.histogram(values, edges)[0], np.diff(stats.norm.cdf(edges)) * values.size).pvalue > 1e-3
    assert len(np.unique(values)) == values.size  # float32 draws would collide


def test_ziggurat_rectangles_each_hold_one_share_of_the_curve():
    widths = ziggurat.half_widths()
    areas = 2 * widths * np.diff(stats.norm.pdf(widths), prepend=0)
    np.testing.assert_allclose(areas, 1 / ziggurat.SHARES, rtol=1e-10)
    assert 0 < ziggurat.SHARES - len(widths) < 8


def test_ziggurat_is_exact_when_many_draws_come_from_the_sliver(monkeypatch):
    """With 2,048 shares, an error in the steps or the tail would be too rare to see."""
    monkeypatch.setattr(ziggurat, "SHARES", 8)
    for name in ("half_widths", "_boxes"):
        monkeypatch.setattr(ziggurat, name, getattr(ziggurat, name).__wrapped__)
    values = ziggurat.Ziggurat(3.0, 400_000).draw(new_key(1), 400_000)
    assert stats.kstest(values / 3, "norm").pvalue > 1e-3


def test_tails_reach_far_past_float32():
    """Float32 `randn` stops at 5.77 standard deviations."""
    assert 10 < ziggurat.try_sliver(*np.full((3, 1), 2.0**-64))[0] < 11
    up, down = chacha.to_normal(torch.tensor([0, -(2**63)]))
    assert 9.1 < up < 10 and down == -up


def test_chacha_matches_the_rfc_8439_block():
    nonce = bytes.fromhex("000000090000004a00000000")
    block = chacha.keystream(bytes(range(32)), 1, CPU, nonce=nonce, first=1).numpy().tobytes()
    assert block.hex().startswith("10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_chacha_matches_openssl(device):
    key = new_key(5)
    expected = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(64 * 1001))
    assert chacha.keystream(key, 1001, torch.device(device)).cpu().numpy().tobytes() == expected


def test_noise_is_independent_across_calls_layers_streams_and_keys():
    size = noise.HOST_STREAM
    source = GaussianNoise(new_key(0))
    first, second = torch.zeros(2, 2 * size), torch.zeros(size)
    source.add_(list(first), 1.0)
    source.add_([second], 1.0)
    parts = [*first.view(4, size), second, draw(size, new_key(0, "next request"))]
    for index, part in enumerate(parts):
        assert_uncorrelated(part[1:], part[:-1])
        for other in parts[:index]:
            assert_uncorrelated(part, other)


def test_bits_do_not_depend_on_threads_or_layout(threads):
    results = []
    for count, layout in ((1, torch.contiguous_format), (2, torch.channels_last), (5, torch.contiguous_format)):
        threads(count)
        tensors = [torch.ones(()), torch.ones(0), torch.ones(50, 40, 20, 10).to(memory_format=layout), torch.ones(7)]
        GaussianNoise(new_key(0)).add_(tensors, 0.5)
        results.append(torch.cat([tensor.flatten() for tensor in tensors]))
    assert all(torch.equal(result, results[0]) for result in results)
    assert (results[0] != 1).all() and float(results[0].std()) == pytest.approx(0.5, rel=0.01)


def test_float32_gets_the_float64_draw_rounded_once():
    assert torch.equal(draw(1000, new_key(0), torch.float32, 0.3), draw(1000, new_key(0), std=0.3).float())


def test_global_generators_are_left_alone():
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    draw(1000, new_key())
    assert states() == before


def test_the_key_cannot_be_printed_stored_or_copied():
    key = b"k" * 32
    source = GaussianNoise(key)
    assert "kkk" not in repr(source) + repr(vars(source)) and key.hex() not in repr(vars(source))
    for leak in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="secret key"):
            leak(source)


def test_autograd_notices_the_change():
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    GaussianNoise(new_key()).add_([weight], 1.0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("dtype", "std"), [(torch.bfloat16, 1.0), (torch.int64, 1.0), (torch.float32, math.nan), (torch.float32, -1.0)]
)
def test_bad_arguments_change_nothing(dtype, std):
    good = torch.zeros(3)
    with pytest.raises(ValueError, match=r"float32 or float64|`std`"):
        GaussianNoise(new_key()).add_([good, torch.zeros(3, dtype=dtype)], std)
    assert not good.any()


def test_short_keys_are_refused():
    with pytest.raises(ValueError, match="32 bytes"):
        GaussianNoise(b"short")


def test_the_gpu_path_computes_the_update_when_run_on_the_host(monkeypatch):
    monkeypatch.setattr(noise, "DEVICE_STREAM", 30_000)
    values, direction = torch.full((100_000,), 4.0), torch.full((100_000,), 2.0)
    direction[0] = math.nan
    pairs = [(values[:70_000], direction[:70_000]), (values[70_000:], None)]
    GaussianNoise(new_key(0))._step_on_device(pairs, 0.01, 0.5, torch.tensor(-0.25, dtype=torch.float64))
    values[1:70_000] += 0.5
    assert stats.kstest((values - 2) / 0.01, "norm").pvalue > 1e-3
    assert_uncorrelated(values[:30_000] - 2, values[30_000:60_000] - 2)


def test_generators_are_named():
    assert "ChaCha20" in describe_generator("cuda:1")
    assert describe_generator("mps") == describe_generator(CPU) and "AES" in describe_generator(CPU)


@cuda
def test_cuda_noise_is_normal():
    values = torch.zeros(3_000_000, device="cuda")
    GaussianNoise(new_key(0)).add_([values], 2.0)
    assert stats.kstest(values.cpu() / 2, "norm").pvalue > 1e-3
