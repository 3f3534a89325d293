"""The ways in which the old model could come back."""

import copy
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import Subset
from torchmetrics import MeanMetric

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from tests.support import Net, People, fitted, loader, same_bits, state_of, trainer_for


def noisy(**options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, **options)


@pytest.mark.filterwarnings("ignore:.*was called without a model")
@pytest.mark.parametrize("ckpt_path", [None, "best", "last"])
def test_best_and_last_are_the_clean_checkpoint(ckpt_path):
    trainer, model = fitted(noisy(), None, None, ModelCheckpoint(save_last=True))
    certificate = trainer.unlearn([1])
    trainer.test(dataloaders=loader(), ckpt_path=ckpt_path, verbose=False)
    certificate.verify(model)


def test_loading_an_old_checkpoint_warns_and_is_not_trained_on():
    trainer, model = fitted(noisy(), None, None, ModelCheckpoint("mine", "old"))
    trainer.unlearn([1])
    with pytest.warns(UserWarning, match="from before a request"):
        trainer.test(model, loader(), ckpt_path="mine/old.ckpt", verbose=False)
    with pytest.raises(UnlearningError, match="from before a recorded request"):
        fitted(noisy(), model)


def test_old_weights_under_a_new_stamp_are_known_for_old():
    trainer, model = fitted(noisy())
    old = copy.deepcopy(model.state_dict())
    trainer.unlearn([1])
    model.load_state_dict(old)
    trainer.save_checkpoint("resaved.ckpt")
    with pytest.raises(UnlearningError, match="from before a recorded request"):
        trainer_for(noisy(), max_epochs=3).fit(Net(), loader(), ckpt_path="resaved.ckpt")


def test_further_training_on_the_same_trainer_keeps_the_clean_checkpoint():
    method = noisy(dirpath="mine/lineage")
    trainer, model = fitted(method, None, None, ModelCheckpoint("mine", save_last=True))
    certificate = trainer.unlearn([1])
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, loader(People(erased={1})))
    certificate.verify(method.checkpoint_path)
    with pytest.raises(UnlearningError, match="changed since the latest certificate"):
        trainer.unlearn([1])


CALLBACKS = {
    "none": list,
    "moving average": lambda: [EMAWeightAveraging(decay=0.9)],
    "stochastic average": lambda: [StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=1)],
    "early stopping": lambda: [
        EarlyStopping("val_loss", patience=1, min_delta=0.3),
        ModelCheckpoint(monitor="val_loss"),
    ],
}


