import math
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint, WeightAveraging
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from lightning_unlearn import PrivateTraining, Retrain, UnlearningError
from lightning_unlearn.engine.positions import SAME_ORDER
from tests.methods.private.problems import BUDGET, ROWS, At, Classifier, Quadratic, crash, flat, loader
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:Be aware that when using")


def private(**options):
    return PrivateTraining(**BUDGET | options)


def fitted(*callbacks, method=None, **options):
    model, trainer = Classifier(), trainer_for(method or private(), *callbacks, **options)
    trainer.fit(model, loader(), loader())
    return model, trainer


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_with_negligible_noise_it_equals_opacus_on_the_same_batches(accumulate):
    model, data = Classifier(), loader(15)
    trainer = trainer_for(private(epsilon=1e12, grad_clip=0.5), accumulate_grad_batches=accumulate)
    trainer.fit(model, data)

    twin = Classifier()
    net = GradSampleModule(twin.net)
    optimizer = DPOptimizer(
        twin.configure_optimizers(), noise_multiplier=0, max_grad_norm=0.5, expected_batch_size=15 * accumulate
    )
    for start in range(0, len(model.served), accumulate):
        inputs, labels, _ = data.dataset[sum(model.served[start : start + accumulate], [])]  # noqa: RUF017
        optimizer.zero_grad()
        F.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    assert len(set(map(len, model.served))) > 1
    assert (flat(model) - flat(twin)).norm() < 1e-3 * (flat(twin) - flat(Classifier())).norm()


@pytest.mark.parametrize(("batch_size", "accumulate"), [(20, 1), (5, 4), (1, 1)])  # a third of the last are empty
def test_the_noise_that_the_certificate_states_is_in_the_weights(batch_size, accumulate):
    model = Quadratic()
    trainer = trainer_for(private(grad_clip=2.0), max_steps=12, max_epochs=-1, accumulate_grad_batches=accumulate)
    trainer.fit(model, loader(batch_size))
    parameters = trainer.unlearn([0]).parameters
    assert (parameters["steps"], parameters["sample_rate"]) == (12, pytest.approx(batch_size * accumulate / ROWS))
    expected = parameters["noise_multiplier"] * 2.0 * math.sqrt(12) / (batch_size * accumulate)
    assert flat(model).std() == pytest.approx(expected, rel=0.025)
    assert stats.kstest(flat(model) / expected, "norm").pvalue > 1e-6


def test_seeding_everything_does_not_repeat_the_noise_or_the_batches():
    (one, _), (other, _) = fitted(), fitted()
    assert one.served != other.served
    assert not torch.allclose(flat(one), flat(other), atol=0.01)


def test_the_stand_in_of_an_empty_batch_leaves_no_trace():
    def train(first_row):
        data, model = loader(1), Classifier()
        data.dataset.tensors[0][0] = first_row
        trainer_for(private(noise_seed=1), max_steps=10, max_epochs=-1).fit(model, data)
        assert [0] in model.served  # never drawn with this seed
        return flat(model)

    assert torch.equal(train(0.3), train(-5.0))


def test_one_hostile_row_moves_a_step_by_no_more_than_the_clip_allows():
    def train(row):
        data, model = loader(ROWS), Classifier(nn.Identity())
        data.dataset.tensors[0][3] = row
        trainer_for(private(noise_seed=0), max_steps=1, max_epochs=-1).fit(model, data)
        return flat(model).double()

    without = train(math.nan)  # such a row adds nothing
    moves = [float((train(row) - without).norm()) * ROWS / 0.1 for row in (1e6, -1e6)]
    assert 0.99 < max(moves) <= 1


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_requests_are_free_until_the_budget_is_spent():
    model, trainer = fitted(method=private(max_forget=3))
    trained, first = flat(model), trainer.unlearn([4])
    opacus = PRVAccountant()
    opacus.history = [tuple(first.parameters[name] for name in ("noise_multiplier", "sample_rate", "steps"))]
    assert first.epsilon == pytest.approx(opacus.get_epsilon(1e-5, eps_error=0.003), abs=0.007)

    second = trainer.unlearn([5, 6])
    assert (second.kind, second.num_forgotten) == ("certified", 3)
    assert first.epsilon < 0.99 < second.epsilon <= 1
    with pytest.raises(UnlearningError, match=r"4 rows are forgotten.*at epsilon=1\.\d+, .* covers 3 rows"):
        trainer.unlearn([7])
    second.verify(model)
    assert torch.equal(flat(model), trained)
    assert pickle.dumps(model.net)

    assert 1 < trainer_for(private(epsilon=2.0)).unlearn([7], model=model).epsilon < 2
    assert trainer_for(Retrain()).unlearn([8], model=model, train_dataloaders=loader()).kind == "exact"


