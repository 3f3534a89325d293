"""Each refusal's remedy, followed as its message words it, leads to a certificate."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional as F
from torch.utils.data import WeightedRandomSampler

from lightning_unlearn import Langevin, PrivateTraining, UnlearnableModule, UnlearningError
from tests.methods.private.problems import BUDGET, Bag, Classifier, held_out, loader, sentences
from tests.methods.private.test_constants import Skips
from tests.methods.private.test_draws import SeedsItself
from tests.methods.private.test_private_training import GoesAround, Manual, Unfreezes
from tests.methods.private.test_side_doors import CentresItself
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:`training_step` returned `None`")

WEIGHTS = torch.tensor([1.0, 5.0])


def attempt(model=Classifier, data=None, callbacks=(), validation=None, budget=BUDGET, **flags):
    method = PrivateTraining(**budget, dirpath="lineage", noise_seed=0)
    model, trainer = model(), trainer_for(method, *(make() for make in callbacks), **{"max_epochs": 1} | flags)
    trainer.fit(model, data() if data else loader(30), validation and validation())
    trainer.unlearn([0]).verify(model)


def around(layer):
    return {"model": lambda: Classifier(layer())}


def by(**options):
    return {"model": partial(Classifier, **options)}


def bag(**options):
    return {"model": partial(Bag, **options), "data": sentences}


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))


def with_idle_lazy_layer(called):
    model = Classifier()
    model.idle = nn.LazyLinear(2)
    if called:
        model.idle(torch.zeros(1, 3))
    return model


def wrapped():
    return UnlearnableModule(Manual().net, unpack=lambda batch: batch[:2])


def ones(*args, **kwargs):
    layer = nn.Embedding(*args, **kwargs)
    nn.init.ones_(layer.weight)
    return layer


def changed(kind, **methods):
    return {"model": type(kind.__name__, (kind,), methods)}


class Draws(Classifier):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0] + torch.randn(batch[0].shape)), batch[1])


class Stops(Classifier):
    def training_step(self, batch, batch_idx):
        self.trainer.should_stop = batch_idx > 0
        return super().training_step(batch, batch_idx)


class Paces(Classifier):
    def on_train_batch_end(self, outputs, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] = float(outputs["loss"])


def doubled(self, batch, _):
    batch[0] = 2 * batch[0]
    return batch


def plateau(self):
    optimizer = Classifier.configure_optimizers(self)
    scheduler = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def with_closure(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer.step(closure=optimizer_closure)


BATCH_NORM = around(partial(nn.BatchNorm1d, 8))
CASES = {  # the words of the remedy: what is refused, and the same with the remedy
    r"GroupNorm\(1, channels\)": (BATCH_NORM, around(partial(nn.GroupNorm, 1, 8))),
    r"call its `.eval\(\)`": (BATCH_NORM, around(lambda: nn.BatchNorm1d(8).eval())),
    r"`.eval\(\)` does for spectral norm": (around(spectral), around(lambda: spectral().eval())),
    "remove `max_norm`": (bag(words=partial(nn.Embedding, max_norm=1.0)), bag()),
    "without a mask": (bag(words=ones), bag(words=ones, masked=True)),
    "once on made-up input": tuple({"model": partial(with_idle_lazy_layer, called)} for called in (False, True)),
    "reduction='none'": (
        by(loss=partial(F.cross_entropy, weight=WEIGHTS)),
        by(loss=lambda x, y: F.cross_entropy(x, y, WEIGHTS, reduction="none").mean()),
    ),
    "return the mean": (by(loss=partial(F.cross_entropy, reduction="sum")), {}),
    "Always return the loss": ({"model": Skips, "data": loader}, {"data": loader}),
    "Draw without seeding": ({"model": SeedsItself}, {"model": Draws}),
    "Let only the optimizer learn": ({"model": CentresItself}, changed(CentresItself, ready=True)),
    "Do that in `on_after_batch_transfer`": (
        changed(Classifier, on_train_batch_start=doubled),
        changed(Classifier, on_after_batch_transfer=doubled),
    ),
    "Use SGD or Adam": (by(optimizer=torch.optim.LBFGS), by(optimizer=torch.optim.Adam)),
    "wrap the network in `UnlearnableModule`": ({"model": Manual}, {"model": wrapped}),
    r"optimizer.step\(closure=optimizer_closure\)": (
        {"model": GoesAround},
        changed(GoesAround, optimizer_step=with_closure),
    ),
    "Decide what is trainable before": ({"model": Unfreezes, "max_epochs": 2}, {"max_epochs": 2}),
    "Use `max_steps`": ({"model": Stops}, {"max_steps": 1}),
    "Return a scheduler": (
        {"model": Paces},
        changed(Classifier, configure_optimizers=plateau) | {"validation": held_out},
    ),
    "Watch a metric of held-out data": (
        {"callbacks": [partial(EarlyStopping, "train_loss")]},
        {"callbacks": [partial(EarlyStopping, "val_loss")], "validation": held_out},
    ),
    "use `bf16-mixed`": ({"precision": "bf16-true"}, {"precision": "bf16-mixed"}),
    "Give the Trainer `max_epochs` or `max_steps`": ({"max_epochs": -1}, {"max_epochs": -1, "max_steps": 2}),
    "Remove it": ({"callbacks": [partial(GradientAccumulationScheduler, {0: 2})]}, {"accumulate_grad_batches": 2}),
    "favours some": (
        {"data": lambda: loader(30, sampler=WeightedRandomSampler([1.0] * 60, 60))},
        {"data": partial(loader, 30, shuffle=True)},
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_works_in_the_folder_of_the_refused_fit(remedy):
    refused, mended = CASES[remedy]
    with pytest.raises(UnlearningError, match=remedy):
        attempt(**refused)
    attempt(**mended)


class Tunable(Classifier):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr = lr

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def test_a_rate_may_be_found_on_another_copy_of_the_model():
    with pytest.raises(UnlearningError, match="Tune another copy of the model on public data"):
        attempt(Tunable, callbacks=[LearningRateFinder])
    Tuner(trainer_for()).lr_find(other := Tunable(), held_out(), num_training=15, early_stop_threshold=None)
    attempt(partial(Tunable, other.lr))


@pytest.mark.filterwarnings("ignore:This request removes most")
def test_a_copy_of_the_weights_that_would_stop_a_replay_is_named_at_fit():
    model, trainer = Classifier(), trainer_for(Langevin(**BUDGET), max_epochs=1)
    model.first = model.net[0].weight.detach().clone()
    with pytest.warns(UserWarning, match="WOULD BE REFUSED.*`first`.*Set it to None"):
        trainer.fit(model, loader(30))
    model.first = None
    assert trainer.unlearn(range(30)).parameters["steps"] == 2
