import hashlib
import random

import numpy as np
import torch

from lightning_unlearn.mechanisms.seeding import derive_seed, fresh_seed, pinned_seeds, seeded

SEED = 0x0123456789ABCDEF


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_seed_gives_the_draws_that_stored_stages_rest_on():
    assert derive_seed(7, "stage", 2) == int.from_bytes(hashlib.sha256(b"7 stage 2").digest()[:8], "little")
    with seeded(SEED):
        assert draws() == (
            random.Random(SEED).random(),
            np.random.RandomState(0x01234567).rand(),
            torch.rand((), generator=torch.Generator().manual_seed(SEED)).item(),
        )


def test_the_caller_draws_on_as_if_nothing_had_happened():
    with seeded(SEED):
        expected = draws()
    with seeded(SEED):
        with seeded(1):
            draws()
        assert draws() == expected


def test_a_device_is_seeded_too(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: "before")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: seeds.append(state))
    with seeded(SEED, torch.device("cuda", 0)):
        assert seeds == [SEED]
    assert seeds == [SEED, "before"]


def test_fresh_seeds_repeat_only_while_they_are_pinned():
    def seeds():
        with seeded(SEED):
            return [fresh_seed() for _ in range(40)]

    with pinned_seeds(1):
        pinned = seeds()
    free = seeds()
    with pinned_seeds(1):
        assert seeds() == pinned
    assert len({*pinned, *free, *seeds()}) == 120
    assert max(pinned).bit_length() == max(free).bit_length() == 64
