"""MergedShards gives the bits of a fresh fit, from the least work."""

import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_unlearn import UnlearningError
from lightning_unlearn.store.state import named_state
from tests.methods.sharded.common import NAMES, Member, People, bits, cost, loader, placed, stage_files, without
from tests.methods.sharded.merging import fit, started, sums, trainer
from tests.support import files_in

pytestmark = pytest.mark.filterwarnings("error:.*stored stages again")


def weights_in(path):
    return torch.load(path)["snapshot"]["weights"]


def test_any_sequence_of_requests_equals_a_fresh_fit(tmp_path):
    model, fitted = fit(tmp_path / "a", max_epochs=2, merged={"scale": 1.25})
    gone = []
    for number, request in enumerate([placed(0, 2)[:1], placed(0, 0) + placed(1, 1)[:2], placed(1)]):
        before = bits(model)
        certificate = fitted.unlearn(request)
        gone += request
        data = loader(without(gone)[::-1])
        fresh, _ = fit(tmp_path / str(number), data, max_epochs=2, merged={"scale": 1.25})
        assert before != bits(model) == bits(fresh)
        assert stage_files(tmp_path / "a").keys() == stage_files(tmp_path / str(number)).keys()
        (kept,), (made,) = sums(tmp_path / "a"), sums(tmp_path / str(number))
        torch.testing.assert_close(torch.load(kept)["totals"], torch.load(made)["totals"], rtol=0, atol=0)
    assert certificate.kind == "exact" and certificate.parameters["bit_identical"]
    assert certificate.parameters["scale"] == 1.25 and "The start" in str(certificate.assumptions)


def test_the_model_is_the_start_plus_the_scaled_mean_change_and_another_scale_trains_nothing(tmp_path):
    model, _ = fit(tmp_path)
    files, start = stage_files(tmp_path), named_state(started())
    stored = {path: path.stat().st_mtime_ns for path in files.values()}
    trainer(tmp_path, {"scale": 2.0}).fit(model, loader())
    assert stored == {path: path.stat().st_mtime_ns for path in stage_files(tmp_path).values()}
    first, second = weights_in(files[0, 2]), weights_in(files[1, 2])
    for name, tensor in named_state(model).items():
        mean = (first[name] + second[name]) / 2
        if isinstance(tensor, nn.Parameter):
            torch.testing.assert_close(tensor, start[name] + 2 * (mean - start[name]))
        else:
            torch.testing.assert_close(tensor, mean if tensor.is_floating_point() else mean.round().long())


def test_a_request_opens_nothing_of_the_other_shards(tmp_path):
    data = loader()
    model, fitted = fit(tmp_path / "a", data)
    for (shard, _), path in stage_files(tmp_path / "a").items():
        path.write_bytes(b"damaged" if shard == 1 else path.read_bytes())
    data.dataset.read.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*damaged")
        fitted.unlearn(gone := placed(0, 1)[:1])
    assert data.dataset.read == set(without(gone, placed(0)))
    assert (cost(fitted)["shards"], cost(fitted)["stages"]) == (1, 2)
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(gone)))[0])


def test_a_persons_rows_share_a_stage_and_new_rows_train_their_shard_alone(tmp_path):
    names, newcomer = NAMES[:12] * 3, placed(1, 2, NAMES[12:])[:1] * 3
    model, _ = fit(tmp_path / "a", loader(names))
    before = set(stage_files(tmp_path / "a").values())
    later = trainer(tmp_path / "a")
    later.fit(model, loader(names + newcomer))
    assert set(stage_files(tmp_path / "a").values()) - before == {stage_files(tmp_path / "a")[1, 2]}
    assert bits(model) == bits(fit(tmp_path / "b", loader(newcomer + names))[0])
    assert later.unlearn(newcomer[:1]).num_forgotten == 3
    assert set(stage_files(tmp_path / "a").values()) == before


