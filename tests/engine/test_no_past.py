"""A request's model is the same whatever the forgotten row held: its draws, scales and rates have no past."""

import copy
import random
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.tuner.lr_finder import _LRFinder
from torch import nn

from lightning_unlearn import NoisyFinetune, Retrain, UnlearnableModule
from lightning_unlearn.engine.leftovers import without_figures
from lightning_unlearn.mechanisms.generators import reseed
from tests.contract.cases import BUDGET
from tests.support import Net, People, fitted, loader, same_bits, state_of, trainer_for

GLOBAL = np.random.default_rng()


def jitter():
    return GLOBAL.random()


class Augmented(People):
    """Row 1 draws `extra` more numbers from every generator there is."""

    def __init__(self, extra):
        super().__init__()
        GLOBAL.bit_generator.state = np.random.default_rng(0).bit_generator.state
        own = np.random.RandomState(0)
        self.extra, self.python, self.torch = extra, random.Random(0), torch.Generator().manual_seed(0)
        self.enclosed = lambda: own.rand()

    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        for _ in range(1 + self.extra * (index == 1)):
            draws = [random.random(), np.random.rand(), float(torch.rand(())), jitter()]
            draws += [self.python.random(), self.enclosed(), float(torch.rand((), generator=self.torch))]
        return values + sum(draws) / 10, label


@pytest.mark.parametrize("method", [Retrain, lambda: NoisyFinetune(**BUDGET, noise_seed=0, model_clip=1e-30)])
def test_no_generator_remembers_the_forgotten_row(method):
    ends = []
    for extra in (0, 3):
        L.seed_everything(0)
        data = Augmented(extra)
        trainer, model = fitted(method(), None, loader(data, shuffle=True, generator=data.torch))
        state = torch.get_rng_state()
        trainer.unlearn([1])
        assert torch.equal(state, torch.get_rng_state())
        ends.append(state_of(model))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-20)


def test_twin_generators_stay_twins_and_others_stay_apart():
    for make in (torch.Generator().manual_seed, np.random.default_rng, np.random.RandomState, random.Random):
        generators = [copy.deepcopy(make(seed)) for seed in (7, 7, 8)]
        reseed(generators, 0)
        a, b, c = (float(torch.rand((), generator=g)) if type(g) is torch.Generator else g.random() for g in generators)
        assert a == b != c


