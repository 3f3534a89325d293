"""What a member gets of Lightning, what the members may share, and what is refused."""

import gc
import random
import weakref
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_unlearn import SISA, Retrain, ShardedModule, UnlearnableModule, UnlearningError
from lightning_unlearn.store.checkpoints import load
from tests.methods.sharded.common import NAMES, Member, People, bits, fit, loader, placed, stage_files, trainer, without


def backbone(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 3000), nn.BatchNorm1d(3000), nn.ReLU(), nn.Linear(3000, 4)).requires_grad_(False)


def test_moments_carry_over_while_schedulers_restart(tmp_path):
    seen = []

    class Watching(Member):
        def on_train_start(self):
            optimizer = self.trainer.optimizers[0]
            step = int(optimizer.state.get(self.net[0].weight, {}).get("step", 0))
            seen.append((step, optimizer.param_groups[0]["lr"], self.trainer.max_epochs))

    fit(tmp_path, factory=Watching, shards=1, max_epochs=4)
    rows = np.cumsum([len(placed(0, number) + placed(1, number)) for number in range(2)])
    steps, rates, epochs = zip(*seen, strict=True)
    assert steps == (0, *np.cumsum(4 * np.ceil(rows / 2 / 4)))
    assert (rates, epochs) == (pytest.approx([0.05 / 25] * 3), (4, 4, 4))


def test_one_members_optimizer_is_in_memory_at_a_time(tmp_path):
    moments, alive = [], []

    class Watching(Member):
        def on_train_end(self):
            moments.append(weakref.ref(self.trainer.optimizers[0].state[self.net[0].weight]["exp_avg"]))
            alive.append(sum(moment() is not None for moment in moments))

    gc.disable()
    try:
        model, fitted = fit(tmp_path, factory=Watching)
    finally:
        gc.enable()
    assert alive == [1] * 6
    assert not fitted.optimizers
    assert all(parameter.grad is None for parameter in model.parameters())


def test_training_leaves_the_callers_generators_alone(tmp_path):
    model, data = ShardedModule(Member, 2), loader()
    draws = []
    for train in (False, True):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        if train:
            trainer(tmp_path).fit(model, data)
        draws.append((torch.rand(()), np.random.rand(), random.random()))
    assert draws[0] == draws[1]


def test_checkpoints_and_validation_see_the_ensemble(tmp_path):
    model, best = ShardedModule(Member, 2), ModelCheckpoint(monitor="val_acc", mode="max")
    fitted = trainer(tmp_path, callbacks=[best], enable_checkpointing=True, max_epochs=8)
    fitted.fit(model, loader(), loader([f"v{number}" for number in range(60)], shuffle=False))
    assert best.best_model_score > 0.8

    loaded = ShardedModule.load_from_checkpoint(best.best_model_path, factory=Member)
    later = trainer(tmp_path, {"dirpath": None})
    certificate = later.unlearn(["p0"], model=loaded, train_dataloaders=loader())
    assert [Path(name).name for name in certificate.leftovers] == ["epoch=*-step=*.ckpt"]  # a metric picked it
    certificate.verify(later.callbacks[0].checkpoint_path)


def test_a_members_callbacks_and_a_datamodules_hooks_run_in_the_stages(tmp_path):
    class Averaged(Member):
        def configure_callbacks(self):
            return [WeightAveraging(), ModelCheckpoint(tmp_path / "stray")]

    class Data(L.LightningDataModule):
        setups, scale = 0, 1

        def setup(self, stage):
            self.setups += 1

        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * self.scale, batch[1]

    data, scaled = Data(), Data()
    scaled.scale = 2
    plain = bits(fit(tmp_path / "a", data)[0])
    assert plain == bits(fit(tmp_path / "b")[0]) != bits(fit(tmp_path / "c", scaled)[0])
    assert data.setups == 1

    model, fitted = fit(tmp_path / "d", factory=Averaged)
    assert bits(model) != plain
    fitted.unlearn(["p0"])
    assert bits(model) == bits(fit(tmp_path / "e", loader(without(["p0"])), Averaged)[0])
    assert not (tmp_path / "stray").exists()


@pytest.mark.parametrize("sharing", ["argument", "closure"])
def test_a_shared_backbone_is_stored_once_and_never_changes(tmp_path, sharing):
    def build(seed=0):
        shared = backbone(seed)
        if sharing == "argument":
            return ShardedModule(Member, 2, backbone=shared)
        return ShardedModule(lambda: UnlearnableModule(nn.Sequential(shared, nn.Linear(4, 2))), 2)

    model, fresh, fitted = build(), build(), trainer(tmp_path / "a")
    public = {name: value for name, value in bits(model).items() if name in model.public_names()}
    fitted.fit(model, loader())
    certificate = fitted.unlearn(["p0"])
    trainer(tmp_path / "b").fit(fresh, loader(without(["p0"])))
    assert bits(model) == bits(fresh)
    assert len(public) >= 9
    assert public.items() <= bits(model).items()
    assert any("frozen network" in sentence for sentence in certificate.assumptions)

    size = sum(tensor.nbytes for tensor in backbone().state_dict().values())
    assert size < fitted.callbacks[0].checkpoint_path.stat().st_size < 1.2 * size
    assert max(path.stat().st_size for path in stage_files(tmp_path / "a").values()) < 0.1 * size
    with pytest.raises(UnlearningError, match="digest of the backbone"):
        trainer(tmp_path / "a").unlearn(["p1"], model=build(seed=1), train_dataloaders=loader())


