"""Modules under `torch.compile`: whole, in part, and in place."""

from functools import partial

import pytest
import torch

import lightning_unlearn as lu
from tests.contract.cases import BUDGET, CASES
from tests.support import FEATURES, Net, People, fitted, loader, same_bits, trainer_for

CHEAP = {"backend": "eager"}  # it traces and guards as any other does, and builds no kernels


@pytest.fixture(autouse=True)
def no_graphs():
    yield
    torch.compiler.reset()


def compiled(model):
    """In all three ways at once."""
    if isinstance(model, lu.ShardedModule):
        return lu.ShardedModule(lambda: compiled(Net(norm=True)), 2)
    name = "backbone" if isinstance(model, lu.LinearProbe) else "layers"
    setattr(model, name, torch.compile(getattr(model, name), **CHEAP))
    model.compile(**CHEAP)
    return torch.compile(model, **CHEAP)


@pytest.mark.parametrize("name", ["NoisyFinetune", "SISA", "MergedShards", "Ridge"])
def test_each_family_goes_on_from_a_compiled_model_with_a_plain_one(name):
    case = CASES[name]
    method = case.method(ids="names")
    trainer, model = fitted(method, compiled(case.model()), max_epochs=1)
    first = trainer.unlearn(["p1"], model=model)
    first.verify(model)
    if "bit_identical" in first.parameters:
        assert not first.parameters["bit_identical"]
        assert any("torch.compile" in assumption for assumption in first.assumptions)

    plain, later = case.model(), trainer_for(case.method(ids="names"), max_epochs=1)
    data = loader(People(erased={1, 2}))
    second = later.unlearn(["p2"], model=plain, ckpt_path=method.checkpoint_path, train_dataloaders=data)
    second.verify(plain)
    assert second.previous == first.digest


def test_a_graph_from_before_the_fit_does_not_hide_the_rows_gradients():
    ends = []
    for wrap in (lambda layers: layers, partial(torch.compile, **CHEAP, dynamic=True)):
        torch.manual_seed(0)
        model = Net()
        layers = model.layers
        model.layers = wrap(layers)
        for rows in (1, 8):
            model(torch.zeros(rows, FEATURES))
        method = lu.PrivateTraining(**BUDGET, noise_seed=0, dirpath=f"lineage-{len(ends)}")
        fitted(method, model, max_epochs=1)[0].unlearn([1]).verify(model)
        ends.append(layers)
    assert same_bits(*ends)


def test_ferrari():
    model = Net()
    model.layers = torch.compile(model.layers, **CHEAP)
    trainer, _ = fitted(lu.Ferrari(mask=[0, 0, 0, 0, 0, 1], max_steps=12, target=0.9), model)
    trainer.unlearn(loader()).verify(model)
