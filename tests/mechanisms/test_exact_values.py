"""The mechanisms' values against slow, plain versions. Statistics would miss an error in a rare draw or a last bit."""

import hashlib
import math

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from lightning_unlearn.mechanisms import chacha, fixed_point, noise, ziggurat
from lightning_unlearn.mechanisms.clipping import clip_, clip_factor, working_device
from lightning_unlearn.mechanisms.constants import constant_entries
from lightning_unlearn.mechanisms.fixed_point import MAX_VALUE, UNIT, digit_rows, expand, random_projection, unit_rows
from lightning_unlearn.mechanisms.noise import GaussianNoise

KEY = bytes(range(32))


def stream_key(number):
    return hashlib.blake2b(number.to_bytes(16, "little"), key=KEY, digest_size=32).digest()


def plain_ziggurat(key, count):
    """Each draw from its own 64 bits, but for those of the sliver, which take three more words for each try."""
    cipher, widths = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), ziggurat.half_widths()
    words = np.frombuffer(cipher.update(bytes(8 * count)), np.int64).tolist()
    rare = sum(word % 2048 >= len(widths) for word in words)
    tries = np.frombuffer(cipher.update(bytes(24 * (2 * rare + 32))), np.uint64).reshape(3, -1) % 2**63
    sliver = iter(ziggurat.try_sliver(*(tries + 0.5) / 2**63))
    return [
        widths[word % 2048] * word / 2**63 if word % 2048 < len(widths) else math.copysign(next(sliver), word)
        for word in words
    ]


def plain_chacha(key, count):
    words = np.frombuffer(Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(8 * count)), "<u8")
    return np.where(words >> 63, 1, -1) * stats.norm.ppf((words % 2**63 + 0.5) / 2**64)


def test_the_host_draws_from_every_bit_of_its_stream():
    np.testing.assert_allclose(
        ziggurat.Ziggurat(3.0, 9000).draw(KEY, 9000) / 3, plain_ziggurat(KEY, 9000), rtol=1e-14, atol=0
    )


def test_the_sliver_is_what_the_rectangles_leave_of_the_curve():
    widths, uniforms = ziggurat.half_widths(), stats.qmc.Sobol(3, scramble=False).random_base2(15) + 2.0**-16
    covered = np.diff(stats.norm.pdf(widths), prepend=0)
    points = np.array([0.05, 0.1, 0.3, 1, 2, 3, 3.5, widths[0], 4.3, 4.6, 40])
    left = stats.norm.cdf(points) - 0.5 - np.minimum(points[:, None], widths) @ covered
    found = ziggurat.try_sliver(*uniforms.T)
    np.testing.assert_allclose((found[:, None] <= points).mean(axis=0), left / left[-1], atol=0.006)
    assert (found > widths[0]).mean() == pytest.approx(stats.norm.sf(widths[0]) / left[-1], rel=0.03)


def test_the_device_reaches_as_far_as_its_bits_allow():
    assert chacha.to_normal(torch.tensor([0, 1])).tolist() == pytest.approx(stats.norm.isf([2.0**-65, 3 * 2.0**-65]))


@pytest.mark.parametrize("on_device", [False, True])
def test_each_stream_of_a_step_has_the_next_key(monkeypatch, on_device):
    monkeypatch.setattr(noise, "DEVICE_STREAM" if on_device else "HOST_STREAM", 9)
    source, rate = GaussianNoise(KEY), torch.tensor(-0.25)
    values, directions = torch.arange(25.0).double(), torch.arange(25.0).double().sqrt()
    directions[4:15] = 0
    expected = 0.5 * values - 0.25 * directions
    plain = plain_chacha if on_device else plain_ziggurat
    expected += 3 * torch.tensor([x for number, size in enumerate((9, 9, 7)) for x in plain(stream_key(number), size)])
    parts, moves = values.split([4, 11, 10]), [directions[:4], None, directions[15:]]
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", on_device, raising=False)
        source.step_(parts, 3.0, keep=0.5, directions=moves, rate=rate)
        source.step_([values], 0.0, keep=1.0, directions=[values * math.nan], rate=torch.zeros(()))
        source.add_([values], 0.0)
    torch.testing.assert_close(values, expected, rtol=0, atol=1e-12)


def test_every_tensor_gets_noise_across_batches_and_layouts(monkeypatch):
    monkeypatch.setattr(noise, "_BATCH", 10)
    tensors = [torch.zeros(6), torch.zeros(2, 3).T, torch.zeros(1), torch.zeros(20)]
    GaussianNoise(KEY).add_(tensors, 1.0)
    assert len({0, *torch.cat([tensor.flatten() for tensor in tensors]).tolist()}) == 34


def test_a_clip_leaves_room_for_the_coarsest_type_and_for_the_norms_own_error():
    for size in torch.linspace(1, 2, 50).tolist():
        tensors = [torch.zeros(1, dtype=torch.float64), torch.full((1,), size, dtype=torch.bfloat16)]
        clip_(tensors, 0.7)
        assert 0.68 < tensors[1].item() <= 0.7
    for dtype in (torch.float32, torch.float64):
        room = 1 - clip_factor(torch.tensor(1.0).double(), 1.0, dtype).item()
        assert room == pytest.approx(2 * torch.finfo(dtype).eps + 2.0**-30, rel=1e-9, abs=0)


def test_float64_work_stays_on_cuda_and_leaves_other_devices():
    assert [working_device(torch.device(name)).type for name in ("cpu", "cuda", "mps")] == ["cpu", "cuda", "cpu"]


def test_features_keep_the_bits_that_stored_caches_hold():
    """Release 0.1.0 gave these. A later fit adds rows to the same sums."""
    inputs = torch.tensor([[3.0, -4.0, 0.25], [0.01, 0.0, 0.02], [900.0, 50.0, -1.0]])
    rows, projection = unit_rows(inputs)[0], random_projection(4, 3, seed=1)
    assert rows.tolist() == [[19255, -25673, 1605, 6418], [328, 0, 655, 32758], [32716, 1818, -36, 36]]
    assert unit_rows(inputs, norm=8.0)[0][::2].tolist() == [[11920, -15894, 993, 7947], [32715, 1818, -36, 73]]
    assert projection.tolist() == [[21, 9, 2], [20, -14, -5], [-49, 12, -33], [-18, -29, -2]]
    assert expand(rows, projection)[0][2].tolist() == [15830, 5845, 1255, 28015, 1557, -31, 31]
    torch.testing.assert_close(rows[:, :3] / UNIT * unit_rows(inputs)[1], inputs.double(), rtol=0, atol=0.02)


def test_digits_hold_the_largest_values_and_end_in_a_bias():
    largest = MAX_VALUE - 2.0**-18
    rows = digit_rows(torch.tensor([[largest, -largest]], dtype=torch.float64))
    assert rows.tolist() == [[-1024, 1024, 0, 0, 0, 0, 2**14, -(2**14), 1]]
    assert digit_rows(torch.tensor([[2.0**-13]])).tolist() == [[-(2**15), 1, 0, 0, 1]]


def test_the_widest_rows_squares_add_up_exactly():
    assert fixed_point.MAX_WIDTH * fixed_point._NORM_GRID**2 == 2**52


def test_only_the_weight_of_an_embedding_has_a_constant_row():
    words = torch.nn.Embedding(3, 2, padding_idx=0)
    words.gain = torch.nn.Parameter(torch.ones(3))
    assert [parameter.shape for parameter in constant_entries(words)] == [(3, 2)]
    words.decoder = words.weight
    assert not constant_entries(words)
