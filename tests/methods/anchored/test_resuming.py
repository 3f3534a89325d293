"""Requests that are killed, and taken up by another process."""

import os
import random
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import IterableDataset

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent
from lightning_unlearn.methods.anchored.progress import RESUMED
from lightning_unlearn.store import checkpoints
from tests.contract.cases import BUDGET
from tests.jobs import TWO, hold, job, statuses, until
from tests.streams import Rows, samples, streamed, write_shards
from tests.support import Net, People, files_in, flip, in_child, loader, same_bits, state_of, trainer_for

EPOCH, EPOCHS = 3, 4  # batches of 8, from 24 rows less one or two
PROGRESS = Path("a/scratch/progress")
PLAN = {"stop": None, "lr": 0.02}
noisy = partial(NoisyFinetune, **BUDGET, steps=8)


class Interrupted(Exception):
    pass


class Busy(Net):
    """It draws from every generator, has state everywhere, and notes each step in the file `steps`."""

    def __init__(self, width=8):
        super().__init__(width, norm=True)
        self.seen = 0

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            with Path("steps").open("a") as file:
                file.write("x")
        if PLAN["stop"] and Path("steps").stat().st_size >= PLAN["stop"][0]:
            PLAN["stop"][1]()
        self.seen += 1
        shift = torch.rand(()) + np.random.rand() + random.random() + self.seen / 100
        return super().training_step((batch[0] + shift / 10, batch[1]), batch_idx)

    def on_train_epoch_end(self):
        if self.current_epoch == 0 and self.trainer.world_size == 1:
            self.layers[0].bias.requires_grad_(False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=PLAN["lr"])
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


class Best(Busy):
    def on_fit_end(self):
        if path := self.trainer.checkpoint_callback and self.trainer.checkpoint_callback.best_model_path:
            self.load_state_dict(torch.load(path)["state_dict"])


