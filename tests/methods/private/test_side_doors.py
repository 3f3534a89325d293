"""Ways around the clip, the noise and the count of steps, and ordinary setups that come close to them."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.multiprocessing import ProcessRaisedException
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET, ROWS, At, Classifier, flat, loader, stop
from tests.methods.private.test_row_gradients import Net, check
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:Be aware that when using")

private = partial(PrivateTraining, **BUDGET)


class ShufflesByRank(Classifier):
    def train_dataloader(self):
        return DataLoader(Subset(loader().dataset, torch.arange(ROWS).roll(self.global_rank).tolist()), 30)


def test_ranks_that_order_the_rows_differently_are_refused():
    """Each would take its share of the same places, and so half of the rows twice in every step."""
    with pytest.raises(ProcessRaisedException, match="different orders"):
        trainer_for(private(), devices=2, strategy="ddp_fork").fit(ShufflesByRank())


class Averages(Classifier):
    average = None

    def on_train_batch_end(self, *_):
        weight = self.net[0].weight.detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.01)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average


def test_a_copy_of_the_dropped_steps_cannot_reach_the_clean_checkpoint():
    model, trainer = Averages(), trainer_for(Langevin(**BUDGET))
    trainer.fit(model, loader())
    average = model.average
    assert trainer.unlearn([0]).parameters["steps"] == 0
    assert model.average is None  # as before the fit
    model.kept = average
    with pytest.raises(UnlearningError, match="`kept` looks like a copy"):
        trainer.unlearn(range(20))
    model.kept = None
    assert trainer.unlearn(range(20)).epsilon == 0


class CentresItself(Classifier):
    ready = False

    def training_step(self, batch, batch_idx):
        if not self.ready:
            self.net[0].bias.data, self.ready = -F.linear(batch[0], self.net[0].weight.data).mean(0), True
        return super().training_step(batch, batch_idx)


class Constrained(Classifier):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data = self.net[0].weight.data.renorm(2, 0, 0.1)
        return super().training_step(batch, batch_idx)


def test_a_step_may_write_to_its_weights_but_not_from_the_rows():
    model = CentresItself()
    with pytest.raises(UnlearningError, match=r"writes to 'net\.0\.bias'"):
        trainer_for(private()).fit(model, loader())
    assert torch.equal(flat(model), flat(Classifier()))

    trainer = trainer_for(private())
    trainer.fit(Constrained(), loader())
    assert trainer.unlearn([0]).parameters["steps"] == 12


def test_an_ordinary_training_cannot_be_resumed_as_a_private_one():
    saver = ModelCheckpoint("saved")
    trainer_for(saver, max_epochs=1).fit(Classifier(), loader())
    with pytest.raises(UnlearningError, match="6 steps"):
        trainer_for(private()).fit(Classifier(), loader(), ckpt_path=saver.best_model_path)


def test_a_later_fit_keeps_the_assumption_on_an_earlier_stop():
    model = Classifier()
    trainer_for(private(total_steps=15), At(3, stop)).fit(model, loader())
    trainer = trainer_for(private())
    trainer.fit(model, loader())
    certificate = trainer.unlearn([0])
    assert certificate.parameters["stretches"] == [[15, 1]]  # the later fit used up what the stop had left
    assert any("ended a fit before its plan" in sentence for sentence in certificate.assumptions)


class WarmsUp(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_after_a_warm_up_from_zero_fresh_weights_do_not_pass_for_trained_ones():
    model, fresh = WarmsUp(), WarmsUp()
    trainer_for(private(dirpath="lineage")).fit(model, loader())
    trainer_for(private(dirpath="lineage")).unlearn([0], model=fresh)
    assert torch.equal(flat(fresh), flat(model))


def test_a_checkpoint_of_the_weights_alone_is_certified_as_it_is():
    saver = ModelCheckpoint("saved", save_top_k=-1, filename="{epoch}", save_weights_only=True)
    trainer = trainer_for(private(), saver)
    trainer.fit(Classifier(), loader())
    first = Path("saved/epoch=0.ckpt")
    trainer.unlearn([0], ckpt_path=first).verify(first)
    assert "save_checkpoint" not in vars(trainer)


def test_an_embedding_may_have_a_padding_index():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.out(m.embed(x).mean(1)), embed=nn.Embedding(3, 6, padding_idx=0), out=nn.Linear(6, 3))
    check(model, torch.randint(3, (8, 7)))  # which compares the rows' gradients with autograd's


@pytest.mark.parametrize("swap", [lambda batches: [*batches], lambda batches: loader()], ids=["prefetched", "other"])
def test_batches_that_are_not_the_latest_draw_are_refused(swap):
    class Swaps(Classifier):
        def on_train_start(self):
            combined = self.trainer.fit_loop._combined_loader
            combined.flattened = [swap(combined.flattened[0])]

    with pytest.raises(UnlearningError, match="not reading its Poisson batches"):
        trainer_for(private()).fit(Swaps(), loader())
