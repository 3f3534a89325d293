"""What members have in common, or what changes between a fit and a request, must not pass unnoticed."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import ShardedModule, UnlearnableModule, UnlearningError
from tests.methods.sharded.common import NAMES, Member, bits, fit, loader, placed, trainer, without

GONE = [placed(1, 2)[0]]


def test_a_backbone_that_learns_in_eval_mode_is_refused(tmp_path):
    data = TensorDataset(torch.arange(48), torch.arange(48) % 2)
    data.names = NAMES
    model = ShardedModule(Member, 2, backbone=nn.Embedding(48, 4, max_norm=0.1))  # it rescales what it looks up
    with pytest.raises(UnlearningError, match=r"Training changed 'backbone\.weight'"):
        trainer(tmp_path).fit(model, DataLoader(data, batch_size=4))


def test_eval_before_a_request_leaves_shared_dropout_on(tmp_path):
    def build():
        torch.manual_seed(0)
        shared = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3)).requires_grad_(False)
        return ShardedModule(lambda: UnlearnableModule(nn.Sequential(shared, nn.Linear(8, 2))), 2)

    model, fresh, fitted = build(), build(), trainer(tmp_path / "a")
    fitted.fit(model, loader())
    model.eval()
    fitted.unlearn(GONE)
    trainer(tmp_path / "b").fit(fresh, loader(without(GONE)))
    assert bits(model) == bits(fresh)


def test_members_may_share_a_callback(tmp_path):
    def factory():
        average = EMAWeightAveraging(decay=0.5)
        return type("Averaged", (Member,), {"configure_callbacks": lambda self: average})

    model, fitted = fit(tmp_path / "a", factory=factory())
    fitted.unlearn(GONE)
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(GONE)), factory())[0])


class Configured(Member):
    def __init__(self, config=None, smoothing=None):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize(
    ("then", "now"), [({"config": {"dropout": 0.1}}, {"config": {"dropout": 0.5}}), ({}, {"smoothing": 0.2})]
)
def test_nested_and_unset_hyperparameters_are_compared(tmp_path, then, now):
    fit(tmp_path / "a", factory=partial(Configured, **then))
    model = ShardedModule(partial(Configured, **now), 2)
    with pytest.raises(UnlearningError, match="must train as"):
        trainer(tmp_path / "a").unlearn(GONE, model=model, train_dataloaders=loader())


def test_a_scheduler_may_take_its_length_from_max_steps(tmp_path):
    class Stepped(Member):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, self.trainer.max_steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model, fitted = fit(tmp_path, factory=Stepped, max_epochs=-1, max_steps=36)
    fitted.unlearn(GONE).verify(model)


def test_another_matmul_precision_is_on_the_certificate(tmp_path):
    _, fitted = fit(tmp_path)
    torch.set_float32_matmul_precision("medium")
    try:
        certificate = fitted.unlearn(GONE)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not certificate.parameters["bit_identical"] and "matmul precision" in str(certificate.assumptions)
