"""An audit takes users' models and data as they come, changes nothing of theirs, and refuses what it cannot judge."""

import json
import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import lightning_unlearn as lu
from lightning_unlearn.audit import Claimed
from lightning_unlearn.audit.rows import split_rows
from tests.audit.subjects import do_nothing, tiny, wrapped
from tests.support import Net, People, files_in, fitted, loader

TEST = People(range(100, 124))


def test_a_method_in_service_keeps_its_lineage():
    method = lu.Retrain(dirpath="lineage", ids="names", purge_checkpoints=True)
    trainer, _ = fitted(method)
    trainer.unlearn(["p1"])
    before = files_in(".")
    assert tiny(method=method).certificate.num_forgotten == 4
    assert files_in(".") == before
    assert trainer.unlearn(["p2"]).num_forgotten == 2


def test_runs_use_the_users_callbacks_and_write_to_none_of_their_folders():
    epochs = []

    class Owning(Net):
        def configure_callbacks(self):
            return [lu.Retrain(dirpath="lineage"), ModelCheckpoint(dirpath="best")]

        def on_train_epoch_end(self):
            epochs.append(self.current_epoch)

    stopping = EarlyStopping("val_loss", min_delta=100, patience=1)
    flags = {"max_epochs": 9, "logger": CSVLogger("logs"), "default_root_dir": "root", "enable_progress_bar": True}
    tiny(
        model=Owning,
        val=loader(TEST),
        trainer=flags | {"callbacks": [stopping, LearningRateMonitor(), TQDMProgressBar()]},
    )
    assert list(Path().iterdir()) == []
    assert max(epochs) == 1
    assert stopping.wait_count == 0


def test_a_seed_repeats_an_audit_and_no_random_state_moves():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def scores(seed):
        return json.loads(tiny(seed=seed).to_json())["comparison"]["differencing"]

    L.seed_everything(1)
    expected = draws()
    L.seed_everything(1)
    first = scores(5)
    assert draws() == expected
    assert os.environ["PL_GLOBAL_SEED"] == "1"
    assert first == scores(5) != scores(None)


def test_runs_differ_although_the_factory_fixes_the_seed():
    draws = []

    def seeded():
        L.seed_everything(0)
        return Net()

    tiny(model=seeded, method=Claimed(lambda *_: draws.append(torch.rand(()).item())))
    assert len(set(draws)) == len(draws) == 2


def test_a_procedure_gets_the_chosen_rows_and_may_return_a_new_model():
    people, seen = People(range(40)), []

    def replace(model, retain, forget):
        seen.append([{tuple(row.tolist()) for rows, _ in part for row in rows} for part in (retain, forget)])
        model = wrapped()
        nn.init.zeros_(model.model.weight)
        return model

    train = DataLoader(Subset(people, range(10, 34)), batch_size=12)
    report = tiny(
        method=Claimed(replace), train=train, test=Subset(people, [*range(10), *range(34, 40)]), forget=[0, 3]
    )
    retained, forgotten = seen[-1]
    assert forgotten == {tuple(people[index][0].tolist()) for index in (10, 13)}
    assert len(retained - forgotten) == report.settings["retained"] == 22
    assert report.comparison.models["unlearned"].attacks["loss"].auc == 0.5  # held-out rows match them in class


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", [int, float, np.int32, torch.tensor, lambda y: np.array([y]), lambda y: [y]])
def test_canaries_are_test_rows_with_a_wrong_label_of_the_same_type(classes, kind):
    rows = [(number, kind(number % classes)) for number in range(60)]
    split = split_rows(DataLoader(rows[:20]), DataLoader(rows[20:]), 2, 10, 1, np.random.default_rng(0))
    canaries = [split.pool[place] for place in split.pairs.ravel()]
    labels = split.pool.labels(split.pairs.ravel())
    assert len({number for number, _ in canaries} - set(range(20))) == 20
    assert all(type(label) is type(rows[0][1]) for _, label in canaries)
    assert all(number % classes != label for (number, _), label in zip(canaries, labels, strict=True))
    assert np.sum(labels[::2] != labels[1::2]) <= (classes == 2)


