"""State in plain attributes, through which one row could move the gradients of others."""

import pytest
import torch

from lightning_unlearn import PrivateTraining, UnlearningError
from tests.contract.cases import BUDGET
from tests.support import Net, fitted


class Centring(Net):
    mean = 0.0

    def forward(self, inputs):
        return super().forward(inputs - self.mean)


class InTheStep(Centring):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean = float(batch[0].mean())
        return loss


class InAHook(Centring):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.mean = batch[0].mean(0)


class BeforeTheStep(Centring):
    def on_train_batch_start(self, batch, batch_idx):
        self.mean = float(batch[0].max())


class Pacing(Net):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = float(outputs["loss"]) / 100


class PacingByEpoch(Net):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = float(self.trainer.callback_metrics["train_loss"]) / 100


class Keeping(Centring):
    """Sets up, collects and warms up, and none of that comes from the rows into the loss."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs = [*getattr(self, "outputs", ()), torch.stack([outputs["loss"]] * 2)]

    def on_fit_start(self):
        self.mean = torch.ones(6)

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.001 * (self.global_step + 1)


@pytest.mark.parametrize("model", [InTheStep, InAHook, BeforeTheStep, Pacing, PacingByEpoch])
def test_a_step_that_earlier_batches_steer_is_refused(model):
    with pytest.raises(UnlearningError, match=r"earlier batches|other rows of its batch|changed the optimizer"):
        fitted(PrivateTraining(**BUDGET), model())


def test_bookkeeping_and_schedules_are_not():
    trainer, model = fitted(PrivateTraining(**BUDGET), Keeping())
    with pytest.warns(UserWarning, match="'outputs' were computed from the rows"):
        certificate = trainer.unlearn([1])
    assert model.mean.tolist() == [1] * 6 and "attributes (mean) carry nothing" in str(certificate.assumptions)