def test_new_rows_may_fill_a_last_slice_that_was_empty(tmp_path):
    old, new = placed(0, 0)[:3], placed(0, 2)[:3]
    model, _ = fit(tmp_path / "a", loader(old))
    trainer(tmp_path / "a").fit(model, loader(old + new))
    assert bits(model) == bits(fit(tmp_path / "b", loader(old + new))[0])


@pytest.mark.filterwarnings("ignore:.*trains every shard again")
@pytest.mark.parametrize(("lr", "scale"), [(0.05, 1e300), (1e15, 1.0)], ids=["scale", "rate"])
def test_a_later_fit_that_overflows_leaves_the_settings_for_requests(tmp_path, lr, scale):
    names = NAMES[:12]
    model, fitted = fit(tmp_path, loader(names), merged={"slices": 1})
    with pytest.raises(UnlearningError, match=r"overflow|not finite"):
        fit(tmp_path, loader(names), lambda: Member(lr), {"slices": 1, "scale": scale})
    fitted.unlearn(names[:1]).verify(model)
    assert cost(fitted)["stages"] == 1 and len(stage_files(tmp_path)) == 2


def test_a_generator_that_the_collation_makes_at_its_first_call_is_seeded(tmp_path):
    class Masking:
        generator = None

        def __call__(self, rows):
            self.generator = self.generator or torch.Generator().manual_seed(7)
            inputs, labels = default_collate(rows)
            return inputs * torch.rand(inputs.shape, generator=self.generator), labels

    names, gone = NAMES[:12], placed(1, names=NAMES[:12])[:1]
    model, fitted = fit(tmp_path / "a", loader(names, collate_fn=Masking()), merged={"slices": 1})
    assert fitted.unlearn(gone).parameters["bit_identical"] and cost(fitted)["stages"] == 1
    fresh, _ = fit(tmp_path / "b", loader(without(gone, names), collate_fn=Masking()), merged={"slices": 1})
    assert bits(model) == bits(fresh)


@pytest.mark.parametrize("lost", ["the sum", "the old stage"])
def test_a_sum_that_cannot_be_updated_is_made_again(tmp_path, lost):
    model, fitted = fit(tmp_path / "a")
    (sums(tmp_path / "a")[0] if lost == "the sum" else stage_files(tmp_path / "a")[0, 2]).unlink()
    fitted.unlearn(gone := placed(0, 2)[:1])
    assert cost(fitted)["stages"] == 1 and bits(model) == bits(fit(tmp_path / "b", loader(without(gone)))[0])


def test_corrected_rows_reach_the_sum(tmp_path):
    def corrected(names):
        data = loader(names)
        data.dataset.inputs = [-row for row in data.dataset.inputs]
        return data

    model, fitted = fit(tmp_path / "a")
    with pytest.warns(UserWarning, match="the rows have changed"):
        fitted.unlearn(gone := placed(0, 2)[:1], train_dataloaders=corrected(NAMES))
    assert bits(model) == bits(fit(tmp_path / "b", corrected(without(gone)))[0])


def test_an_interrupted_fit_goes_on_from_its_last_stage(tmp_path, monkeypatch):
    stages = []

    def count(self):
        stages.append(self.trainer.progress_bar_callback)
        assert len(stages) != 5, "the power fails"

    monkeypatch.setattr(Member, "on_train_epoch_start", count)
    model = started()
    with pytest.raises(AssertionError, match="power"):
        trainer(tmp_path / "a").fit(model, loader())
    assert bits(model) == bits(started())
    model, _ = fit(tmp_path / "a")
    assert len(stages) == 5 + 2 and bits(model) == bits(fit(tmp_path / "b")[0])


def test_ranks_that_start_apart_give_the_bits_of_one_process(tmp_path):
    class Unseeded(Member):
        def setup(self, stage):
            with torch.no_grad():
                self.net[0].weight += self.global_rank * (not stage_files(tmp_path / "a"))

    model, fitted = fit(tmp_path / "a", factory=Unseeded, strategy="ddp_fork", devices=2)
    fitted.unlearn(gone := placed(0, 1)[:1] + placed(1, 2)[:1], train_dataloaders=loader())
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(gone)))[0])