def test_rows_that_share_an_id_all_count():
    with pytest.warns(UserWarning, match="An id has 4 rows.*Raise `max_forget`"):
        _, trainer = fitted(method=private(max_forget=3, ids=[f"person {row // 4}" for row in range(ROWS)]))
    with pytest.raises(UnlearningError, match="4 rows are forgotten"):
        trainer.unlearn(["person 2"])


def test_an_interrupted_run_is_accounted_as_it_ran():
    trainer = trainer_for(private(), At(3, crash))
    with pytest.raises(OSError, match="went down"):
        trainer.fit(Classifier(), loader())
    certificate = trainer.unlearn([0])
    assert certificate.parameters["stretches"] == [[3, 1]]
    assert certificate.epsilon < 0.7
    assert any("stopped short" in sentence for sentence in certificate.assumptions)


def test_a_stop_that_was_read_off_the_model_is_charged_for_the_whole_plan():
    _, trainer = fitted(EarlyStopping("val_loss", stopping_threshold=1e9), max_epochs=3)
    certificate = trainer.unlearn([0])
    assert (certificate.parameters["steps"], certificate.parameters["stretches"]) == (18, [[18, 1]])
    assert any("val_loss" in sentence for sentence in certificate.assumptions)


@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 4}])
def test_a_resumed_run_keeps_its_noise_and_its_count(every):
    saver = ModelCheckpoint("saved", **every)
    with pytest.raises(OSError, match="went down"):
        fitted(saver, At(7, crash))
    model, trainer = Classifier(seed=1), trainer_for(private())
    trainer.fit(model, loader(6), ckpt_path=saver.best_model_path)  # the batch size no longer counts
    whole = fitted()[1].unlearn([0])
    certificate = trainer.unlearn([0])
    assert certificate.parameters == whole.parameters
    assert set(certificate.assumptions) == {*whole.assumptions, SAME_ORDER}  # a new Trainer got a new data set


def test_an_interrupted_model_goes_on_with_its_steps_counted():
    model = Classifier()
    with pytest.raises(OSError, match="went down"):
        trainer_for(private(total_steps=17), At(5, crash)).fit(model, loader())
    trainer = trainer_for(private())
    trainer.fit(model, loader())
    certificate = trainer.unlearn([0])
    assert certificate.parameters["stretches"] == [[17, 1]]
    assert certificate.epsilon > 0.99


def test_a_later_fit_leaves_forgotten_rows_out_and_charges_only_the_others():
    model, trainer = fitted(method=private(max_forget=25))
    trainer.unlearn(range(10))
    model.served.clear()
    trainer = trainer_for(private())
    with pytest.warns(UserWarning, match="calibrated for 12 steps, and this fit goes on to 24"):
        trainer.fit(model, loader())
    assert min(row for batch in model.served for row in batch) >= 10
    assert trainer.unlearn([10, 11]).parameters["stretches"] == [[12, 12], [12, 2]]


def test_only_weights_that_training_left_are_certified():
    saver = ModelCheckpoint("saved", save_top_k=-1, filename="{epoch}")
    model, trainer = fitted(saver, method=private(max_forget=3))
    first_epoch = "saved/epoch=0.ckpt"
    early = trainer.unlearn([0], ckpt_path=first_epoch)
    early.verify(first_epoch)
    assert early.parameters["stretches"] == [[12, 1]]  # picking it may have looked at all the later ones

    with torch.no_grad():
        model.net[0].bias += loader().dataset[1][0].sum()
    with pytest.raises(UnlearningError, match="not among those that training left"):
        trainer_for(private()).fit(model, loader())
    assert trainer.unlearn([1]).model_digest == early.model_digest


def test_a_new_model_gets_the_stored_weights_and_a_damaged_file_is_refused():
    method = partial(private, max_forget=2, dirpath="lineage")
    model, _ = fitted(method=method())
    fresh = Classifier()
    trainer_for(method()).unlearn([0], model=fresh)
    assert torch.equal(flat(fresh), flat(model))

    (path,) = Path("lineage/state").glob("*-changes.pt")
    content = torch.load(path, weights_only=True)
    content["state"]["net.0.bias"] += 1
    torch.save(content, path)
    with pytest.raises(UnlearningError, match="damaged"):
        trainer_for(method()).unlearn([1], model=Classifier())


