"""A stored stage is used again only for the start and the rows that it was computed from."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

from lightning_unlearn import ShardedModule, UnlearnableModule, UnlearningError
from lightning_unlearn.store.checkpoints import load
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

GONE = placed(0, 2)[:1]
INPUTS = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def flipped(names, changed, **options):
    data = loader(names, **options)
    for name in changed:
        data.dataset.inputs[names.index(name)] *= -1
    return data


def about_rows(certificate):
    return [sentence for sentence in certificate.assumptions if "retained rows of" in sentence]


@pytest.mark.parametrize(("slice_", "stages"), [(0, 5), (2, 3)])
def test_a_change_among_the_rows_that_a_request_reads_is_followed_into_other_shards(tmp_path, slice_, stages):
    changed = [placed(0, slice_)[-1], placed(1, 1)[0]]
    model, fitted = fit(tmp_path / "a")
    data = flipped(NAMES, changed)
    with pytest.warns(UserWarning, match="the rows have changed"):
        certificate = fitted.unlearn(GONE, train_dataloaders=data)
    assert bits(model) == bits(fit(tmp_path / "b", flipped(without(GONE), changed))[0])
    assert (cost(fitted)["stages"], data.dataset.read) == (stages, set(without(GONE)))
    assert certificate.parameters["bit_identical"] and not about_rows(certificate)


def test_only_unread_rows_are_assumed_and_a_forgotten_rows_digest_goes(tmp_path):
    def digests():
        return {row for path in stage_files(tmp_path).values() for row in load(path)["snapshot"]["rows"].tolist()}

    _, fitted = fit(tmp_path, **ONE)
    before = digests()
    (sentence,) = about_rows(fitted.unlearn(GONE))
    assert "rows of shard 1," in sentence
    assert (len(before), len(digests()), digests() < before) == (48, 47, True)


def test_a_later_fit_trains_on_corrected_rows(tmp_path):
    model, _ = fit(tmp_path / "a", **ONE)
    with pytest.warns(UserWarning, match="trains 1 stored stages again"):
        trainer(tmp_path / "a", **ONE).fit(model, flipped(NAMES, ["p7"]))
    assert bits(model) == bits(fit(tmp_path / "b", flipped(NAMES, ["p7"]), **ONE)[0])


def test_a_corrected_label_is_seen_beside_inputs_that_never_repeat(tmp_path):
    class Noisy(People):
        label = 0

        def __getitem__(self, index):
            return self.inputs[index] + np.random.default_rng().normal(), self.label

    data = Noisy()
    _, fitted = fit(tmp_path, DataLoader(data, 4), **ONE)
    assert "shards 0, 1," in about_rows(fitted.unlearn(GONE))[0] and cost(fitted)["stages"] == 1
    data.label = 1
    fitted.unlearn(placed(0, 0)[:1])
    assert cost(fitted)["stages"] == 2


def test_another_collation_counts_as_other_rows(tmp_path):
    def doubled(rows):
        inputs, labels = default_collate(rows)
        return 2 * inputs, labels

    model, fitted = fit(tmp_path / "a", **ONE)
    fitted.unlearn(GONE, train_dataloaders=loader(collate_fn=doubled))
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(GONE), collate_fn=doubled), **ONE)[0])


def test_a_stage_is_keyed_by_how_many_rows_each_id_has(tmp_path):
    data = People([*NAMES, placed(1)[0]])
    model, fitted = fit(tmp_path / "a", DataLoader(data, 4), **ONE)
    fitted.unlearn(GONE, retain=DataLoader(Subset(data, [NAMES.index(name) for name in without(GONE)]), 4))
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(GONE)), **ONE)[0])


class Shifted(Member):
    """Holds its shift in one of many ways."""

    def __init__(self, way, shift):
        super().__init__()
        self.way = way
        if way in ("buffer", "shared buffer"):
            self.register_buffer("shift", shift.clone() if way == "buffer" else shift)
        else:
            held = {"tensor": shift, "array": shift.numpy(), "number": float(shift[0]), "text": f"{shift[0]}"}
            self.net[0].options = {"shift": held[way]}

    def forward(self, inputs):
        shift = self.shift if "buffer" in self.way else self.net[0].options["shift"]
        return self.net(inputs - torch.as_tensor(float(shift) if self.way == "text" else shift))


@pytest.mark.parametrize("way", ["buffer", "shared buffer", "tensor", "array", "number", "text"])
def test_a_start_that_was_fitted_again_replaces_every_stage(tmp_path, way):
    shift = torch.ones(4)

    def factory():
        return Shifted(way, shift)

    model, fitted = fit(tmp_path / "a", factory=factory, **ONE)
    shift = torch.full((4,), 0.5)
    with pytest.warns(UserWarning, match="start with another '(shift|net.0.options)'"):
        certificate = fitted.unlearn(GONE)
    certificate.verify(model)
    fresh, _ = fit(tmp_path / "b", loader(without(GONE)), factory, **ONE)
    assert bits(model) == bits(fresh) and certificate.parameters["bit_identical"]
    assert torch.equal(model.eval()(INPUTS), fresh.eval()(INPUTS))


def wrapped(layer=nn.ReLU, path="here", **options):
    member = UnlearnableModule(nn.Sequential(nn.Linear(4, 4), layer(), nn.Linear(4, 2)), **options)
    member.data_dir = path
    return member


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"layer": nn.Tanh}, 2),
        ({"loss": partial(nn.functional.cross_entropy, reduction="sum")}, 2),
        ({"path": "there"}, 1),
        ({"optimizer": partial(torch.optim.Adam, lr=0.001)}, 1),  # as a saved config spells the default
    ],
)
def test_settings_that_are_not_numbers_count_unless_they_are_paths(tmp_path, options, stages):
    fit(tmp_path, factory=wrapped, **ONE)
    later = trainer(tmp_path, **ONE)
    later.unlearn(GONE, model=ShardedModule(partial(wrapped, **options), 2), train_dataloaders=loader())
    assert cost(later)["stages"] == stages


def test_what_a_datamodules_batch_hook_reads_counts(tmp_path):
    class Data(L.LightningDataModule):
        mean, num_workers = 1.0, 0

        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] - self.mean, batch[1]

    _, fitted = fit(tmp_path, data := Data(), **ONE)
    for name, stages, gone in (("num_workers", 1, "p0"), ("mean", 2, "p1")):
        setattr(data, name, 2)
        fitted.unlearn([gone])
        assert cost(fitted)["stages"] == stages


def test_a_frozen_layer_that_the_factory_replaced_is_refused(tmp_path):
    shared = nn.Linear(4, 4).requires_grad_(False)
    _, fitted = fit(tmp_path, factory=lambda: UnlearnableModule(nn.Sequential(shared, nn.Linear(4, 2))), **ONE)
    shared = nn.Linear(4, 4).requires_grad_(False)
    with pytest.raises(UnlearningError, match="Build the ShardedModule again"):
        fitted.unlearn(GONE)


def test_a_factory_that_does_not_repeat_is_not_bit_identical(tmp_path):
    def factory():
        return Shifted("buffer", torch.tensor(np.random.default_rng().random(4)).float())

    _, fitted = fit(tmp_path, factory=factory, **ONE)
    certificate = fitted.unlearn(GONE)
    assert (certificate.parameters["bit_identical"], cost(fitted)["stages"]) == (False, 1)
    assert "'shift'" in str(certificate.assumptions)


COUNTS = {0: 24, 1: 24}


def weighted(typed):
    class Weighted(Member):
        def training_step(self, batch, batch_idx):
            weights = torch.tensor([1.0, 3.0]) / torch.tensor([COUNTS[0], COUNTS[1]])
            return nn.functional.cross_entropy(self(batch[0]), batch[1], weights)

    step = Weighted.training_step
    step.__code__ = step.__code__.replace(co_consts=tuple(typed if c == 3.0 else c for c in step.__code__.co_consts))
    return Weighted


@pytest.mark.parametrize(("count", "typed"), [(12, 3.0), (24, 9.0)], ids=["counted again", "edited"])
def test_class_weights_in_a_table_or_in_the_source_count(tmp_path, monkeypatch, count, typed):
    fit(tmp_path / "a", factory=weighted(3.0), **ONE)
    monkeypatch.setitem(COUNTS, 1, count)
    with pytest.warns(UserWarning, match="stored stages again"):
        model, _ = fit(tmp_path / "a", factory=weighted(typed), **ONE)
    assert bits(model) == bits(fit(tmp_path / "b", factory=weighted(typed), **ONE)[0])
