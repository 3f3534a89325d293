"""A fit and a replay take the very steps that the certificate counts. Each draw of noise is replaced by its scale."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.private.row_probe import Probe
from tests.methods.private.problems import BUDGET, Classifier, flat, loader
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:This request removes most")

DATA = loader(8, rows=32)


class Leaves(Classifier):
    """It ends its first epoch in the middle of a step. With a parameter of its own, each row needs its own pass."""

    def __init__(self, own_passes):
        super().__init__()
        self.register_parameter("gain", nn.Parameter(torch.ones(())) if own_passes else None)
        self.leaves, self.served = True, []

    def forward(self, inputs):
        return self.net(inputs) if self.gain is None else self.gain * self.net(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_batch_start(self, batch, batch_idx):
        if self.leaves and (self.current_epoch, batch_idx) == (0, 3):
            return -1
        return super().on_train_batch_start(batch, batch_idx)


def by_hand(model, steps, parameters):
    clip, weights = parameters["grad_clip"], flat(model)
    for rows in steps:
        total = parameters["noise_multiplier"] * clip
        for row in rows:
            parts = torch.autograd.grad(model.training_step(DATA.dataset[[row]], 0), list(model.parameters()))
            gradient = torch.cat([part.flatten() for part in parts])
            total = total + gradient * min(1, clip / gradient.norm())
        weights = weights - 0.1 * (total / parameters["normaliser"] + 0.2 * weights)
        nn.utils.vector_to_parameters(weights, model.parameters())
    return weights


@pytest.mark.parametrize("own_passes", [False, True])
def test_the_weights_are_those_of_the_counted_steps_on_the_served_rows(monkeypatch, own_passes):
    monkeypatch.setattr(GaussianNoise, "add_", lambda _, tensors, std: [tensor.add_(std) for tensor in tensors])
    method = Langevin(**BUDGET, lr=0.1, weight_decay=0.2, grad_clip=1.0, snapshots=1, noise_seed=0)
    model, trainer = Leaves(own_passes), trainer_for(method, accumulate_grad_batches=2)
    trainer.fit(model, DATA)
    trained, (a, b, _, c, d, e, f) = flat(model), model.served
    model.leaves, model.served = False, []
    parameters = trainer.unlearn(range(16)).parameters
    torch.testing.assert_close(
        trained, by_hand(Leaves(own_passes), [a + b, c + d, e + f], parameters), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(flat(model), by_hand(Leaves(own_passes), model.served, parameters), atol=1e-4, rtol=0)
    assert parameters["stretches"] == [[len(model.served), 0]] and min(map(min, model.served)) >= 16
    assert not any(layer._forward_hooks for layer in model.modules())


def test_the_probe_runs_again_as_epochs_double_as_steps_quadruple_and_at_the_end(monkeypatch):
    probed = set()
    monkeypatch.setattr(Probe, "check_again", lambda *_: probed.add(trainer.global_step))
    trainer = trainer_for(PrivateTraining(**BUDGET), max_epochs=-1, max_steps=19)
    trainer.fit(Classifier(), DATA)
    assert probed >= {4, 8, 15, 16, 18}


class Outside(Classifier):
    def __init__(self):
        super().__init__()
        self.hidden = [torch.ones((), requires_grad=True)]

    def on_train_start(self):
        self.hidden[0].grad = torch.ones(())

    def optimizer_zero_grad(self, *_):
        self.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.hidden], lr=0.1)


class Twice(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        optimizer.step()


@pytest.mark.parametrize(("model", "message"), [(Outside, "no clip and no noise"), (Twice, "more than one gradient")])
def test_a_gradient_that_is_not_accounted_for_takes_no_step(model, message):
    with pytest.raises(UnlearningError, match=message):
        trainer_for(PrivateTraining(**BUDGET)).fit(model(), DATA)


def test_the_chain_takes_no_step_with_another_optimizer():
    def swap(trainer, model):
        trainer.optimizers = [torch.optim.Adam(model.parameters())]

    with pytest.raises(UnlearningError, match="put in Adam"):
        trainer_for(Langevin(**BUDGET), LambdaCallback(on_fit_start=swap)).fit(Classifier(), DATA)
