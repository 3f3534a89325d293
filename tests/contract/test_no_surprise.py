"""After a `fit` that raised no warning, a request succeeds."""

import warnings
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import IterableDataset, Subset

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.engine.rehearsal import HEADLINE
from tests.contract.cases import BUDGET, CASES
from tests.support import Net, People, loader, same_bits, trainer_for

ANCHORED = {"Retrain": Retrain, "NoisyFinetune": partial(NoisyFinetune, **BUDGET, steps=2)}


class Stream(IterableDataset):
    def __iter__(self):
        return (People()[row] for row in range(16))


class Averaging(L.Callback):
    def on_train_start(self, trainer, model):
        self.average = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Pair(Net):
    def training_step(self, batch, batch_idx):
        return sum(super(Pair, self).training_step(part, batch_idx) for part in batch.values())


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Reusing(Net):
    optimizer = None

    def configure_optimizers(self):
        self.optimizer = self.optimizer or super().configure_optimizers()
        return self.optimizer


class Holding(Net):
    def configure_optimizers(self):
        self.optimizer = super().configure_optimizers()
        return self.optimizer


class Initialising(Net):
    def on_fit_start(self):
        nn.init.normal_(self.layers[0].weight)


class Brief(Net):
    def on_train_epoch_end(self):
        self.trainer.should_stop = True


def with_token():
    model = Net()
    model.token = nn.Parameter(torch.ones(3))
    return model


def with_frozen_layer(norm=False):
    model = Net(norm=norm)
    model.layers[:2].requires_grad_(False)
    return model


def with_a_copy(model):
    model.copy = max(model.parameters(), key=lambda tensor: (tensor.requires_grad, tensor.ndim)).detach().clone()
    return model


def with_overlap():
    model = Net()
    model.view = nn.Parameter(model.layers[0].weight.detach()[:2])
    return model


def halves():
    people = People(range(16))
    return {"a": loader(Subset(people, range(8))), "b": loader(Subset(people, range(8, 16)))}


def outcome(method, model, data=None, callbacks=(), forget=(1,), **flags):
    """Whether the user's request was "served", or `fit` had said that it would not be, before its first step."""
    trainer = trainer_for(method, *callbacks, **{"max_epochs": 1} | flags)
    said = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: said.append((str(message), trainer.global_step))
        try:
            trainer.fit(model, loader(People(range(16))) if data is None else data)
        except UnlearningError:
            assert trainer.global_step == 0
            return "refused"
    if foreseen := [(message, step) for message, step in said if message.startswith(HEADLINE)]:
        with pytest.raises(UnlearningError) as refusal:
            trainer.unlearn(forget)
        assert foreseen[0][1] == 0
        return f"warned: {foreseen[0][0]} {refusal.value}"
    trainer.unlearn(forget).verify(model)
    return "served"


@pytest.mark.parametrize("name", CASES)
def test_every_method_serves_or_speaks_up_at_fit(name):
    case = CASES[name]
    assert "holds a tensor" in outcome(case.method(), case.model(), callbacks=[Averaging()], **case.flags)
    assert outcome(case.method(), case.model(), loader(Stream()), **case.flags).startswith(("warned", "refused"))
    outcome(case.method(), with_a_copy(case.model()), loader(), forget=range(6), **case.flags)


SETUPS = {
    "a parameter that nothing resets": lambda: ({}, {"model": with_token()}, "served"),
    "the same, with a fresh anchor": lambda: ({"anchor": "fresh"}, {"model": with_token()}, "resets 'token'"),
    "another model as the anchor": lambda: ({"anchor": nn.Linear(1, 1)}, {"model": Net()}, "match none"),
    "a factory that fails": lambda: ({"anchor": lambda: 1 / 0}, {"model": Net()}, "ZeroDivisionError"),
    "manual optimisation": lambda: ({}, {"model": Manual()}, "served"),
    "frozen parameters": lambda: ({}, {"model": with_frozen_layer(norm=True)}, "served"),
    "a pattern that matches nothing": lambda: ({"public": "base"}, {"model": Net()}, "matches nothing"),
    "a public layer that trains": lambda: ({"public": "layers.0"}, {"model": Net()}, "set to train"),
    "public statistics": lambda: ({"public": "layers.1"}, {"model": with_frozen_layer(norm=True)}, "set to train"),
    "several loaders": lambda: ({}, {"model": Pair(), "data": halves()}, "served"),
    "an optimizer that is used again": lambda: ({}, {"model": Reusing()}, "build a new one"),
    "an optimizer that is only held": lambda: ({}, {"model": Holding()}, "served"),
    "a hook that sets the weights": lambda: ({}, {"model": Initialising()}, "in `__init__`"),
    "overlapping parameters": lambda: ({}, {"model": with_overlap()}, "same memory"),
    "no limit": lambda: ({}, {"model": Brief(), "max_epochs": None}, "sets no limit"),
    "early stopping alone": lambda: (
        {},
        {"model": Net(), "max_epochs": None, "callbacks": [EarlyStopping("train_loss", min_delta=9, patience=1)]},
        "served",
    ),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", ANCHORED)
def test_the_anchored_methods_serve_what_can_be_served(name, setup):
    options, arguments, expected = SETUPS[setup]()
    assert expected in outcome(ANCHORED[name](**options), **arguments)


def test_what_shows_only_in_training_is_said_when_fit_ends():
    class Late(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            self.inputs = batch[0]

    with pytest.warns(UserWarning, match=f"{HEADLINE} The callback Late holds"):
        trainer_for(Retrain(), Late()).fit(Net(), loader())


def test_the_checks_leave_the_training_as_it_would_have_been():
    models = []
    for callbacks in ([], [Retrain(anchor="fresh")], [Retrain(anchor=Net)]):
        torch.manual_seed(0)
        models.append(Holding(norm=True))
        trainer_for(*callbacks).fit(models[-1], loader(shuffle=True))
    assert same_bits(*models[:2]) and same_bits(*models[1:])