class Reseeding(People):
    """As transforms do that give an image and its mask the same crop."""

    def __getitem__(self, index):
        torch.manual_seed(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(("rows", "repeats"), [(People, True), (Reseeding, False)])
def test_a_request_starts_from_the_seed_that_torch_got_unless_the_rows_gave_it(rows, repeats):
    ends = []
    for _ in range(2):
        torch.manual_seed(0)
        trainer, model = fitted(Retrain(anchor="fresh"), None, loader(rows()))
        trainer.unlearn([1])
        ends.append(state_of(model))
    assert same_bits(*ends) == repeats


def test_persistent_workers_start_anew():
    data = loader(People(range(100, 108)), num_workers=1, persistent_workers=True)
    trainer, _ = fitted(Retrain(), max_epochs=1)
    old = iter(data)
    trainer.unlearn([1], val_dataloaders=data)
    assert data._iterator is not old


@pytest.mark.parametrize("resumed", [False, True])
def test_the_loss_scale_starts_where_the_user_put_it(resumed):
    scales = []

    class Noting(Net):
        def on_train_start(self):
            scales.append(self.trainer.precision_plugin.scaler.get_scale())

    def scaled(epochs):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        return trainer_for(Retrain(), plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=epochs)

    (trainer := scaled(1)).fit(Noting(), loader())
    if resumed:
        trainer.save_checkpoint("half.ckpt")
        (trainer := scaled(2)).fit(Noting(), loader(), ckpt_path="half.ckpt")
    assert trainer.precision_plugin.scaler.get_scale() > 4
    trainer.unlearn([1])
    assert scales[-1] == trainer.precision_plugin.scaler.get_scale() == 4


class Tunable(Net):
    def __init__(self):
        super().__init__()
        self.lr = 0.02

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Loud(People):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values * (self.factor if index == 1 else 1), label


@pytest.mark.parametrize("as_callback", [False, True])
def test_a_learning_rate_is_found_again_on_the_retained_rows(as_callback, monkeypatch):
    monkeypatch.setattr(_LRFinder, "suggestion", lambda self: 0.01 / self.results["loss"][0])  # finer than its grid
    before, after, search = [], [], {"min_lr": 1e-6, "max_lr": 1e-2, "early_stop_threshold": None}
    for factor in (1, -30):
        L.seed_everything(0)
        model, data = Tunable(), loader(Loud(factor), batch_size=48)
        finders = [LearningRateFinder(**search, num_training_steps=4)] * as_callback
        trainer = trainer_for(Retrain(), *finders, max_epochs=4)
        if not as_callback:
            Tuner(trainer).lr_find(model, data, **search, num_training=4)
        trainer.fit(model, data)
        before.append(model.lr)
        trainer.unlearn([1])
        after.append((model.lr, state_of(model)))
    assert before[0] != before[1]
    assert after[0][0] == after[1][0] != 0.02 and same_bits(after[0][1], after[1][1])


def test_a_limit_that_a_hook_set_from_the_old_model_is_not_inherited():
    class Extending(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            trainer.fit_loop.max_epochs = 3 if batch[0].abs().max() > 100 else trainer.max_epochs

    trainer, _ = fitted(method := Retrain(), None, loader(Loud(300)), Extending(), max_epochs=1)
    assert trainer.global_step == 18
    trainer.unlearn([1])
    assert method.cost["training_steps"] == 6


def test_a_callback_starts_without_the_statistics_in_its_helpers():
    peaks = []

    class Meter(L.Callback):
        def __init__(self):
            self.helper, self.scalar = SimpleNamespace(peak=0.0, array=np.zeros(1)), torch.zeros(())

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            peak = float(batch[0].max())
            self.helper.peak += peak
            self.helper.array += peak
            self.scalar += peak
            self.clock.steps += 1

        def on_train_end(self, trainer, model):
            peaks.append(max(self.helper.peak, self.helper.array[0], float(self.scalar)))

    model, meter = Net(), Meter()
    model.clock = meter.clock = SimpleNamespace(steps=0)  # which they must go on sharing
    trainer, _ = fitted(Retrain(), model, loader(Loud(1e6)), meter)
    trainer.unlearn([1])
    assert peaks[0] > 1e6 and peaks[1] < 100 and model.clock.steps == 12


@pytest.mark.parametrize(
    ("callbacks", "name"),
    [
        (lambda: [ModelCheckpoint("mine", "{epoch}-{train_loss:.4f}")], "epoch=*-train_loss=*.ckpt"),
        (lambda: [ModelCheckpoint("mine", "loss{train_loss:.0e}", auto_insert_metric_name=False)], "loss*.ckpt"),
        (lambda: [ModelCheckpoint("mine", monitor="train_loss")], "epoch=*-step=*.ckpt"),
        (lambda: [ModelCheckpoint("mine"), EarlyStopping("train_loss")], "epoch=*-step=*.ckpt"),
    ],
)
def test_leftovers_hold_no_figure_of_the_old_model(callbacks, name):
    trainer, _ = fitted(method := Retrain(dirpath="lineage"), None, None, *callbacks())
    (pattern,) = trainer.unlearn([1]).leftovers
    assert pattern == f"../mine/{name}" and len([*method.dirpath.glob(pattern)]) == 1


@pytest.mark.parametrize("value", ["0.1234", "-0.5", "93", "1e-05", "nan", "-inf"])
def test_any_logged_value_is_masked(value):
    assert without_figures(f"run_2/epoch=3-val/loss={value}.ckpt", steered=False) == "run_2/epoch=3-val/loss=*.ckpt"


def test_noise_leaves_the_padding_of_an_embedding_alone():
    model = UnlearnableModule(nn.Sequential(nn.EmbeddingBag(9, 4, padding_idx=2), nn.Linear(4, 2)))
    rows = torch.utils.data.TensorDataset(torch.randint(9, (32, 5)), torch.arange(32) % 2)
    trainer, _ = fitted(NoisyFinetune(**BUDGET, anchor="zero", recovery_epochs=0), model, loader(rows))
    with torch.no_grad():
        model.model[0].weight[2] = 5  # whatever the old model kept there
    trainer.unlearn([1])
    assert (model.model[0].weight != 0).all(1).tolist() == [row != 2 for row in range(9)]
    assert not model.model[0].weight[2].any()
