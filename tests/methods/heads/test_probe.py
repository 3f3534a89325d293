import shutil
from operator import itemgetter

import lightning as L
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.models import resnet18

from lightning_unlearn import LinearProbe, NaiveBayes, Newton, Ridge, UnlearningError
from lightning_unlearn.methods.heads import summaries
from lightning_unlearn.methods.heads.store import HeadStore
from lightning_unlearn.store.checkpoints import load
from tests.methods.heads.problems import blobs
from tests.methods.heads.runs import TARGET, backbone, fit, kept, loader, snapshot, store_of
from tests.support import same_bits, trainer_for


@pytest.fixture
def fitted(tmp_path):
    callback = Ridge(dirpath=tmp_path / "a")
    return callback, *fit(callback, *blobs(), rows=range(80), model=LinearProbe(backbone(), 8, 3, expansion=4))


def test_the_backbone_stays_frozen_and_is_stored_once(fitted):
    callback, trainer, model = fitted
    stored = callback.given_dirpath / "state" / "backbone.pt"
    written = stored.stat().st_mtime_ns
    certificate = trainer.unlearn([1])
    assert same_bits(model.backbone.state_dict(), backbone().state_dict())
    assert not any(module.training for module in model.train().backbone.modules())
    assert stored.stat().st_mtime_ns == written
    assert all(name.startswith("head.") for name in load(callback.checkpoint_path)["state_dict"])
    assert "The backbone never saw the forgotten rows." in certificate.assumptions
    certificate.verify(callback.checkpoint_path)


@pytest.mark.parametrize("moved", [False, True])
def test_the_clean_checkpoint_restores_the_backbone(tmp_path, fitted, moved):
    callback, trainer, _ = fitted
    certificate, folder = trainer.unlearn([1]), callback.given_dirpath
    folder = folder.rename(tmp_path / "moved") if moved else folder
    path = folder / callback.checkpoint_path.name

    certificate.verify(LinearProbe.load_from_checkpoint(path, backbone=backbone(seed=1)))
    blank = LinearProbe(backbone(seed=1), 8, 3, expansion=4)
    L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).test(blank, loader(*blobs()), path, False)
    certificate.verify(blank)
    blank = LinearProbe(backbone(seed=1), 8, 3, expansion=4)
    fit_again = trainer_for(Ridge(dirpath=folder))
    assert fit_again.unlearn([2], model=blank, ckpt_path=path).num_forgotten == 2
    blank = LinearProbe(backbone(seed=1), 8, 3, expansion=4)
    trainer_for(Ridge(dirpath=folder)).fit(blank, loader(*blobs()), ckpt_path=folder / "clean-0002.ckpt")
    fresh = LinearProbe(backbone(), 8, 3, expansion=4)
    fit(Ridge(dirpath=tmp_path / "b"), *blobs(), rows=[0, *range(3, 120)], model=fresh)
    torch.testing.assert_close(blank.state_dict(), fresh.state_dict(), rtol=0, atol=0.02)


def test_a_clean_checkpoint_on_its_own_needs_the_same_backbone(tmp_path, fitted):
    callback, trainer, model = fitted
    certificate, path = trainer.unlearn([1]), shutil.copy(callback.checkpoint_path, tmp_path)
    shutil.rmtree(callback.given_dirpath)
    certificate.verify(LinearProbe.load_from_checkpoint(path, backbone=backbone()))
    with pytest.raises(UnlearningError, match="holds the head alone"):
        LinearProbe.load_from_checkpoint(path, backbone=backbone(seed=1))
    with pytest.raises(TypeError, match="instance"):
        model.load_from_checkpoint(path, backbone=backbone())


def test_a_torchvision_backbone_with_dict_batches_and_transfer_hooks(tmp_path):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader([{"image": 255 * image, "label": row % 2} for row, image in enumerate(images)], 5)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"image": batch["image"] / 255}

    torch.manual_seed(0)
    images, network = torch.rand(12, 3, 16, 16), resnet18(num_classes=32)
    model = LinearProbe(network, 32, 2, unpack=itemgetter("image", "label"))
    trainer = trainer_for(Ridge(weight_decay=1e-7, dirpath=tmp_path / "a"))
    trainer.fit(model, Data())
    trainer.unlearn([0, 1]).verify(model)
    assert model(images[2:]).argmax(dim=1).tolist() == [0, 1] * 5


def spoiled(inputs=None, targets=None):
    data = blobs()
    if inputs is not None:
        data[0][115, 2] = inputs
    return data[0], data[1] if targets is None else targets(data[1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoiled(inputs=torch.nan), "'115' have features that are not finite"),
        (spoiled(inputs=-torch.inf), "'115' have features that are not finite"),
        (spoiled(targets=lambda y: y + (torch.arange(120) == 115) * 6), r"'115' have labels \(7\) outside 0 to 2"),
        (spoiled(targets=lambda y: y - 1), r"labels \(-1\)"),
        (spoiled(targets=lambda y: torch.eye(3).long()[y]), "3 target values"),
        (spoiled(targets=lambda y: torch.eye(3)[y]), "Use one kind"),
        (spoiled(targets=lambda y: torch.eye(3)[y] * 1e30), "overflow"),
        (spoiled(targets=lambda y: torch.eye(3)[y].log()), "targets that are not finite"),
    ],
)
def test_bad_rows_in_a_later_fit_change_nothing(fitted, monkeypatch, data, message):
    monkeypatch.setattr("lightning_unlearn.methods.heads.feature_pass._ROUND_BYTES", 1)  # good rows are on disk by then
    callback, trainer, model = fitted
    trainer.unlearn([0])
    before = snapshot(callback, model)
    with pytest.raises(UnlearningError, match=message):
        fit(callback, *data, model=model)
    assert snapshot(callback, model) == before
    assert trainer.unlearn([1]).num_retained == 78