def test_nothing_that_the_module_holds_passes_between_shards(tmp_path):
    class Holder(Member):
        def __init__(self):
            super().__init__()
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            self.generator, self.losses, self.best = torch.Generator(), [], 1.0

        def on_fit_start(self):
            self.weight = torch.tensor(2.0)

        def on_train_start(self):
            self.began = time.time()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx) * torch.rand((), generator=self.generator)
            self.losses.append(loss.item())
            return loss * self.weight * self.best / (1 + sum(self.losses))

        def on_train_epoch_end(self):
            self.log("worst", max(self.losses))

        def validation_step(self, batch, batch_idx):
            self.best = self(batch[0]).abs().mean().item() * self.weight.item()

        def configure_optimizers(self):
            return self.optimizer

    model, fitted = started(Holder), trainer(tmp_path / "a")
    fitted.fit(model, loader(), DataLoader(People(["v1", "v2"]), 2))
    fitted.unlearn(gone := placed(1, 1)[:1])
    fresh, _ = fit(tmp_path / "b", loader(without(gone)), Holder)
    assert cost(fitted)["stages"] == 2 and bits(model) == bits(fresh)
    fitted.unlearn(placed(0, 2)[:1], model=started(Holder))  # whose hooks have set nothing yet
    assert cost(fitted)["stages"] == 1


@pytest.mark.parametrize("holder", ["attribute", "buffer"])
def test_class_counts_that_were_fitted_again_are_noticed(tmp_path, holder):
    def counting(count):
        class Counting(Member):
            def __init__(self):
                super().__init__()
                self._counts = {0: count if holder == "attribute" else 1}
                self.register_buffer("counts", torch.tensor(count if holder == "buffer" else 1), persistent=False)

            def training_step(self, batch, batch_idx):
                return super().training_step(batch, batch_idx) / self._counts[0] / self.counts

        return Counting

    model, _ = fit(tmp_path / "a", factory=counting(16), merged={"slices": 1})
    later = started(counting(15))
    later.load_state_dict(model.state_dict())
    if holder == "buffer":
        with pytest.raises(UnlearningError, match="start has changed since `fit`, in 'counts'"):
            trainer(tmp_path / "a", {"slices": 1}).fit(later, loader())
    else:
        with pytest.warns(UserWarning, match="start with another '_counts'"):
            trainer(tmp_path / "a", {"slices": 1}).fit(later, loader())
        assert bits(later) == bits(fit(tmp_path / "b", factory=counting(15), merged={"slices": 1})[0])


def shift(name):
    return lambda model: model.get_parameter(name).data.add_(1)


@pytest.mark.parametrize(
    ("change", "merged", "message"),
    [
        (shift("net.0.weight"), {}, "base has changed since `fit`, in 'net.0.weight'"),
        (shift("net.4.bias"), {}, "start has changed since `fit`, in 'net.4.bias'"),
        (lambda model: model.net[0].requires_grad_(True), {}, "trainable parameters has changed"),
        (lambda model: model.net[4].bias.requires_grad_(False), {}, "trainable parameters has changed"),
        (lambda model: model.register_buffer("new", torch.ones(1)), {}, "layout has changed"),
        (lambda model: None, {"shards": 3}, "shards was 2 and is now 3"),
    ],
    ids=["base", "start", "unfrozen", "frozen", "layout", "shards"],
)
def test_another_origin_is_refused_and_changes_nothing(tmp_path, change, merged, message):
    def factory():
        member = Member()
        member.net[0].requires_grad_(False)
        return member

    fit(tmp_path, factory=factory, merged={"slices": 1})
    change(model := started(factory))
    weights, files = bits(model), files_in(tmp_path / "lineage")
    with pytest.raises(UnlearningError, match=message):
        trainer(tmp_path, {"slices": 1} | merged).unlearn(["p1"], model=model, train_dataloaders=loader())
    with pytest.raises(UnlearningError, match=message):
        trainer(tmp_path, {"slices": 1} | merged).fit(model, loader())
    assert bits(model) == weights and files_in(tmp_path / "lineage") == files


