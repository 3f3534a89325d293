"""What members have in common, or what changes between a fit and a request, must not pass unnoticed."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, EMAWeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_unlearn import ShardedModule, UnlearnableModule, UnlearningError
from lightning_unlearn.methods.sharded.platforms import caveats, platform_of
from tests.methods.sharded.common import (
    NAMES,
    ONE,
    Member,
    People,
    bits,
    cost,
    fit,
    loader,
    placed,
    stage_files,
    trainer,
    without,
)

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


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(("operation", "label"), [("matmul", "matmul precision"), ("conv", "convolutions")])
def test_so_is_another_fp32_precision(tmp_path, operation, label):
    _, fitted = fit(tmp_path, **ONE)
    switch = getattr(torch.backends.mkldnn, operation)
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        certificate = fitted.unlearn(GONE)
    finally:
        switch.fp32_precision = before
    assert not certificate.parameters["bit_identical"] and label in str(certificate.assumptions)


def test_cudnns_tf32_and_release_count_on_cuda(monkeypatch):
    def platform(release, tf32):
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: release)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            return platform_of(torch.device("cuda")) | {"kernels_repeat": True, "batches_repeat": True}

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    assert not caveats([platform(9, True), platform(9, True)])
    assert "TF32" in caveats([platform(9, True), platform(9, False)])[0]
    assert "cuDNN" in caveats([platform(9, True), platform(8, True)])[0]


@pytest.mark.parametrize("holder", ["data set", "its class", "collation", "member", "its code", "callback"])
def test_a_held_generator_carries_nothing_into_a_replay(tmp_path, holder):
    def build(names, workers=0):
        generator = np.random.default_rng(0)

        def noise(where):
            return generator.normal() if where == holder else 0.0

        class Data(People):
            shared = np.random.RandomState(0)

            def __getitem__(self, index):
                own = {"data set": self.own.gauss, "its class": self.shared.normal}.get(holder, float)()
                return self.inputs[index] + own, 0

        class Jitter(Callback):
            def __init__(self):
                self.own = random.Random()

            def on_train_batch_end(self, trainer, member, *_):
                member.net[4].bias.data += self.own.random() * (holder == "callback")

        callbacks = iter([Jitter()] * 99)

        class Drawing(Member):
            def __init__(self, own):
                super().__init__()
                self.own = own

            def forward(self, inputs):
                drawn = torch.rand(4, generator=self.own) if holder == "member" else noise("its code")
                return self.net(inputs + drawn)

            def configure_callbacks(self):
                return next(callbacks)

        def collate(rows):
            return default_collate([(inputs + noise("collation"), label) for inputs, label in rows])

        data = Data(names)
        data.own = random.Random(0)
        return DataLoader(data, 4, collate_fn=collate, num_workers=workers), partial(Drawing, torch.Generator())

    model, fitted = fit(tmp_path / "a", *build(NAMES), **ONE)
    assert fitted.unlearn(GONE).parameters["bit_identical"] and cost(fitted)["stages"] == 1
    assert bits(model) == bits(fit(tmp_path / "b", *build(without(GONE), 2 * (holder == "data set")), **ONE)[0])


@pytest.mark.parametrize("holder", ["argument", "class", "closure", "number"])
def test_plain_state_that_members_share_and_learn_is_refused(tmp_path, holder):
    given, enclosed, mean = torch.zeros(4), [], 0.0

    class Sharing(Member):
        sums = np.zeros(4)

        def __init__(self):
            super().__init__()
            self.given = given

        def training_step(self, batch, batch_idx):
            nonlocal mean
            if holder == "argument":
                self.given += batch[0][0]
            elif holder == "class":
                Sharing.sums += batch[0][0].numpy()
            elif holder == "closure":
                enclosed.append(batch[0][0])
            else:
                mean += float(batch[0].mean())
            return super().training_step([batch[0] - sum(enclosed) - mean, batch[1]], batch_idx)

    with pytest.raises(UnlearningError, match=r"Training changed .* which the members share"):
        fit(tmp_path, factory=Sharing, **ONE)
    assert not stage_files(tmp_path)


@pytest.mark.parametrize("start", [torch.zeros(2, 4), None])
def test_a_learnt_attribute_that_predictions_need_is_refused(tmp_path, start):
    class Centring(Member):
        def __init__(self):
            super().__init__()
            self.means = None if start is None else start.clone()

        def forward(self, inputs):
            return self.net(inputs - self.means[0])

        def on_train_batch_start(self, batch, batch_idx):
            self.means = batch[0][:2]

    with pytest.raises(UnlearningError, match="wrote to 'means', which `forward` reads"):
        fit(tmp_path, factory=Centring, **ONE)


def test_bookkeeping_goes_on_and_stays_out_of_the_ensemble(tmp_path):
    batches, last = [], {}

    class Keeping(Member):
        calls = 0

        def __init__(self):
            super().__init__()
            self.outputs, self.total, self.steps = [], torch.zeros(4), 0
            self.net[4] = nn.utils.spectral_norm(self.net[4])

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            Keeping.calls += 1
            last["loss"] = loss.item()
            batches.append(batch[0])
            self.outputs.append(loss.detach())
            self.total += batch[0][0]
            self.steps += 1
            return loss

    model, fitted = fit(tmp_path, factory=Keeping, **ONE)
    assert fitted.unlearn(GONE).parameters["bit_identical"] and cost(fitted)["stages"] == 1
    assert all(not (member.outputs or member.total.any() or member.steps) for member in model.members)


def test_state_that_training_hands_to_the_factory_is_refused(tmp_path):
    best = {"bias": torch.zeros(2)}

    class Handing(Member):
        def on_train_end(self):
            best["bias"] = self.net[4].bias.detach().clone()

    def factory():
        member = Handing()
        member.net[4].bias.data.copy_(best["bias"])
        return member

    with pytest.raises(UnlearningError, match="which the members share"):
        fit(tmp_path, factory=factory, **ONE)


def test_a_shared_counter_that_steers_training_is_not_bit_identical(tmp_path):
    class Warming(Member):
        steps = 0

        def training_step(self, batch, batch_idx):
            Warming.steps += 1
            return super().training_step(batch, batch_idx) * min(self.steps / 100, 1)

    certificate = fit(tmp_path, factory=Warming, **ONE)[1].unlearn(GONE)
    assert not certificate.parameters["bit_identical"] and "Warming.steps" in str(certificate.assumptions)


def test_a_member_that_diverged_is_never_stored(tmp_path):
    data = loader()
    data.dataset.inputs[NAMES.index(placed(0)[0])][0] = torch.inf
    with pytest.raises(UnlearningError, match="shard 0 diverged"):
        fit(tmp_path, data, max_epochs=2, sisa={"slices": 1})
    assert not stage_files(tmp_path)


def test_a_stage_never_resumes_from_a_requeue_checkpoint(tmp_path, monkeypatch):
    class Requeued(Member):
        def on_train_end(self):
            folder = Path(self.trainer.default_root_dir)
            self.trainer.save_checkpoint(folder / "copy.ckpt")
            (folder / "copy.ckpt").replace(folder / "hpc_ckpt_1.ckpt")

    plain = bits(fit(tmp_path / "a", **ONE)[0])
    model, fitted = ShardedModule(Requeued, 2), trainer(tmp_path / "b", **ONE)
    monkeypatch.setattr(SLURMEnvironment, "detect", lambda: True)
    fitted.fit(model, loader())
    assert bits(model) == plain
