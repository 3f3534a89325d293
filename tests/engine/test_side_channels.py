"""State beside the weights, through which a forgotten row could still reach the new model or its files."""

from collections import Counter, defaultdict
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_unlearn import NoisyFinetune, Retrain, UnlearnableModule, UnlearningError
from lightning_unlearn.cli import main
from tests.support import Net, People, fitted, loader, same_bits, state_of, trainer_for


class Shifted(People):
    """Worlds that differ in row 1 alone."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values + self.shift * (index == 1), label


class Pacer(L.Callback):
    """Scales the learning rate by the worst loss that it has seen."""

    def __init__(self):
        self.seen = {"losses": []}

    def on_train_batch_end(self, trainer, model, outputs, *args):
        self.seen["losses"].append(outputs["loss"].item())
        trainer.optimizers[0].param_groups[0]["lr"] = 0.02 / max(self.seen["losses"])


@pytest.mark.parametrize("new_trainer", [False, True])
def test_a_callback_starts_without_what_it_saw(new_trainer):
    ends = []
    for shift in (0.0, 30.0):
        torch.manual_seed(0)
        method, pacer, data = Retrain(anchor="initial"), Pacer(), loader(Shifted(shift))
        trainer, model = fitted(method, None, data, pacer)
        trainer = trainer_for(method, pacer) if new_trainer else trainer
        assert "Pacer" in str(trainer.unlearn([1], model=model, train_dataloaders=data).assumptions)
        ends.append(state_of(model))
    assert same_bits(*ends)


class RestoreBest(L.Callback):
    def __init__(self, saver):
        self.saver = saver

    def on_train_end(self, trainer, model):
        model.load_state_dict(torch.load(self.saver.best_model_path)["state_dict"])


def test_a_callback_restores_the_best_checkpoint_of_the_new_training():
    saver = ModelCheckpoint("mine", monitor="train_loss")
    trainer, model = fitted(Retrain(), None, None, saver, RestoreBest(saver))
    old = state_of(model)
    trainer.unlearn([1]).verify(model)
    assert not same_bits(model, old)


@pytest.mark.parametrize("hook", ["on_train_end", "on_train_epoch_end"])
def test_a_callback_that_loads_the_old_model_voids_the_run(hook):
    def restore(trainer, model):
        if Path("old.ckpt").exists():
            model.load_state_dict(torch.load("old.ckpt")["state_dict"])

    trainer, _ = fitted(Retrain(), None, None, L.pytorch.callbacks.LambdaCallback(**{hook: restore}))
    trainer.save_checkpoint("old.ckpt")
    with pytest.raises(UnlearningError, match="weights were replaced"):
        trainer.unlearn([1])


def test_an_anchor_built_around_a_trained_layer_is_refused():
    backbone = nn.Linear(6, 16)

    def make():
        return UnlearnableModule(nn.Sequential(backbone, nn.Linear(16, 3)))

    trainer, model = fitted(Retrain(anchor=make), make())
    with pytest.raises(UnlearningError, match=r"shares 'model\.0\.weight'"):
        trainer.unlearn([1])
    with pytest.raises(UnlearningError, match=r"trained values of 'model\.0\.weight'"):
        trainer_for(Retrain(anchor=make())).unlearn([1], model=model, train_dataloaders=loader())


def test_an_anchor_from_this_training_is_refused():
    _, model = fitted(Retrain(), None, None, ModelCheckpoint("mine", "{epoch}", save_top_k=-1))
    with pytest.raises(UnlearningError, match="checkpoint of this model's training"):
        trainer_for(Retrain(anchor=torch.load("mine/epoch=0.ckpt"))).unlearn(
            [1], model=model, train_dataloaders=loader()
        )


@pytest.mark.parametrize("kind", [float, torch.tensor, lambda value: np.full(1, value)], ids=["float", "0-d", "array"])
def test_a_statistic_in_a_plain_attribute_is_named(kind):
    class Scaling(Net):
        def forward(self, inputs):
            self.peak = kind(inputs.max().item())
            return super().forward(inputs)

    model = Scaling()
    model.peak, model.constant = kind(1.0), 0.5
    (assumption,) = fitted(Retrain(anchor="zero"), model)[0].unlearn([1]).assumptions
    assert "(peak)" in assumption


def test_an_old_optimizer_is_refused_under_another_trainer():
    network = nn.Linear(6, 3)
    optimizer = torch.optim.Adam(network.parameters())
    _, model = fitted(Retrain(), UnlearnableModule(network, optimizer=lambda _: optimizer))
    with pytest.raises(UnlearningError, match="returned the optimizer"):
        trainer_for(Retrain()).unlearn([1], model=model, train_dataloaders=loader())


def test_nested_containers_keep_nothing_of_the_noisy_iterates():
    class Recording(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.curves["train"].append(loss.item())
            self.counts["steps"] += 1
            return loss

    model = Recording()
    model.curves, model.counts = defaultdict(list), Counter()
    fitted(NoisyFinetune(epsilon=1.0, delta=1e-5, recovery_epochs=0), model)[0].unlearn([1])
    assert not model.curves and not model.counts


def test_no_old_metric_or_moment_reaches_a_new_checkpoint():
    class Saving(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["loss"] = self.trainer.callback_metrics["train_loss"].item()

    method = Retrain()
    first, model = fitted(method, Saving())
    old = first.callback_metrics["train_loss"].item()
    first.unlearn([1])
    assert torch.load(method.checkpoint_path)["loss"] != old

    first, model = fitted(Retrain())
    trainer_for(Retrain()).unlearn([1], model=model, train_dataloaders=loader())
    first.save_checkpoint("release.ckpt")
    assert torch.load("release.ckpt")["optimizer_states"] == []


def test_a_checkpoint_saved_during_a_recovery_is_a_leftover_of_the_next_request():
    class Saver(L.Callback):
        def on_train_end(self, trainer, model):
            trainer.save_checkpoint(f"mine/{len(trainer.train_dataloader.dataset)}.ckpt")

    trainer, _ = fitted(Retrain(dirpath="lineage"), None, None, Saver())
    trainer.unlearn([1])
    assert "../mine/47.ckpt" in trainer.unlearn([2]).leftovers


def test_history_reports_a_purge_that_failed(monkeypatch, capsys):
    trainer, _ = fitted(Retrain(dirpath="lineage", purge_checkpoints=True), None, None, ModelCheckpoint("mine", "old"))
    unlink = Path.unlink

    def read_only(path, **options):
        if path.name == "old.ckpt":
            raise PermissionError(13, "Permission denied", str(path))
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(UnlearningError):
        patch.setattr(Path, "unlink", read_only)
        trainer.unlearn([1])
    assert main(["history", "lineage", "--id", "1"]) == 1 and "old.ckpt" in capsys.readouterr().out
    trainer.unlearn([1])
    assert main(["history", "lineage"]) == 0 and not Path("mine/old.ckpt").exists()


def test_a_new_trainer_warns_of_an_old_checkpoint():
    trainer, _ = fitted(Retrain(), None, None, ModelCheckpoint("mine", "old", save_weights_only=True))
    trainer.unlearn([1])
    with pytest.warns(UserWarning, match="before a request"):
        trainer_for(Retrain()).test(Net(), loader(), ckpt_path="mine/old.ckpt", verbose=False)