@pytest.mark.parametrize(
    ("callbacks", "options"),
    [
        ([WeightAveraging], {}),
        ([], {"precision": "bf16-mixed"}),
        ([], {"precision": "64-true", "gradient_clip_val": 0.1}),
        ([], {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 0.5}),
    ],
)
def test_trainer_options_keep_the_accounting(callbacks, options):
    model, trainer = fitted(*(make() for make in callbacks), **options)
    assert model.served[:3] != model.served[len(model.served) // 2 :][:3]
    trained, certificate = flat(model), trainer.unlearn([0])
    assert certificate.parameters["steps"] == trainer.global_step
    assert 0.99 < certificate.epsilon <= 1
    assert torch.equal(flat(model), trained)


def test_two_ranks_take_the_very_steps_of_one():
    def train(batch_size, **options):
        model = Classifier()
        trainer = trainer_for(private(noise_seed=0), accumulate_grad_batches=2, max_steps=10, max_epochs=-1, **options)
        trainer.fit(model, loader(batch_size))  # so small that a rank's share is often empty
        return trainer.unlearn([0], model=model).parameters, flat(model)

    (one, single), (two, double) = train(2), train(1, devices=2, strategy="ddp_fork")
    assert one == two
    torch.testing.assert_close(single, double)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_noise_on_cuda():
    model, trainer = Quadratic(), trainer_for(private(), accelerator="cuda", devices=1)
    trainer.fit(model, loader())
    expected = trainer.unlearn([0]).parameters["noise_scale"] * math.sqrt(12)
    assert flat(model).std().item() == pytest.approx(expected, rel=0.025)


class Remembers(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5), persistent=False)

    def training_step(self, batch, batch_idx):
        self.mean += batch[0].mean(0)
        return super().training_step(batch, batch_idx)


class Unfreezes(Classifier):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)


class GoesAround(Classifier):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.optimizer.step(optimizer_closure)
        optimizer._on_after_step()


class Manual(Classifier):
    automatic_optimization = False


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Classifier(nn.BatchNorm1d(8)), "GroupNorm"),
        (lambda: Classifier(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))), "other rows.*reduction='none'"),
        (lambda: Classifier(loss=partial(F.cross_entropy, reduction="sum")), "mean of the rows"),
        (lambda: Classifier(optimizer=torch.optim.LBFGS), "LBFGS"),
        (Manual, "UnlearnableModule"),
        (Remembers, "changed 'mean'"),
        (Unfreezes, "frozen"),
        (GoesAround, "had no noise"),
    ],
)
def test_a_module_that_would_void_the_bound_is_refused(model, message):
    model, trainer = model(), trainer_for(private())
    with pytest.raises(UnlearningError, match=message):
        trainer.fit(model, loader())
    assert not any(layer._forward_hooks for layer in model.modules())
    if isinstance(model, Remembers | GoesAround):
        with pytest.raises(UnlearningError):
            trainer.unlearn([0])


@pytest.mark.parametrize(
    ("callbacks", "options", "data", "message"),
    [
        ([], {"max_epochs": -1}, None, "max_steps"),
        ([], {"precision": "bf16-true"}, None, "float32"),
        ([partial(GradientAccumulationScheduler, {1: 2})], {}, None, "sampling rate"),
        ([partial(EarlyStopping, "train_loss")], {}, None, "held-out"),
        ([partial(At, 1, lambda trainer: setattr(trainer, "accumulate_grad_batches", 2))], {}, None, "constant"),
        ([], {}, lambda: loader(sampler=WeightedRandomSampler([1.0] * ROWS, ROWS)), "favours some"),
        ([], {}, lambda: iter(loader()), "map-style"),
    ],
)
def test_a_training_that_would_void_the_bound_is_refused(callbacks, options, data, message):
    with pytest.raises(UnlearningError, match=message):
        trainer_for(private(), *(make() for make in callbacks), **options).fit(Classifier(), (data or loader)())


@pytest.mark.parametrize(("rows", "message"), [(range(41), "added after"), ([0, *range(40)], "added rows")])
def test_added_rows_are_refused(rows, message):
    model, data = Classifier(), loader().dataset
    trainer_for(private()).fit(model, DataLoader(Subset(data, range(40)), 10))
    with pytest.raises(UnlearningError, match=message):
        trainer_for(private()).fit(model, DataLoader(Subset(data, rows), 10))


@pytest.mark.parametrize("bad", [{"epsilon": math.nan}, {"delta": 1}, {"grad_clip": 0}, {"max_forget": 0.5}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        private(**bad)