def test_each_remedy_for_a_lost_start_works(tmp_path):
    model, fitted = fit(tmp_path, merged={"slices": 1})
    path, other = tmp_path / "lineage" / "state" / "start.pt", started(seed=1)
    other.load_state_dict(torch.load(path)["state_dict"], strict=False)
    path.write_bytes(b"damaged")
    with pytest.raises(UnlearningError, match=r"start\.pt is missing or damaged"):
        fitted.unlearn(["p1"])
    trainer(tmp_path, {"slices": 1}).fit(other, loader())
    assert bits(other) == bits(model)
    with pytest.raises(UnlearningError, match=r"scale was 1\.0 and is now 2\.0"):
        trainer(tmp_path, {"slices": 1, "scale": 2.0}).unlearn(["p1"], model=model, train_dataloaders=loader())
    fitted.unlearn(["p1"]).verify(model)


SHARED = torch.zeros(3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda self: self.net[4].bias.data.fill_(torch.nan), "changes of .* are not finite"),
        (lambda self: self.seen.add_(2e9), "sum over 2 shards could overflow"),
        (lambda self: self.labels.add_(1), "wrote to 'labels', of which the shards' values have no mean"),
        (lambda self: self.net[0].requires_grad_(True), "unfreezes 'net.0.weight'"),
        (lambda self: self.register_buffer("late", torch.ones(1)), "added or removed 'late'"),
        (lambda self: self.teacher.data.add_(1), "changed 'teacher', which the members share"),
        (lambda self: setattr(self, "lr", SHARED.add_(1).sum().item()), "SHARED', which the members share"),
    ],
    ids=["not finite", "overflow", "whole numbers", "unfrozen", "late", "base", "global"],
)
def test_a_stage_that_cannot_be_merged_is_refused_before_it_is_stored(tmp_path, fault, message):
    class Faulty(Member):
        spoil = fault

        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)
            self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)
            self.register_buffer("labels", torch.zeros(2, dtype=torch.long))

        def on_train_batch_start(self, batch, batch_idx):
            self.spoil()

    model = started(Faulty)
    with pytest.raises(UnlearningError, match=message):
        trainer(tmp_path).fit(model, loader())
    assert not stage_files(tmp_path) and not model.net[0].weight.requires_grad
    assert "teacher" in message or bits(model) == bits(started(Faulty))


def test_models_that_have_no_start_or_no_finite_merge_are_refused(tmp_path):
    lazy = Member()
    lazy.net[0] = nn.LazyLinear(6)
    for model, message in [(lazy, "are lazy"), (Member().requires_grad_(False), "no trainable parameter")]:
        with pytest.raises(UnlearningError, match=message):
            trainer(tmp_path).fit(model, loader())
    with pytest.raises(UnlearningError, match="would overflow"):
        fit(tmp_path, merged={"slices": 1, "scale": 1e300})


def test_hooks_have_a_log_folder_and_a_change_after_the_merge_is_named(tmp_path, monkeypatch):
    def spoil(self):
        self.net[0].bias.data.zero_()
        self.seen.zero_()

    monkeypatch.setattr(Member, "on_train_epoch_end", lambda self: Path(self.logger.log_dir, "note").touch())
    monkeypatch.setattr(Member, "on_train_end", spoil)
    with pytest.warns(UserWarning, match="changed 'net.0.bias', 'seen' after the shards were merged"):
        fit(tmp_path, merged={"slices": 1})


def test_a_hook_that_asks_for_the_whole_data_set_is_told_why_not(tmp_path, monkeypatch):
    monkeypatch.setattr(Member, "on_train_epoch_start", lambda self: self.trainer.train_dataloader.dataset.names)
    with pytest.raises(AttributeError, match="Subset of its own rows"):
        fit(tmp_path)
