"""After any requests, the model is bit for bit that of a fresh fit on the retained rows."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import ShardedModule
from lightning_unlearn.mechanisms.seeding import derive_seed, seeded
from tests.methods.sharded.common import (
    NAMES,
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


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_requests_equals_a_fresh_fit(tmp_path, seed):
    draw = random.Random(seed)
    people = [f"{draw.getrandbits(draw.randint(8, 60)):x}-{number}" for number in range(draw.randint(8, 30))]
    names = [name for name in people for _ in range(draw.randint(1, 3))]
    likelihood = {name: draw.random() for name in people[::2]} if seed % 3 == 0 else None
    settings = {
        "shards": draw.randint(1, 3),
        "sisa": {"slices": draw.randint(1, 4), "seed": draw.getrandbits(40), "likelihood": likelihood},
        "accumulate_grad_batches": draw.randint(1, 2),
        "gradient_clip_val": draw.choice([None, 0.5]),
        **[{"max_epochs": 2}, {"max_epochs": 3, "precision": "bf16-mixed"}, {"max_epochs": -1, "max_steps": 20}][
            seed % 3
        ],
    }
    batches = {"batch_size": draw.randint(2, 8), "drop_last": draw.random() < 0.5}
    model, fitted = fit(tmp_path / "a", loader(names, num_workers=seed % 2 * 2, **batches), **settings)

    for number in range(2):
        gone = draw.sample(people, draw.randint(1, len(people) // 3))
        people, names, before = without(gone, people), without(gone, names), bits(model)
        certificate = fitted.unlearn(gone)
        certificate.verify(model)
        assert (certificate.kind, certificate.num_retained) == ("exact", len(names))
        assert certificate.parameters["bit_identical"]

        # Neither the order of the rows, the number of workers nor the global seed has a part in the result.
        torch.manual_seed(draw.getrandbits(30))
        shuffled = loader(draw.sample(names, len(names)), num_workers=seed % 2 * number, **batches)
        fresh, _ = fit(tmp_path / str(number), shuffled, **settings)
        assert bits(model) == bits(fresh) != before


def test_the_comparison_sees_one_row_and_the_seed(tmp_path):
    models = [
        fit(tmp_path / "a")[0],
        fit(tmp_path / "b", loader(without(placed(0, 0)[:1])))[0],
        fit(tmp_path / "c", sisa={"seed": 1})[0],
    ]
    assert bits(models[0].members[0]) != bits(models[1].members[0])
    assert bits(models[0].members[1]) == bits(models[1].members[1]) != bits(models[2].members[1])


def test_only_the_touched_stages_are_replayed_and_the_old_ones_deleted(tmp_path):
    data = loader()
    _, fitted = fit(tmp_path, data)
    before, gone = stage_files(tmp_path), placed(1, 1)[:1]
    data.dataset.read.clear()
    certificate = fitted.unlearn(gone)

    after = stage_files(tmp_path)
    assert {stage for stage in before if before[stage] != after[stage]} == {(1, 1), (1, 2)}
    assert (cost(fitted)["shards"], cost(fitted)["stages"]) == (1, 2)
    assert data.dataset.read <= set(without(gone, placed(1)))
    assert certificate.leftovers == ()


def test_slices_and_shards_may_become_empty(tmp_path):
    model, fitted = fit(tmp_path / "a")
    first, middle, all_but_one = placed(0, 0), placed(1, 1), placed(0)[1:]
    gone = []
    for number, request in enumerate([first + middle, all_but_one, placed(0)]):
        if request := without(gone, request):
            fitted.unlearn(request)
            gone += request
            assert bits(model) == bits(fit(tmp_path / str(number), loader(without(gone)))[0])

    assert {shard for shard, _ in stage_files(tmp_path / "a")} == {1}
    inputs = torch.randn(5, 4)
    assert torch.equal(model.eval()(inputs), model.members[1](inputs).softmax(1))


def test_rows_known_by_position_in_a_split(tmp_path):
    root, train = People(), list(range(47, 7, -1))
    model, fitted = fit(tmp_path / "a", DataLoader(Subset(root, train), 4), sisa={"ids": None})
    fitted.unlearn(Subset(root, [9, 30]))
    fresh, _ = fit(tmp_path / "b", DataLoader(Subset(root, sorted(set(train) - {9, 30})), 4), sisa={"ids": None})
    assert bits(model) == bits(fresh)


def test_a_new_trainer_replays_as_the_fit_trained_on_rebuilt_data(tmp_path):
    fit(tmp_path / "a", gradient_clip_val=0.1)
    gone, model = placed(0, 1)[:2], ShardedModule(Member, 2)
    (tmp_path / "a").rename(tmp_path / "moved")
    later = trainer(tmp_path / "moved", max_epochs=None)
    later.unlearn(gone, model=model, train_dataloaders=loader(without(gone)[::-1], batch_size=9)).verify(model)
    assert cost(later)["stages"] == 2
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(gone)), gradient_clip_val=0.1)[0])


def test_a_later_fit_replays_what_new_rows_touch(tmp_path):
    new = placed(1, 2, [f"new{number}" for number in range(30)])
    model, fitted = fit(tmp_path / "a")
    fitted.unlearn(["p0"])
    before = stage_files(tmp_path / "a")

    later = trainer(tmp_path / "a")
    later.fit(model, loader(new + NAMES))
    assert [stage for stage, path in stage_files(tmp_path / "a").items() if path != before[stage]] == [(1, 2)]
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(["p0"]) + new))[0])

    assert later.unlearn([new[0], "p1"]).num_retained == len(NAMES) + len(new) - 3
    assert bits(model) == bits(fit(tmp_path / "c", loader(without(["p0", "p1"]) + new[1:]))[0])


def test_a_likely_leaver_costs_one_stage(tmp_path):
    leaver = placed(0, 0)[0]
    _, fitted = fit(tmp_path, sisa={"likelihood": {leaver: 0.9}})
    fitted.unlearn([leaver])
    assert cost(fitted)["stages"] == 1


def test_a_data_set_that_draws_on_entropy_is_noted_on_the_certificate(tmp_path):
    class Unseeded(People):
        def __getitem__(self, index):
            return self.inputs[index] + np.random.default_rng().normal(), 0

    with pytest.warns(UserWarning, match="different batches under the same seed"):
        _, fitted = fit(tmp_path, DataLoader(Unseeded(), 4))
    certificate = fitted.unlearn(["p0"])
    assert not certificate.parameters["bit_identical"]
    assert any("different batches" in sentence for sentence in certificate.assumptions)


def test_kernels_that_are_not_deterministic_stay_on_later_certificates(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not deterministic"):
        patch.setattr("lightning_unlearn.methods.sharded.replay.kernels_repeat", lambda device: False)
        _, fitted = fit(tmp_path)
    assert any("not deterministic" in sentence for sentence in fitted.unlearn(placed(0, 0)[:1]).assumptions)
    assert fitted.unlearn(placed(1, 0)[:1]).parameters["bit_identical"]  # by now every stage has been replayed


def test_a_replay_keeps_the_fits_threads_unless_told_otherwise(tmp_path):
    threads, own = set(), torch.get_num_threads()

    class Watching(Member):
        def on_train_start(self):
            threads.add(torch.get_num_threads())

    model, _ = fit(tmp_path, factory=Watching)
    torch.set_num_threads(2)
    try:
        same = trainer(tmp_path, {"threads": None}).unlearn(["p0"], model=model, train_dataloaders=loader())
        assert (same.parameters["bit_identical"], same.parameters["threads"]) == (True, 1)
        assert (threads, torch.get_num_threads()) == ({1}, 2)
        other = trainer(tmp_path, {"threads": 2}).unlearn(["p1"], model=model, train_dataloaders=loader())
    finally:
        torch.set_num_threads(own)
    assert any("number of threads" in sentence for sentence in other.assumptions)
    assert other.parameters["threads"] is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_the_certificate_follows_the_deterministic_flag(tmp_path):
    options = {"accelerator": "cuda", "precision": "16-mixed"}
    try:
        model, fitted = fit(tmp_path / "a", deterministic=True, **options)
        assert fitted.unlearn(["p0"]).parameters["bit_identical"]
        assert bits(model) == bits(fit(tmp_path / "b", loader(without(["p0"])), deterministic=True, **options)[0])
    finally:
        torch.use_deterministic_algorithms(False)
    assert not fitted.unlearn(["p1"]).parameters["bit_identical"]


def test_manual_optimisation_and_double_precision(tmp_path):
    class Manual(Member):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(nn.functional.cross_entropy(self(batch[0]), batch[1]))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[:2].parameters(), 0.1, 0.9), torch.optim.Adam(self.net[2:].parameters())

    options = {"factory": Manual, "precision": "64-true"}
    fit(tmp_path / "a", **options)
    gone, model = placed(0, 1)[:1], ShardedModule(Manual, 2)
    trainer(tmp_path / "a", precision="64-true").unlearn(gone, model=model, train_dataloaders=loader())
    assert model.members[0].net[0].weight.dtype == torch.float64
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(gone)), **options)[0])


def test_no_stage_holds_a_frozen_layer_that_the_factory_makes(tmp_path):
    def factory():
        member = Member()
        member.net[0].requires_grad_(False)
        return member

    model, fitted = fit(tmp_path / "a", factory=factory, max_epochs=1)
    fitted.unlearn(gone := placed(0, 2)[:1])
    assert bits(model) == bits(fit(tmp_path / "b", loader(without(gone)), factory, max_epochs=1)[0])
    stored = {name for path in stage_files(tmp_path / "a").values() for name in torch.load(path)["snapshot"]["weights"]}
    assert "net.4.weight" in stored and "net.0.weight" not in stored
    with seeded(derive_seed(0, "member", 1)):
        assert torch.equal(model.members[1].net[0].weight, factory().net[0].weight)


def test_lazy_layers_get_their_sizes_and_nothing_else_from_the_rows(tmp_path):
    def factory():
        member = Member()
        member.net[0], member.net[1] = nn.LazyLinear(6), nn.LazyBatchNorm1d()
        return member

    options, gone = {"sisa": {"slices": 1}, "max_epochs": 1}, NAMES[:1]
    model, later = fit(tmp_path / "a", factory=factory, **options)[0], ShardedModule(factory, 2)
    later.load_state_dict(model.state_dict())
    again = trainer(tmp_path / "a", **options)
    again.unlearn(gone, model=later, train_dataloaders=loader()).verify(later)
    assert cost(again)["stages"] == 1
    assert bits(later) == bits(fit(tmp_path / "b", loader(without(gone)), factory, **options)[0])