def rows(data=None, **options):
    return loader(data or People(range(24)), shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def fit(method, data=None):
    torch.manual_seed(0)
    trainer = trainer_for(method(dirpath="a"), max_epochs=1)
    trainer.fit(Busy(), rows() if data is None else data)
    trainer.save_checkpoint("old.ckpt")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise Interrupted


def request(method, forget=(1,), *, stop=None, seed=0, folder="a", kind=Busy, flags=dict, data=rows, **options):
    """As a new script would. It returns the certificate, the model and how many steps it took."""
    PLAN["stop"] = stop
    Path("steps").write_text("")
    torch.manual_seed(seed)
    model, flags = kind(), {"max_epochs": EPOCHS} | flags()
    trainer = trainer_for(method(dirpath=folder), *flags.pop("callbacks", ()), **flags)
    options = {"train_dataloaders": data(), "val_dataloaders": loader(People(range(90, 98)))} | options
    certificate = trainer.unlearn(list(forget), model=model, ckpt_path="old.ckpt", **options)
    certificate.verify(model)
    return certificate, model, Path("steps").stat().st_size


def killed(method, step, **options):
    assert in_child(partial(request, method, stop=(step, kill), **options)) == -signal.SIGKILL


def interrupted(method, step, **options):
    with pytest.raises(UnlearningError, match="Interrupted"):
        request(method, stop=(step, fail), **options)
    PLAN["stop"] = None


@pytest.fixture(autouse=True)
def plan(monkeypatch):
    monkeypatch.setitem(PLAN, "stop", None)
    monkeypatch.setitem(PLAN, "lr", 0.02)


def steered():
    best = ModelCheckpoint("mine", monitor="val_loss", mode="max")
    return {"callbacks": [best, EarlyStopping("val_loss", mode="max", patience=3)], "max_epochs": 9}


@pytest.mark.parametrize(
    ("method", "first", "options"),
    [
        (Retrain, 0, {}),
        (partial(Retrain, anchor="fresh"), 0, {"flags": lambda: {"max_epochs": None, "max_steps": 11}}),
        (Retrain, 0, {"flags": lambda: {"callbacks": [EMAWeightAveraging(decay=0.5)], "accumulate_grad_batches": 2}}),
        (Retrain, 0, {"flags": steered, "kind": Best}),
        (partial(noisy, noise_seed=3), 8 + EPOCH, {}),  # the noisy steps, and the batches for BatchNorm
    ],
    ids=["epochs", "steps", "average", "best", "recovery"],
)
def test_kills_lose_at_most_an_epoch_each_and_change_no_bit(method, first, options):
    fit(method)
    shutil.copytree("a", "b")
    plain, whole, steps = request(method, folder="b", **options)
    killed(method, first + EPOCH + 1, **options)  # in the first step of the second epoch
    killed(method, 2 * EPOCH, seed=1, forget=(), **options)  # in the last step of the third
    certificate, model, left = request(method, seed=2, forget=(), **options)
    assert left == steps - first - 2 * EPOCH
    assert same_bits(model, whole) and model.seen == whole.seen and not model.layers[0].bias.requires_grad
    assert set(certificate.assumptions) == {*plain.assumptions, RESUMED}
    assert not Path("a/scratch").exists()


@pytest.mark.parametrize("seed", [None, 5])
def test_noisy_steps_go_on_from_the_very_iterate_under_new_noise(seed, monkeypatch):
    method, step = partial(noisy, recovery_epochs=0, noise_seed=seed, anchor="fresh"), NoisyDescent.step
    fit(method)

    def noting(descent):
        before = torch.cat([part.flatten() for part in descent._master])
        step(descent)
        after = torch.cat([part.flatten() for part in descent._master])
        torch.save((descent.steps, before, after, descent._anchor), f"step-{len([*Path().glob('step-*')])}")

    monkeypatch.setattr(NoisyDescent, "step", noting)
    killed(method, 6)
    stored = b"".join(files_in("a").values())
    certificate, *_ = request(method, seed=1)
    numbers, starts, ends, anchors = zip(*(torch.load(f"step-{n}") for n in range(10)), strict=True)
    assert numbers == (1, 2, 3, 4, 5, 4, 5, 6, 7, 8) and torch.equal(starts[5], ends[2])
    assert all(map(torch.equal, anchors[0], anchors[-1]))
    noise = torch.stack(ends) - torch.stack(starts)
    assert noise.std().item() == pytest.approx(certificate.parameters["noise_scale"], rel=0.1)
    assert (torch.corrcoef(noise) - torch.eye(10)).abs().max() < 0.6  # 99 weights; repeated noise gives 1
    for iterate in (ends[2], ends[2] + torch.cat([part.flatten() for part in anchors[0]])):
        assert iterate[:4].numpy().tobytes() not in stored
    assert not Path("a/scratch").exists()


def test_no_early_iterate_outlasts_the_noisy_steps_and_the_last_is_not_drawn_again(monkeypatch):
    fit(noisy)
    interrupted(noisy, 8 + EPOCH + 1)
    (record,) = map(checkpoints.load, PROGRESS.glob("noise-*"))
    assert record["steps"] == 8 and "iterate" not in record
    monkeypatch.delattr(GaussianNoise, "step_")
    assert request(noisy)[2] == EPOCH * EPOCHS


class Relabelled(People):
    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values, 0 if index == 20 else label


class Edited(Busy):
    def forward(self, inputs):
        return 2 * self.layers(inputs)


def pretrained(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Busy()


CHANGES = {
    "the request": {"forget": [2]},
    "max_epochs": {"flags": lambda: {"max_epochs": 3}},
    "the callbacks": {"flags": lambda: {"callbacks": [EarlyStopping("val_loss", patience=9)]}},
    "the retained data": {"data": lambda: rows(Relabelled(range(24)))},
    "retained data": {"data": partial(rows, batch_size=9)},
    "the code": {"kind": Edited},
    "the anchor": {"method": partial(Retrain, anchor=partial(pretrained, 8))},
    "the method": {"method": partial(noisy, anchor=partial(pretrained, 7), noise_seed=1)},
    "the optimizers": {},
}


@pytest.mark.parametrize("cause", CHANGES)
def test_other_inputs_mean_a_new_beginning(cause):
    method = partial(Retrain, anchor=partial(pretrained, 7))
    fit(method)
    shutil.copytree("a", "b")
    interrupted(method, EPOCH + 1)
    PLAN["lr"] = 0.01 if cause == "the optimizers" else 0.02
    options = {"method": method, "forget": []} | CHANGES[cause]
    with pytest.warns(UserWarning, match=f"begins again.*{cause}"):
        _, model, steps = request(**options)
    _, fresh, whole = request(**options | {"forget": [1, *options["forget"]], "folder": "b"})
    assert steps == whole and same_bits(model, fresh)


def test_other_noise_or_another_old_model_means_a_new_beginning():
    fit(noisy)
    interrupted(noisy, 5)
    with pytest.warns(UserWarning, match="begins again.*`epsilon`"):
        interrupted(partial(noisy, epsilon=0.5), 1)
    assert not PROGRESS.exists()

    shutil.rmtree("a")
    trainer = trainer_for(noisy(dirpath="a"), ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    trainer.fit(Busy(), rows())
    shutil.copy("epoch=0.ckpt", "old.ckpt")
    interrupted(noisy, 5)
    shutil.copy("epoch=1.ckpt", "old.ckpt")
    with pytest.warns(UserWarning, match="begins again.*the old model"):
        interrupted(noisy, 1)


@pytest.mark.parametrize("damage", ["index", "bit", "gone", "old weights"])
def test_damaged_progress_is_named_and_done_again(damage):
    fit(Retrain)
    interrupted(Retrain, EPOCH + 1)
    (path,) = PROGRESS.glob("index.pt" if damage == "index" else "training-*")
    if damage == "gone":
        path.unlink()
    elif damage == "old weights":
        checkpoints.save(path, checkpoints.load(path) | {"weights": torch.load("old.ckpt")["state_dict"]})
    else:
        flip(path, path.stat().st_size // 2, 1)
    with pytest.warns(UserWarning, match=f"{path.name} is missing or damaged"):
        certificate, _, steps = request(Retrain)
    assert steps == EPOCH * EPOCHS and RESUMED not in certificate.assumptions


class Relapsing(Busy):
    hook = "on_train_start"

    def on_train_start(self):
        if Path("relapse").exists() and self.hook == "on_train_start":
            self.load_state_dict(torch.load("old.ckpt")["state_dict"])

    def on_fit_end(self):
        if Path("relapse").exists():
            self.load_state_dict(torch.load("old.ckpt")["state_dict"])


@pytest.mark.parametrize("hook", ["on_train_start", "on_fit_end"])
def test_a_resumed_training_is_guarded_too(hook, monkeypatch):
    monkeypatch.setattr(Relapsing, "hook", hook)
    fit(Retrain)
    interrupted(Retrain, EPOCH + 1, kind=Relapsing)
    Path("relapse").touch()
    with pytest.raises(UnlearningError, match="were replaced"):
        request(Retrain, kind=Relapsing)
    assert PROGRESS.exists() is (hook == "on_train_start")  # only what was kept before the fault


@pytest.mark.parametrize(("value", "steps"), [(7, EPOCH * (EPOCHS - 1)), (torch.ones(3), EPOCH * EPOCHS)])
def test_figures_that_an_adopted_model_brought_along_are_not_resumed_with(value, steps):
    def used():
        model = Busy()
        model.left_by_training = value
        return model

    trainer = trainer_for(max_epochs=1)
    trainer.fit(Busy(), rows())
    trainer.save_checkpoint("old.ckpt")
    interrupted(Retrain, EPOCH + 1, kind=used)
    assert request(Retrain)[2] == steps


def test_state_that_cannot_be_stored_is_named():
    class Odd(ModelCheckpoint):
        def state_dict(self):
            return {"table": np.ones(2)}

    fit(Retrain)
    with pytest.warns(UserWarning, match="its training begins again: .*table"):
        request(Retrain, flags=lambda: {"callbacks": [Odd("mine")]})


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield People()[random.randrange(2, 24)]


def test_an_endless_stream_is_kept_after_each_epochs_worth_of_rows():
    fit(Retrain)
    options = {"flags": lambda: {"max_epochs": None, "max_steps": 10}, "retain": loader(Endless())}
    killed(Retrain, 2 * EPOCH + 2, **options)
    assert request(Retrain, **options)[2] == 10 - 2 * EPOCH


@pytest.mark.parametrize("method", [Retrain, noisy], ids=["Retrain", "NoisyFinetune"])
def test_a_request_on_tar_shards_is_resumed_unless_they_have_changed(method):
    paths = write_shards((16, 8))
    options = {"data": lambda: streamed(samples(paths)), "forget": ["p1"], "val_dataloaders": None}
    fit(method, options["data"]())
    shutil.copytree("a", "b")
    whole = request(method, folder="b", **options)[2]
    killed(method, EPOCH + 2, **options)
    shutil.rmtree("b")
    shutil.copytree("a", "b")
    certificate, _, left = request(method, **options)
    assert left == whole - EPOCH and certificate.num_retained == 23 and not Path("a/scratch").exists()
    write_shards((8, 16))
    with pytest.warns(UserWarning, match="begins again.*the retained data"):
        interrupted(method, 1, folder="b", **options)


def test_nothing_is_kept_of_a_stream_whose_ids_could_not_drop_the_forgotten_rows():
    fit(Retrain, streamed(Rows(range(24)), "name"))
    with pytest.raises(UnlearningError, match="none that `fit` recorded"):
        request(Retrain, ["p1"], data=lambda: streamed(Rows(range(24, 48)), lambda row: row["n"]))
    assert Path("steps").stat().st_size == EPOCH and not PROGRESS.exists()


def test_a_requeued_job_goes_on_with_two_ranks():
    """SLURM sends the requeue signal, then SIGTERM. The first job is in the noisy steps, and the second in recovery."""
    method = partial(noisy, steps=5, recovery_epochs=3)
    fit(method)

    def script(stop):
        _, model, _ = request(method, stop=stop, flags=lambda: dict(TWO), data=partial(rows, batch_size=4))
        torch.save(state_of(model), f"rank-{os.environ['SLURM_PROCID']}")

    for number, step in enumerate([EPOCH + 1, 2 + 2 * EPOCH + EPOCH + 2], 1):
        with job(partial(script, (step, partial(hold, "held")))) as ranks:
            until(Path("held").exists, "the step")
            for rank in ranks:
                os.kill(rank.pid, signal.SIGUSR1)
            until(lambda: Path("requeued").exists() and len(Path("requeued").read_text()) == 10 * number, "scontrol")  # noqa: B023
            for rank in ranks:
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.SIGTERM)
            assert 0 not in statuses(ranks)
        Path("held").unlink()
    with job(partial(script, None)) as ranks:
        assert statuses(ranks) == [0, 0]
    assert Path("steps").stat().st_size == 2 * EPOCH and same_bits(torch.load("rank-0"), torch.load("rank-1"))
    assert not [*Path().rglob("hpc_ckpt*")] and not Path("a/scratch").exists()
