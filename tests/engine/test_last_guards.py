"""Guards between a method's work and its certificate, which no ordinary request meets."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from lightning_unlearn import Ferrari, NoisyFinetune, Retrain, UnlearningCallback, UnlearningError
from lightning_unlearn.engine.run import Outcome
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent, check_resolution
from tests.support import FEATURES, Net, People, fitted, loader, trainer_for


class Meddling(Net):
    """Writes to a parameter and a buffer whenever it can."""

    def __init__(self, buffer):
        super().__init__()
        self.spare = nn.Linear(100, 100, bias=False)
        self.register_buffer("calls", torch.zeros(()) if buffer else None)

    def forward(self, inputs):
        self.spare.weight.data.zero_()
        if self.calls is not None:
            self.calls += 1
        return super().forward(inputs)

    def reset_parameters(self):
        if self.calls is not None:
            self.calls.zero_()

    def on_train_batch_end(self, *_):
        self.spare.weight.data.zero_()


def bare(steps, **options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, anchor="zero", recovery_epochs=0, steps=steps, **options)


@pytest.mark.parametrize("buffer", [False, True])
def test_a_module_cannot_write_over_its_noise(buffer):
    trainer, model = fitted(bare(4), Meddling(buffer))
    noise_scale = trainer.unlearn([1]).parameters["noise_scale"]
    assert model.spare.weight.std().item() == pytest.approx(2 * noise_scale, rel=0.03)


def test_buffers_keep_nothing_of_the_earlier_iterates():
    counts = []
    for steps in (2, 9):
        trainer, model = fitted(bare(steps), Meddling(buffer=True))
        trainer.unlearn([1])
        counts.append(model.calls.item())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("method", [partial(bare, 2), Retrain], ids=["NoisyFinetune", "Retrain"])
def test_a_request_that_writes_to_a_public_tensor_is_not_certified(method):
    class Leaking(Net):
        leaks = False

        def forward(self, inputs):
            self.layers[0].bias.data += float(self.leaks)
            return super().forward(inputs)

    model = Leaking()
    model.layers[0].bias.requires_grad_(False)
    trainer, _ = fitted(method(public=["layers.0.bias"]), model)
    Leaking.leaks = True
    with pytest.raises(UnlearningError, match="Training changed"):
        trainer.unlearn([1])


def test_one_bad_tensor_of_the_anchor_or_one_narrow_type_is_enough_to_refuse():
    settings = {"model_clip": 1.0, "grad_clip": 1.0, "lr": 0.1, "weight_decay": 0.0, "noise_scale": 1e-9, "steps": 1}
    with pytest.raises(UnlearningError, match="NaN or infinite"):
        check_resolution([torch.zeros(2), torch.tensor([torch.nan])], **settings)
    check_resolution([torch.zeros(2).double()], **settings)
    with pytest.raises(UnlearningError, match="rounding would eat"):
        check_resolution([torch.zeros(2).double(), torch.zeros(2)], **settings)


def test_a_gradient_that_is_not_finite_moves_nothing_on_a_device_either():
    values, direction = torch.zeros(3), torch.tensor([torch.inf, -torch.inf, torch.nan])
    GaussianNoise(bytes(32))._step_on_device([(values, direction)], 1e-6, 1.0, torch.tensor(1.0).double())
    assert values.abs().max() < 1e-4


def descent(parameters, anchor):
    settings = {"model_clip": 1.0, "grad_clip": 1.0, "lr": 0.1, "weight_decay": 0.0, "noise_scale": 1.0}
    return NoisyDescent(parameters, anchor, key=bytes(32), **settings)


def test_integer_parameters_are_refused():
    with pytest.raises(ValueError, match="Integer parameters"):
        descent([torch.zeros(3, dtype=torch.int64)], [torch.zeros(3, dtype=torch.int64)])


def test_ranks_that_end_with_different_weights_get_no_certificate():
    class Uneven(UnlearningCallback):
        def forget(self, run, plan):
            nn.init.constant_(run.model.layers[0].bias, run.ranks.rank)
            return Outcome(parameters={"bound": "exact"}, reference="A model that took no step.")

    trainer, _ = fitted(Uneven(), strategy="ddp_fork", devices=2, max_epochs=1)
    with pytest.raises(UnlearningError, match="different weights"):
        trainer.unlearn([1], train_dataloaders=loader())


@pytest.mark.parametrize(("ids", "message"), [([], "request is empty"), (range(48), "leave no rows")])
def test_a_request_of_no_row_or_of_every_row_is_refused(ids, message):
    with pytest.raises(UnlearningError, match=message):
        fitted(Retrain())[0].unlearn(ids)


def test_a_repeated_request_is_not_answered_by_a_record_about_a_feature():
    trainer, model = fitted(Retrain(dirpath="lineage"))
    trainer.unlearn([1])
    ferrari = Ferrari(mask=[1] + [0] * (FEATURES - 1), dirpath="lineage")
    trainer_for(ferrari).unlearn(loader(People(range(60, 68))), model=model)
    with pytest.raises(UnlearningError, match="says nothing about rows"):
        trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=model, train_dataloaders=loader())


def test_steps_that_cost_more_than_the_promised_epsilon_get_no_certificate():
    class Understating(NoisyFinetune):
        def forget(self, run, plan):
            return replace(super().forget(run, plan), epsilon=0.9)

    with pytest.raises(UnlearningError, match="The run supports"):
        fitted(Understating(epsilon=1.0, delta=1e-5))[0].unlearn([1])


def test_an_adopted_models_positions_are_held_to_their_rows():
    trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=(model := Net()), train_dataloaders=loader())
    reordered = loader(People(reversed(range(48))))
    with pytest.raises(UnlearningError, match="other rows there"):
        trainer_for(Retrain(dirpath="lineage")).unlearn([2], model=model, train_dataloaders=reordered)