def test_a_first_fit_can_be_repeated_after_a_refusal(tmp_path):
    callback, model = Ridge(dirpath=tmp_path / "a"), LinearProbe(nn.Identity(), 5, 3)
    with pytest.raises(UnlearningError, match="not finite"):
        fit(callback, *spoiled(inputs=torch.nan), model=model)
    trainer, _ = fit(callback, *spoiled(inputs=torch.nan), rows=range(100), model=model)
    assert trainer.unlearn([0]).num_retained == 99


def test_sums_that_would_overflow_change_nothing(fitted, monkeypatch):
    callback, _, model = fitted
    monkeypatch.setattr(summaries, "MAX_ROWS", 119)
    before = snapshot(callback, model)
    with pytest.raises(UnlearningError, match="120 rows would overflow"):
        fit(callback, *blobs(), model=model)
    assert snapshot(callback, model) == before


@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
def test_a_changed_backbone_is_refused(fitted, name):
    callback, trainer, model = fitted
    model.backbone.state_dict()[name].view(-1)[0] += 1e-3
    before = snapshot(callback, model)
    for attempt in (lambda: trainer.unlearn([1]), lambda: fit(callback, *blobs(), model=model)):
        with pytest.raises(UnlearningError, match="backbone has changed"):
            attempt()
    assert snapshot(callback, model) == before


def test_other_probe_settings_are_refused(fitted):
    _, trainer, model = fitted
    model.feature_norm = 3.0
    with pytest.raises(UnlearningError, match="feature_norm=None"):
        trainer.unlearn([1])


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, inputs):
        self.largest = self.largest.maximum(inputs.max())
        return inputs


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


def probe(network=None, features=5, outputs=3):
    return LinearProbe(network or nn.Identity(), features, outputs)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (probe(Observer()), loader(*blobs()), "changed its 'backbone.largest'"),
        (probe(nn.BatchNorm1d(5, track_running_stats=False)), loader(*blobs()), "without running statistics"),
        (probe(features=4), loader(*blobs()), "`num_features` is 4"),
        (probe(outputs=1), loader(*blobs(outputs=1)), "num_classes=2"),
        (probe(), loader(blobs()[0], torch.rand(120, 3)), "needs integer labels"),
        (probe(), DataLoader(Stream(), 8), "map-style"),
        (probe(), DataLoader(TensorDataset(*blobs()), None), "batch_size"),
        (probe(), loader(*blobs(), collate_fn=lambda rows: torch.utils.data.default_collate(rows[1:])), "one row for"),
        (BoringModel(), loader(*blobs()), "head of a LinearProbe"),
    ],
)
def test_a_fit_that_cannot_be_answered_for_is_refused(tmp_path, model, data, message):
    with pytest.raises(UnlearningError, match=message):
        trainer_for(NaiveBayes(dirpath=tmp_path / "a")).fit(model, data)
    assert not list(tmp_path.glob("a/state/*"))


def test_the_last_rows_cannot_be_forgotten(fitted):
    with pytest.raises(UnlearningError, match="row"):
        fitted[1].unlearn(range(80))


@pytest.mark.parametrize("damage", ["cut", "blank", "index"])
def test_a_damaged_folder_certifies_nothing(fitted, damage):
    callback, trainer, model = fitted
    store = store_of(callback)
    path = store.folder / store.state.index if damage == "index" else store.cache.path
    whole = path.read_bytes()
    path.write_bytes(bytes(len(whole)) if damage == "blank" else whole[:-30])
    with pytest.raises(UnlearningError, match=r"cut short|damaged"):
        trainer.unlearn([1])
    path.write_bytes(whole)
    trainer.unlearn([1]).verify(model)


@pytest.mark.parametrize("call", ["fit", "unlearn"])
def test_erasures_that_a_crash_left_undone_are_made_by_the_next_call(tmp_path, monkeypatch, call):
    ids = [row % 60 for row in range(120)]
    trainer, model = fit(callback := Newton(**TARGET, dirpath=tmp_path / "a", ids=ids), *blobs(), rows=range(100))
    with monkeypatch.context() as patch:
        patch.setattr(HeadStore, "tidy", lambda self: None)
        trainer.unlearn([0]) if call == "unlearn" else fit(callback, *blobs(), model=model)
    store = store_of(callback)
    assert store.cache.records()["present"].sum() > store.state.rows
    certificate = trainer.unlearn([1])
    assert store_of(callback).cache.records()["present"].sum() == certificate.num_retained
    assert len(list(store.folder.glob("weights-*"))) == 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(tmp_path, precision):
    inputs, labels = blobs()
    callback, model = Ridge(dirpath=tmp_path / "a"), LinearProbe(backbone(), 8, 3)
    trainer = trainer_for(callback, precision=precision)
    trainer.fit(model, loader(inputs, labels))
    trainer.unlearn([0]).verify(model)
    assert kept(callback, "sums")["rows"] == 119
    assert trainer.test(model, loader(inputs, labels), verbose=False)[0]["test_acc"] > 0.9


@pytest.mark.parametrize(
    "options", [{"backbone": "resnet18"}, {"num_classes": 0}, {"feature_norm": float("nan")}, {"expansion": 2**18}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LinearProbe(**{"backbone": nn.Identity(), "num_features": 5, "num_classes": 3} | options)