@pytest.mark.parametrize("callbacks", CALLBACKS.values(), ids=CALLBACKS.keys())
def test_retraining_equals_a_fresh_run_bit_for_bit(callbacks):
    """So no average, best score, Adam moment, statistic or validation row of the old run is in it."""
    flags = {"max_epochs": 5, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    people, model = People(), Net(norm=True)
    fresh = copy.deepcopy(model)
    trainer = trainer_for(Retrain(anchor="initial"), *callbacks(), **flags)
    trainer.fit(model, loader(people), loader(Subset(people, range(12))))
    people.erased = {1, 2}
    certificate = trainer.unlearn([1, 2])

    kept = [row for row in range(48) if row not in (1, 2)]
    trainer_for(*callbacks(), **flags).fit(fresh, loader(Subset(people, kept)), loader(Subset(people, kept[:10])))
    assert same_bits(model, fresh)
    assert not Path(trainer.callbacks[0].dirpath, "scratch").exists()

    trainer.save_checkpoint("after.ckpt")
    certificate.verify("after.ckpt")
    saved = torch.load("after.ckpt", weights_only=False)
    assert saved["optimizer_states"] == saved["lr_schedulers"] == [] and "current_model_state" not in saved
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_callback_that_holds_tensors_is_refused():
    class HomeMadeAverage(L.Callback):
        def on_train_end(self, trainer, model):
            self.shadow = {"model": [copy.deepcopy(model.layers)]}

    trainer, _ = fitted(noisy(), None, None, HomeMadeAverage())
    with pytest.raises(UnlearningError, match="HomeMadeAverage holds a tensor in `shadow`"):
        trainer.unlearn([1])


def test_a_copy_of_a_callback_starts_as_the_callback_did():
    counts = []

    class Counter(L.Callback):
        def __init__(self):
            self.losses = []

        def on_train_batch_end(self, trainer, model, outputs, *args):
            self.losses.append(outputs["loss"])

        def on_train_end(self, trainer, model):
            counts.append(len(self.losses))

    trainer, _ = fitted(noisy(), None, None, Counter())
    trainer.unlearn([1])
    trainer.unlearn([2])
    assert counts == [12, 12, 12]


def test_batch_norm_statistics_are_those_of_the_last_iterate_on_retained_rows():
    people = People(range(41))
    trainer, model = fitted(noisy(recovery_epochs=0), Net(norm=True), loader(people, drop_last=True))
    model.layers[1].running_mean.fill_(1e6)
    trainer.unlearn([40])
    inputs = model.layers[0](torch.stack([people[row][0] for row in range(40)]))
    torch.testing.assert_close(model.layers[1].running_mean, inputs.mean(0).detach())
    assert model.layers[1].momentum == 0.1 and model.layers[1].num_batches_tracked == 5


class Remembering(Net):
    """Keeps a sum of its inputs in a buffer, in one that is not saved, and in extra state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6))
        self.register_buffer("unsaved", torch.zeros(6), persistent=False)
        self.largest = 0.0
        self.mean_loss = MeanMetric()

    def get_extra_state(self):
        return {"largest": self.largest}

    def set_extra_state(self, state):
        self.largest = state["largest"]

    def training_step(self, batch, batch_idx):
        self.total += batch[0].sum(0)
        self.unsaved += batch[0].sum(0)
        self.largest = max(self.largest, batch[0].max().item())
        self.mean_loss.update(batch[0].sum())
        return super().training_step(batch, batch_idx)


class Outlier(People):
    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values + 1e6 * (index == 1), label


@pytest.mark.parametrize("flags", [{}, {"strategy": "ddp_fork", "devices": 2}], ids=["one process", "fork"])
def test_buffers_and_extra_state_are_reset_or_refused(flags):
    data = loader(Outlier())
    _, model = fitted(noisy(anchor="fresh"), Remembering(), data)
    with pytest.raises(UnlearningError, match=r"resets 'total', 'unsaved', '_extra_state'"):
        trainer_for(noisy()).unlearn([1], model=model, train_dataloaders=data)
    with pytest.raises(UnlearningError, match="declared public, but have changed"):
        trainer_for(noisy(public="total")).unlearn([1], model=model, train_dataloaders=data)

    method = noisy(anchor=Remembering)
    certificate = trainer_for(method, **flags).unlearn([1], model=model, train_dataloaders=data)
    assert max(model.total.max(), model.unsaved.max(), model.largest) < 1e4 and model.mean_loss.update_count == 0
    certificate.verify(model)
    certificate.verify(method.checkpoint_path)

    loaded = Remembering.load_from_checkpoint(method.checkpoint_path)
    assert trainer_for(noisy()).unlearn([1], model=loaded) == certificate
    assert same_bits(loaded, model)


def test_a_parameter_that_no_initialiser_resets_is_refused():
    model = Net()
    model.class_token = nn.Parameter(torch.zeros(4))
    trainer, _ = fitted(Retrain(anchor="fresh"), model)
    weights = state_of(model)
    with pytest.raises(UnlearningError, match=r"'class_token'.*`anchor`"):
        trainer.unlearn([1])
    assert same_bits(model, weights)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_end", "on_fit_end"])
@pytest.mark.parametrize("method", [noisy, Retrain])
def test_a_hook_that_loads_old_weights_voids_the_run(hook, method):
    def load_old(self):
        if Path("old.pt").exists():
            self.load_state_dict(torch.load("old.pt"))

    trainer, model = fitted(method(), type("Restoring", (Net,), {hook: load_old})())
    torch.save(model.state_dict(), "old.pt")
    with pytest.raises(UnlearningError, match=hook):
        trainer.unlearn([1])


def test_a_hook_may_load_the_best_checkpoint_of_the_recovery():
    class Best(Net):
        def on_fit_end(self):
            self.load_state_dict(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])

    worst_is_best = ModelCheckpoint(monitor="train_loss", mode="max")
    trainer, model = fitted(noisy(), Best(), None, worst_is_best)
    old = state_of(model)
    trainer.unlearn([1]).verify(model)
    assert not same_bits(model, old)


def test_a_copy_of_the_weights_on_the_module_is_refused_and_other_tensors_are_listed():
    trainer, model = fitted(noisy())
    model.best, model.class_weights = copy.deepcopy(model.state_dict()), torch.ones(3)
    with pytest.raises(UnlearningError, match="`best` looks like a copy"):
        trainer.unlearn([1])
    model.best = None
    assert any("class_weights" in sentence for sentence in trainer.unlearn([1]).assumptions)


def test_an_optimizer_that_is_used_again_is_refused():
    class Reusing(Net):
        optimizer = None

        def configure_optimizers(self):
            self.optimizer = self.optimizer or super().configure_optimizers()
            return self.optimizer

    trainer, _ = fitted(Retrain(), Reusing())
    with pytest.raises(UnlearningError, match="optimizer that trained the old model"):
        trainer.unlearn([1])


def test_nothing_of_the_noisy_iterates_stays_on_the_module():
    class Collecting(Net):
        def __init__(self):
            super().__init__()
            self.losses, self.last = [], None

        def training_step(self, batch, batch_idx):
            self.last = super().training_step(batch, batch_idx)
            self.losses.append(self.last.item())
            return self.last

    trainer, model = fitted(noisy(recovery_epochs=0), Collecting())
    trainer.unlearn([1])
    assert model.losses == [] and model.last is None and not trainer.callback_metrics


def test_a_slurm_checkpoint_is_not_resumed(monkeypatch):
    method = Retrain()
    trainer, _ = fitted(method)
    trainer.save_checkpoint("hpc_ckpt_1.ckpt")
    monkeypatch.setattr(SLURMEnvironment, "detect", staticmethod(lambda: True))
    monkeypatch.setenv("SLURM_JOB_NAME", "bash")
    certificate = trainer.unlearn([1])
    assert method.cost["training_steps"] == 12
    assert certificate.leftovers == ("../../../hpc_ckpt_1.ckpt",)


def test_persistent_workers_serve_no_forgotten_row():
    largest = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            largest.append(batch[0].max().item())
            return super().training_step(batch, batch_idx)

    trainer, _ = fitted(noisy(), Watching(), loader(Outlier(), num_workers=1, persistent_workers=True))
    assert max(largest) > 1e5
    largest.clear()
    trainer.unlearn([1])
    assert 0 < max(largest) < 10
