"""No stage finds the work of `on_fit_start` or `on_train_start` done, by the user's Trainer or by another stage."""

import lightning as L
import pytest
import torch

from tests.methods.sharded.common import NAMES, Member, bits, cost, loader, placed, without
from tests.methods.sharded.merging import fit, started, trainer

pytestmark = pytest.mark.filterwarnings("error:.*stored stages again")
PEOPLE, ONE = NAMES[:12], {"slices": 1}
GONE = placed(1, names=PEOPLE)[:1]


def noise(layer, inputs, output):
    return output + torch.randn_like(output)


class Noisy(Member):
    def on_train_start(self):
        self.handle = self.net[0].register_forward_hook(noise)

    def on_train_end(self):
        self.handle.remove()


class Lasting(Member):
    def on_fit_start(self):
        self.net[0].register_forward_hook(noise)


class Guarded(Member):
    handle = None

    def on_train_start(self):
        self.handle = self.handle or self.net[0].register_forward_hook(noise)


class Pushing(Member):
    def on_train_start(self):
        self.net[4].weight.register_hook(lambda gradient: gradient + 0.1)


class Doubling(Member):
    def on_train_start(self):
        self.lr *= 2


class Holding(Member):
    def __init__(self):
        super().__init__()
        self.handles = [self.net[0].register_forward_hook(noise)]


@pytest.mark.parametrize("anew", [False, True], ids=["same module", "new module"])
@pytest.mark.parametrize("factory", [Noisy, Lasting, Guarded, Pushing, Doubling, Holding])
def test_a_request_equals_a_fresh_fit(tmp_path, factory, anew):
    model, fitted = fit(tmp_path / "a", loader(PEOPLE), factory, ONE)
    model = started(factory) if anew else model
    fitted.unlearn(GONE, model=model)
    fresh, _ = fit(tmp_path / "b", loader(without(GONE, PEOPLE)), factory, ONE)
    assert cost(fitted)["stages"] == 1 and bits(model) == bits(fresh)


def test_the_merged_model_keeps_what_the_hooks_gave_it_once(tmp_path):
    assert len(fit(tmp_path / "a", loader(PEOPLE), Lasting, ONE)[0].net[0]._forward_hooks) == 1
    assert len(fit(tmp_path / "b", loader(PEOPLE), Pushing, ONE)[0].net[4].weight._backward_hooks) == 1


def test_a_callback_of_the_trainer_reaches_no_stage(tmp_path):
    class Meddling(L.Callback):
        def on_train_start(self, trainer, model):
            model.net[0].register_forward_hook(noise)
            model.lr = 1.0

    model, _ = fit(tmp_path / "a", loader(PEOPLE), merged=ONE, callbacks=[Meddling()])
    assert model.lr == 1.0 and bits(model) == bits(fit(tmp_path / "b", loader(PEOPLE), merged=ONE)[0])


def test_a_hook_that_was_added_since_is_another_start(tmp_path):
    model, _ = fit(tmp_path, loader(PEOPLE), merged=ONE)
    model.net[0].register_forward_hook(noise)
    with pytest.warns(UserWarning, match="start with another 'hooks'"):
        trainer(tmp_path, ONE).unlearn(GONE, model=model, train_dataloaders=loader(PEOPLE))
