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


class Keeping(Centring):
    """Counts, collects and anneals, and none of that comes from the rows into the loss."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs = [*getattr(self, "outputs", ()), torch.stack([outputs["loss"]] * 2)]
        self.mean += 0.01


@pytest.mark.parametrize("model", [InTheStep, InAHook])
def test_a_loss_that_remembers_earlier_batches_is_refused(model):
    with pytest.raises(UnlearningError, match=r"earlier batches|other rows of its batch"):
        fitted(PrivateTraining(**BUDGET), model())


def test_bookkeeping_and_schedules_are_not():
    trainer, model = fitted(PrivateTraining(**BUDGET), Keeping())
    with pytest.warns(UserWarning, match="'outputs' were computed from the rows"):
        trainer.unlearn([1]).verify(model)
