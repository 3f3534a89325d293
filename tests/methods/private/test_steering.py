"""Stops, rates and checkpoints that were chosen from the data."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, EarlyStopping, LearningRateFinder, ModelCheckpoint, Timer
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset
from torchmetrics import MeanMetric

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET, At, Classifier, flat, held_out, loader, stop
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*no `val_dataloader`", "ignore:Be aware that when using", "ignore:You're resuming", "ignore:.*is not empty"
)

private, langevin = partial(PrivateTraining, **BUDGET), partial(Langevin, **BUDGET, noise_seed=0, snapshots=3)
FAST = {"max_epochs": 3}  # of two steps


def rows():
    return loader(30)


class Plans(Classifier):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # builds the loader before a checkpoint's loops are restored
        return super().configure_optimizers()


@pytest.mark.parametrize("then", ["request", "resume", "same trainer", "new fit"])
def test_a_replay_does_not_tell_where_training_stopped(then):
    def run(step):
        model, trainer = Plans(), trainer_for(langevin(), At(step, stop), **FAST)
        trainer.fit(model, rows())
        trainer.save_checkpoint("stopped.ckpt")
        if then != "request":
            trainer = trainer if then == "same trainer" else trainer_for(langevin(), **FAST)
            trainer.fit(model, rows(), ckpt_path="stopped.ckpt" if then == "resume" else None)
        certificate = trainer.unlearn(range(30))
        assert certificate.epsilon == 0
        return certificate.parameters, flat(model).tolist()

    early, late = run(1), run(4)
    assert early == late
    assert early[0]["steps"] == early[0]["train_steps"] == (12 if then == "new fit" else 6)


class Counts(Timer):
    """A step takes a second."""

    seconds = 0

    def on_train_batch_start(self, *_):
        self.seconds += 1

    def time_elapsed(self, stage=None):
        return self.seconds


@pytest.mark.parametrize("stopper", [lambda: At(5, stop), lambda: Counts("00:00:00:05")])
def test_the_step_of_a_stop_is_no_place_to_go_back_to(stopper):
    def parameters(*callbacks):
        trainer = trainer_for(langevin(expected_forget=8, snapshots=2), *callbacks, **FAST)
        trainer.fit(Classifier(), rows())
        return trainer.unlearn(range(8)).parameters, trainer.unlearn([8]).parameters

    assert parameters(stopper()) == parameters()


def test_after_a_request_the_trainer_that_stopped_cannot_go_on():
    model, trainer = Classifier(), trainer_for(langevin(), At(2, stop), **FAST)
    trainer.fit(model, rows())
    trainer.unlearn(range(30))
    with pytest.raises(UnlearningError, match="new Trainer"):
        trainer.fit(model, rows())


class Scored(Classifier):
    """Its `score` is least after the epoch `best`."""

    def __init__(self, best=0, hook="on_validation_epoch_end"):
        super().__init__()
        setattr(self, hook, lambda: self.log("score", float(abs(self.current_epoch - best))))


@pytest.mark.parametrize("resumed", [True, False])
def test_going_on_from_the_best_checkpoint_does_not_tell_which_it_was(resumed):
    def parameters(best):
        model, saver = Scored(best), ModelCheckpoint(f"saved-{best}", monitor="score")
        trainer_for(langevin(), saver, **FAST).fit(model, rows(), held_out())
        model.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
        trainer = trainer_for(langevin(), **FAST)
        trainer.fit(model, rows(), ckpt_path=saver.best_model_path if resumed else None)
        return trainer.unlearn(range(30)).parameters

    first = parameters(0)
    assert first == parameters(1)
    assert first["train_steps"] == 12


def test_a_checkpoint_that_a_training_metric_picked_is_never_certified():
    model, saver = Scored(hook="on_train_epoch_end"), ModelCheckpoint("saved", monitor="score")
    last = []

    def restore_the_best():
        last.append(flat(model))
        model.load_state_dict(torch.load(saver.best_model_path)["state_dict"])

    model.on_train_end = restore_the_best
    trainer = trainer_for(private(), saver, **FAST)
    trainer.fit(model, rows())
    with pytest.raises(UnlearningError, match="picked as the best"):
        trainer_for(private()).fit(model, rows())
    with pytest.warns(UserWarning, match="picked as the best"):
        trainer.unlearn([0], ckpt_path="best")
    assert torch.equal(flat(model), last[0])


class Plateaus(Classifier):
    def __init__(self, monitor):
        super().__init__()
        self.monitor, self.mean = monitor, MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean.update(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("epoch_loss", self.mean.compute())

    def on_validation_epoch_end(self):
        self.log("shared_metric", self.mean)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.monitor}


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize("monitor", ["epoch_loss", "shared_metric"])
def test_a_schedule_on_a_training_metric_from_another_hook_is_refused(monitor):
    trainer = trainer_for(private(), **FAST)
    with pytest.raises(UnlearningError, match=f"'{monitor}', which is computed during training"):
        trainer.fit(Plateaus(monitor), rows(), held_out())
    assert trainer.global_step == 2
    with pytest.raises(UnlearningError, match="No bound covers"):
        trainer.unlearn([0])


@pytest.mark.parametrize(("watched", "refused"), [(range(39, 60), True), (range(40, 60), False)])
def test_validation_rows_may_steer_only_if_they_are_held_out(watched, refused):
    model, data = Classifier(), loader().dataset
    trainer = trainer_for(private(), EarlyStopping("val_loss"))
    loaders = [DataLoader(Subset(data, part), 20) for part in (range(40), watched)]
    if refused:
        with pytest.raises(UnlearningError, match="training rows too"):
            trainer.fit(model, *loaders)
        assert not model.served
    else:
        trainer.fit(model, *loaders)
        assert trainer.unlearn([0]).kind == "certified"


class StopsItself(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.trainer.should_stop = bool(loss < 0.1)
        return loss


class SetsItsRate(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.optimizers().param_groups[0]["lr"] = loss.item()
        return loss


@pytest.mark.parametrize(("model", "message"), [(StopsItself, "should_stop"), (SetsItsRate, "writes to 'lr'")])
def test_a_step_that_steers_by_its_loss_is_refused(model, message):
    with pytest.raises(UnlearningError, match=message):
        trainer_for(private()).fit(model(), rows())


@pytest.mark.parametrize("method", [private, langevin])
def test_lightnings_tuners_are_refused(method):
    model = Classifier()
    model.lr, model.batch_size, model.train_dataloader = 0.1, 30, rows
    for finder in (LearningRateFinder, BatchSizeFinder):
        with pytest.raises(UnlearningError, match=finder.__name__):
            trainer_for(method(), finder()).fit(model)
    with pytest.raises(UnlearningError, match="LearningRateFinder"):
        Tuner(trainer_for(method())).lr_find(model, rows())
    assert not model.served
