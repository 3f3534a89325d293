"""Each kind of generator, in each kind of place, starts anew from the seed alone."""

import random
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn.mechanisms.generators import end_workers, held_generators, reseed, reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed

KINDS = [lambda seed: torch.Generator().manual_seed(seed), np.random.default_rng, np.random.RandomState, random.Random]
CODE = """
import random
from random import Random
DIRECT, NESTED, INHERITED, STATIC, FAR, UNUSED = (Random(seed) for seed in range(6))

def helper():
    return [NESTED.random() for _ in range(2)], random.random()

class Base:
    def inherited(self):
        return INHERITED

class Inner:
    @staticmethod
    def static():
        return STATIC

INNER = Inner()

class Transform(Base):
    def __call__(self):
        return DIRECT, helper(), INNER, mine.FAR
"""


def draw(generator):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


@pytest.mark.parametrize("make", KINDS)
def test_a_generator_forgets_its_past_and_gets_it_back(make):
    holder, twin, own = SimpleNamespace(parts=[make(5)]), make(5), derive_seed(9, "generator", 0)
    assert draw(holder.parts[0]) == draw(twin)
    with reseeded([holder], 9) as (found,):
        assert draw(found) == draw(make(own >> 32 if make is np.random.RandomState else own))
    assert draw(holder.parts[0]) == draw(twin)


@pytest.mark.parametrize("make", KINDS)
def test_twins_stay_twins_and_others_stay_apart(make):
    image, other, mask = generators = [make(1), make(2), make(1)]
    reseed(generators, 9)
    assert draw(image) == draw(mask) != draw(other)
    reseed(pair := [make(1), make(2)], 9)
    assert draw(pair[0]) != draw(pair[1])


def test_generators_are_found_in_deep_submodules_but_not_behind_a_closed_type():
    model = inner = nn.Identity()
    inner.own, inner.secret, inner.data = random.Random(), random.SystemRandom(), DataLoader([], generator=KINDS[0](0))
    for _ in range(10):
        model = nn.Sequential(model)
    assert held_generators([model], (DataLoader,), named=False) == [inner.own]
    assert held_generators([model], named=False) == [inner.own, inner.data.generator]


@pytest.mark.parametrize(("file", "users"), [("/code/mine.py", True), ("/lib/site-packages/mine.py", False)])
def test_generators_that_the_users_code_names_are_found(monkeypatch, file, users):
    mine = ModuleType(f"mine_{users}")
    mine.__file__, mine.mine = file, mine
    monkeypatch.setitem(sys.modules, mine.__name__, mine)
    exec(CODE, vars(mine))
    named = {mine.DIRECT, mine.NESTED, mine.INHERITED, mine.STATIC, mine.FAR}
    assert set(held_generators([mine.Transform()])) == (named if users else set())
    assert held_generators([mine.Transform()], named=False) == []


def test_persistent_workers_are_dropped():
    holder = SimpleNamespace(loader=DataLoader([]))
    holder.loader._iterator = "the workers"
    end_workers([holder])
    assert holder.loader._iterator is None