def test_dict_rows():
    train, test = ([{"x": x, "y": y} for x, y in People(part)] for part in (range(24), range(100, 124)))
    report = tiny(
        model=lambda: wrapped(unpack=lambda batch: (batch["x"], batch["y"])),
        **{"train": DataLoader(train, batch_size=4), "test": test, "label": "y"},
    )
    assert report.comparison.models["retrained"].test_accuracy > 0.8


def test_a_single_logit():
    inputs = torch.randn(80, 6)
    rows = TensorDataset(inputs, (inputs[:, :1] > 0).float())
    train, test = DataLoader(Subset(rows, range(50)), batch_size=4), Subset(rows, range(50, 80))
    report = tiny(model=lambda: wrapped(1, loss=F.binary_cross_entropy_with_logits), train=train, test=test)
    assert report.comparison.models["retrained"].test_accuracy > 0.8


def test_a_module_whose_forward_gives_no_logits_needs_predict():
    class Headless(Net):
        forward = L.LightningModule.forward

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.layers(batch[0]), batch[1])

    with pytest.raises(lu.UnlearningError, match="predict="):
        tiny(model=Headless)
    assert tiny(model=Headless, predict=lambda model, batch: model.layers(batch[0])).certificate.kind == "exact"


def test_progress_counts_every_run(capsys):
    tiny(method=Claimed(do_nothing), shadows=4, runs=1, progress=True)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Many-run audit" in printed.err
    assert "15/15" in printed.err.split("\r")[-1]


SHARED, PEOPLE = Net(), People(range(48))
REFUSALS = {
    "unlearning callback": {"method": do_nothing},
    "new, untrained module": {"model": SHARED},
    "share weights": {"model": lambda: SHARED},
    "UnlearnableModule": {"model": lambda: nn.Linear(6, 3)},
    "Trainer's arguments": {"trainer": 3},
    "no limit": {"trainer": {}},
    "one process": {"trainer": {"max_epochs": 1, "accelerator": "cpu", "devices": 2}},
    "even number": {"shadows": 3},
    "`alpha`": {"alpha": 1},
    "`reference`": {"reference": "retrain"},
    "`predict`": {"predict": "logits"},
    "Lower `canaries`": {"canaries": 13},
    "1,000,000,000,000 rows": {"forget": 10**12},
    "names 0 rows": {"forget": []},
    "number of rows, or indices": {"forget": "ids.txt"},
    "does not serve": {"train": DataLoader(PEOPLE, sampler=range(24)), "forget": [30]},
    "in `train` too": {"train": DataLoader(Subset(PEOPLE, range(30))), "test": Subset(PEOPLE, range(20, 48))},
    "draw its rows evenly": {"train": DataLoader(PEOPLE, sampler=WeightedRandomSampler([1] * 48, 48))},
    "must be a DataLoader": {"train": PEOPLE},
    "one class only": {"test": People(range(102, 150, 3))},
    "for classifiers": {"test": TensorDataset(torch.zeros(24, 6), torch.linspace(0.1, 0.9, 24))},
    "as `label`": {"label": "y"},
    "fresh noise": {"method": lu.NoisyFinetune(epsilon=1, delta=1e-5, noise_seed=0)},
    "`canaries` set": {"method": lu.PrivateTraining(epsilon=1, delta=1e-5, max_forget=1)},
    "must return the unlearned": {"method": Claimed(lambda model, *_: model.state_dict())},
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals_say_what_to_change(words):
    with pytest.raises((ValueError, lu.UnlearningError), match=words):
        tiny(**REFUSALS[words])
    assert list(Path().iterdir()) == []


def test_a_method_that_forgets_no_rows_is_refused():
    class Features(lu.Retrain):
        forgets_rows = False

    with pytest.raises(lu.UnlearningError, match="forgets no rows"):
        tiny(method=Features())
