"""Digests of a model's state."""

import torch

from lightning_unlearn.store import checkpoints, state


def test_a_large_tensor_has_its_true_digest_after_any_change():
    layer = torch.nn.Linear(512, 256).requires_grad_(False)
    for change in (lambda: None, lambda: None, lambda: layer.weight.numpy().fill(0), lambda: layer.weight.t_()):
        change()
        assert state.Digests.of(layer).each["weight"] == state.digest(layer.weight)


def test_verifying_takes_no_checksums_word(monkeypatch):
    monkeypatch.setattr(state, "xxh3_128_intdigest", lambda data: 0)
    monkeypatch.setattr(state, "_RECALLED", {})
    one, other = (torch.nn.Linear(512, 256, bias=False) for _ in range(2))
    assert state.Digests.of(one) == state.Digests.of(other)
    assert checkpoints.digest_of(one) != checkpoints.digest_of(other)
