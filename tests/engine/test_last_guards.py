"""Guards between a method's work and its certificate, which no ordinary request meets."""

import io
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent, check_resolution
from tests.support import Net, fitted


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

    on_train_end = on_fit_end = on_train_batch_end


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
    assert counts == [6, 6]  # one pass over the retained rows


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
        check_resolution([torch.zeros(2), torch.tensor([0, torch.nan])], **settings)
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


def test_one_integer_parameter_or_one_that_is_its_own_anchor_is_refused():
    with pytest.raises(ValueError, match="Integer parameters"):
        descent([torch.zeros(3), torch.zeros(3, dtype=torch.int64)], [torch.zeros(3), torch.zeros(3)])
    with pytest.raises(ValueError, match="shares memory"):
        descent([torch.zeros(3), shared := torch.zeros(3)], [torch.zeros(3), shared])


def test_weights_on_a_device_without_float64_get_the_same_step():
    class Elsewhere(nn.Parameter):
        device = torch.device("mps")

    weights = [kind(torch.arange(3.0)) for kind in (nn.Parameter, Elsewhere)]
    for weight in weights:
        descent([weight], [torch.ones(3)]).step()
    assert weights[0].tolist() == weights[1].tolist()


def test_infinite_weights_count_as_the_anchor_and_float64_weights_get_float64_noise():
    weight = nn.Parameter(torch.tensor([torch.inf, 0.5], dtype=torch.float64))
    run = descent([weight], [torch.zeros(2)])
    assert weight.tolist() == [0, 0.5]
    run.step()
    assert (weight != weight.float()).all()


@pytest.mark.parametrize(("decay", "memory"), [(0.0, 1e6), (1e-3, 2e3), (3.999, 2e3), (4.0, 1e6), (2.0, 1)])
def test_noise_must_span_64_spacings_of_the_largest_weight_that_can_build_up(decay, memory):
    def check(**changes):
        check_resolution([torch.zeros(1)], **settings | changes)

    settings = {"model_clip": 3.0, "grad_clip": 0.01, "lr": 0.5, "weight_decay": decay, "steps": 10**6}
    spacings = 64 * 2.0**-23
    least = spacings * (3 + 0.005 * memory) / (1 - 6 * spacings * memory**0.5)
    check(noise_scale=least * (1 + 1e-6))
    with pytest.raises(UnlearningError, match="rounding would eat"):
        check(noise_scale=least * (1 - 1e-6))
    most = torch.finfo(torch.float32).max / (24 * memory**0.5)
    check(noise_scale=most * 0.99)
    with pytest.raises(UnlearningError, match="overflows"):
        check(noise_scale=most * 1.01)


class Noting(Net):
    """Keeps a figure of each iterate, in two kinds of place."""

    def __init__(self):
        super().__init__(2)
        self.words, self.noting = nn.Embedding(3, 2, padding_idx=1), False
        self.helper, self.file = SimpleNamespace(figure=0.0, file=object()), io.StringIO()

    def forward(self, inputs):
        if self.noting:
            self.helper.figure = self.layers[0].bias.sum().item()
            self.file = io.StringIO(str(self.helper.figure))
        if self.noting == "for good":
            self.helper.file = None
        return super().forward(inputs)


def test_attributes_keep_nothing_of_the_iterates_and_padding_gets_no_noise():
    trainer, model = fitted(bare(2), Noting(), max_steps=1)
    model.noting = True
    trainer.unlearn([1])
    assert (model.helper.figure, model.file.getvalue()) == (0.0, "")
    assert model.words.weight.ne(0).sum(dim=1).tolist() == [2, 0, 2]
    model.noting = "for good"
    with pytest.raises(UnlearningError, match="wrote to 'helper'"):
        trainer.unlearn([2])


def test_exactly_the_certified_steps_are_taken(monkeypatch):
    trainer, _ = fitted(bare(3), Net(2), max_steps=1, accumulate_grad_batches=2)
    sizes, training_step, step = [], Net.training_step, NoisyDescent.step
    monkeypatch.setattr(Net, "training_step", lambda *given: sizes.append(len(given[1][0])) or training_step(*given))
    trainer.unlearn([1])
    assert sizes == [8] * 6
    monkeypatch.setattr(NoisyDescent, "step", lambda self: step(self) if self.steps < 2 else None)
    with pytest.raises(UnlearningError, match="Only 2 of 3"):
        trainer.unlearn([2])