def test_a_shared_layer_that_learns_is_caught(tmp_path):
    shared = backbone()

    class Leaky(UnlearnableModule):
        def on_train_epoch_start(self):
            self.train()

    with pytest.raises(UnlearningError, match=r"Training changed .*running_mean"):
        fit(tmp_path, factory=lambda: Leaky(nn.Sequential(shared, nn.Linear(4, 2))))
    assert not stage_files(tmp_path)


def test_tensors_outside_the_members_are_listed_as_an_assumption(tmp_path):
    model, fitted = ShardedModule(Member, 2), trainer(tmp_path)
    model.temperature = nn.Parameter(torch.ones(()))
    fitted.fit(model, loader())
    assert any("No stage trains 'temperature'" in sentence for sentence in fitted.unlearn(["p0"]).assumptions)


def test_a_scheduler_that_needs_validation_is_explained(tmp_path):
    class Plateau(Member):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

    with pytest.raises(Exception, match="stages do not validate"):
        fit(tmp_path, factory=Plateau)


def test_dict_batches_and_results(tmp_path):
    class Keyed(nn.Linear):
        def forward(self, values):
            return {"features": super().forward(values)}

    def collate(rows):
        return {"values": torch.stack([row[0] for row in rows]), "label": torch.tensor([row[1] for row in rows])}

    model = ShardedModule(
        Member,
        2,
        backbone=Keyed(4, 4),
        unpack=lambda batch: ({"values": batch["values"]}, batch["label"]),
        output=lambda result: result["features"],
    )
    fitted = trainer(tmp_path)
    fitted.fit(model, loader(collate_fn=collate))
    fitted.unlearn(["p0"]).verify(model)
    assert fitted.predict(model, loader(collate_fn=collate, shuffle=False))[0].shape == (4, 2)


def test_retrain_takes_over_and_deletes_the_stages(tmp_path):
    model = ShardedModule(lambda: UnlearnableModule(nn.Linear(4, 2)), 2)
    trainer(tmp_path).fit(model, loader())
    other = trainer(tmp_path)
    other.callbacks[0] = Retrain(dirpath=tmp_path / "lineage", ids="names")
    other.unlearn(["p0"], model=model, train_dataloaders=loader()).verify(model)
    assert not stage_files(tmp_path)


def test_the_last_stage_keeps_no_optimizer(tmp_path):
    fit(tmp_path)
    assert [bool(load(stage_files(tmp_path)[0, n])["snapshot"]["carried"]) for n in range(3)] == [True, True, False]


def test_a_later_fit_with_other_settings_trains_everything_again(tmp_path):
    model, _ = fit(tmp_path / "a")
    with pytest.warns(UserWarning, match="max_epochs was 2 and is now 3"):
        trainer(tmp_path / "a", max_epochs=3).fit(model, loader())
    assert bits(model) == bits(fit(tmp_path / "b", max_epochs=3)[0])
    assert len(stage_files(tmp_path / "a")) == 6


def test_what_a_request_or_a_later_fit_cannot_change(tmp_path):
    model, _ = fit(tmp_path)
    files = stage_files(tmp_path)
    cases = {
        "slices was 3 and is now 2": (model, {"sisa": {"slices": 2}}),
        "seed was 0 and is now 1": (model, {"sisa": {"seed": 1}}),
        "likelihood was False": (model, {"sisa": {"likelihood": {}}}),
        "shards was 2 and is now 3": (ShardedModule(Member, 3), {}),
        "`max_lr` was 0.05 and is now 0.1": (ShardedModule(partial(Member, 0.1), 2), {}),
        "the precision was": (model, {"precision": "bf16-mixed"}),
    }
    for message, (other, options) in cases.items():
        with pytest.raises(UnlearningError, match=message):
            trainer(tmp_path, **options).unlearn(["p0"], model=other, train_dataloaders=loader())
    with pytest.raises(UnlearningError, match="slices was 3"):
        trainer(tmp_path, {"slices": 1}).fit(model, loader())
    with pytest.raises(UnlearningError, match="lacks rows that an earlier one trained on: 'p0'"):
        trainer(tmp_path).fit(model, loader([*NAMES[1:], "new"]))
    assert stage_files(tmp_path) == files
    assert trainer(tmp_path).unlearn(["p1"], model=model, train_dataloaders=loader()).num_forgotten == 1


class Late(Member):
    def setup(self, stage):
        self.extra = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epochs": None}, "Set `max_epochs` or `max_steps`"),
        ({"max_epochs": -1, "max_time": "00:00:01:00"}, "Set `max_epochs` or `max_steps`"),
        ({"callbacks": [WeightAveraging()]}, "member's `configure_callbacks`"),
        ({"data": [(torch.zeros(2, 4), torch.zeros(2))]}, "not one DataLoader"),
        ({"data": DataLoader(People(), 4, sampler=WeightedRandomSampler([1] * 48, 48))}, "WeightedRandomSampler"),
        ({"factory": Late}, "Build every layer in the member's constructor"),
        ({"factory": lambda: UnlearnableModule(nn.SyncBatchNorm(4))}, "SyncBatchNorm"),
    ],
)
def test_a_fit_that_could_not_be_replayed_is_refused(tmp_path, options, message):
    with pytest.raises(UnlearningError, match=message):
        fit(tmp_path, **options)
    assert not (tmp_path / "lineage/ledger.sqlite").exists()


def test_only_a_sharded_module_is_trained(tmp_path):
    with pytest.raises(UnlearningError, match="trains a ShardedModule, but got a Member"):
        trainer(tmp_path).fit(Member(), loader())


@pytest.mark.parametrize("arguments", [{"slices": 0}, {"seed": -1}, {"seed": 0.5}, {"threads": 0}, {"likelihood": [1]}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SISA(**arguments)
