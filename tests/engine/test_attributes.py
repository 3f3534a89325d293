"""What training writes outside the state dict does not outlive a request."""

import copy
import io
from collections import Counter, defaultdict, deque, namedtuple
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torchmetrics import MinMaxMetric, SumMetric

from lightning_unlearn import NoisyFinetune, PrivateTraining, Retrain, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.store.attributes import Attributes, write_attributes
from tests.contract.cases import BUDGET
from tests.support import Net, People, fitted, loader, trainer_for

HUGE = 1e6
Pair = namedtuple("Pair", "first second")
Phase = Enum("Phase", "WARM HOT")


class Outlier(People):
    def __getitem__(self, index):
        values, label = super().__getitem__(index)
        return values + HUGE * (index == 1), label


class Helper:
    def __init__(self):
        self.total = torch.zeros(6)


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = torch.zeros(6)


class Hoarder(Net):
    """Keeps its inputs in every kind of attribute, and some of them in its checkpoints."""

    shared = torch.zeros(6)

    def __init__(self):
        super().__init__()
        self.shared = self.shared.clone()
        self.bank, self.array, self.peak = torch.zeros(70_000), np.zeros(6), 0.0
        self.queue, self.nested, self.helper = deque(maxlen=99), {"rows": []}, Helper()
        self.scaler, self.steps, self.slotted = StandardScaler(), 0, Slotted()
        self.extremes, self.by_phase = MinMaxMetric(SumMetric(), sync_on_compute=False), {Phase.HOT: []}
        self.layers[0].weight_decayed = self.alias = torch.zeros(6)

    def training_step(self, batch, batch_idx):
        total = batch[0].sum(0)
        self.bank[:6] += total
        self.shared += total
        self.array += total.numpy()
        self.peak = max(self.peak, float(total.max()))
        self.queue.append(total)
        self.nested["rows"].append(total)
        self.helper.total += total
        self.scaler.partial_fit(batch[0].numpy())
        self.layers[0].late = getattr(self.layers[0], "late", 0) + total
        self.slotted.total += total
        self.by_phase[Phase.HOT].append(total)
        self.alias += total
        self.extremes.max_val = self.extremes.max_val.clamp(min=total.max())
        self.steps += 1
        return super().training_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["bank"] = self.bank

    def on_load_checkpoint(self, checkpoint):
        self.bank = checkpoint["bank"]

    def largest(self):
        held = [self.bank, self.shared, self.array, self.peak, *self.queue, *self.nested["rows"], self.helper.total]
        held += [getattr(self.scaler, "mean_", 0), getattr(self.layers[0], "late", 0)]
        held += [self.slotted.total, *self.by_phase[Phase.HOT], self.alias, self.extremes.max_val]
        return max(float(np.max(np.asarray(value))) for value in held)


@pytest.mark.parametrize(
    ("method", "flags", "steps"),
    [
        (Retrain, {}, 12),
        (Retrain, {"strategy": "ddp_fork", "devices": 2}, 6),
        (lambda: NoisyFinetune(**BUDGET), {}, 12),
        (lambda: NoisyFinetune(**BUDGET, recovery_epochs=0), {}, 0),
    ],
)
def test_attributes_hold_nothing_of_a_forgotten_row(method, flags, steps):
    data = loader(Outlier())
    _, model = fitted(method(), Hoarder(), data)
    queue, helper = model.queue, model.helper
    assert model.largest() > HUGE
    for row in (1, 2):
        certificate = trainer_for(method(), **flags).unlearn([row], model=model, train_dataloaders=data)
        assert model.largest() < 1e3 and model.steps == len(model.queue) == steps
    assert model.queue is queue and model.helper is helper and "carry nothing" not in str(certificate.assumptions)
    assert flags or model.alias is model.layers[0].weight_decayed


@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_a_method_that_takes_no_step_resets_them_too_and_says_so():
    class Noting(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.last = batch[0]

    trainer, model = fitted(PrivateTraining(**BUDGET), Noting())
    with pytest.warns(UserWarning, match="'last' were computed from the rows"):
        trainer.unlearn([1])
    assert not hasattr(model, "last")


def test_a_checkpoint_of_a_killed_fit_does_not_bring_an_attribute_back():
    class Killed(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, model):
            super().on_train_epoch_end(trainer, model)
            self.known = Ledger(Path("lineage")).facts().attributes

    fitted(Retrain(dirpath="lineage"), Hoarder(), loader(Outlier()), saver := Killed("mine", "old"), max_epochs=1)
    assert "bank" in saver.known
    model = Hoarder.load_from_checkpoint("mine/old.ckpt")
    assert model.largest() > HUGE
    trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=model, train_dataloaders=loader(Outlier()))
    assert model.largest() < 1e3


def test_what_a_later_stage_writes_is_reset_and_what_the_user_sets_is_not():
    class Calibrating(Net):
        threshold = None

        def test_step(self, batch, batch_idx):
            self.threshold = self(batch[0]).max()

    trainer, model = fitted(Retrain(), Calibrating())
    trainer.test(model, loader(), verbose=False)
    model.note = "mine"
    trainer.unlearn([1])
    assert model.threshold is None and model.note == "mine"


def test_a_statistic_from_setup_is_named_and_a_list_of_the_class_is_reset():
    class Centring(Net):
        bank = []  # noqa: RUF012

        def setup(self, stage):
            self.mean = np.ones(6)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.bank.append(batch[0].max())

    trainer, _ = fitted(Retrain(), Centring(), loader(Outlier()))
    assert "attributes (mean) carry nothing" in str(trainer.unlearn([1]).assumptions) and max(Centring.bank) < 1e3


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_derived_weight_is_that_of_the_new_parameters():
    model = Net()
    layer = nn.utils.weight_norm(model.layers[0])
    anchor = copy.deepcopy(model.state_dict())
    fitted(NoisyFinetune(**BUDGET, anchor=anchor, recovery_epochs=0), model)[0].unlearn([1])
    torch.testing.assert_close(layer.weight, layer.weight_g * F.normalize(layer.weight_v, dim=1))


def test_a_failed_request_leaves_the_attributes_as_they_were(monkeypatch):
    trainer, model = fitted(Retrain(), Hoarder(), loader(Outlier()))
    before = Attributes(model)
    monkeypatch.setattr(Ledger, "commit", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(UnlearningError):
        trainer.unlearn([1])
    assert not Attributes(model).changed_since(before)


def test_an_adopted_model_must_come_without_what_its_training_wrote():
    trainer_for().fit(model := Hoarder(), data := loader(Outlier()))
    with pytest.raises(UnlearningError, match=r"'alias', 'array', 'bank'.*newly built model"):
        trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=model, train_dataloaders=data)
    (new := Hoarder()).load_state_dict(model.state_dict())
    trainer = trainer_for(Retrain(dirpath="lineage"))
    trainer.unlearn([], model=new, train_dataloaders=data)
    trainer.unlearn([2])
    assert new.largest() < 1e3 and new.steps == 12


def test_a_module_among_the_hyperparameters_keeps_no_old_weights():
    class Wrapping(Net):
        def __init__(self, network):
            super().__init__()
            self.save_hyperparameters()
            self.layers = network

    trainer, _ = fitted(Retrain(dirpath="lineage"), Wrapping(nn.Linear(6, 3)))
    trainer.save_checkpoint("old.ckpt")
    model = Wrapping(torch.load("old.ckpt", weights_only=False)["hyper_parameters"]["network"])
    old = model.layers.weight.detach().numpy().tobytes()
    trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=model, train_dataloaders=loader())
    torch.save(model.hparams_initial, saved := io.BytesIO())
    assert old not in saved.getvalue()


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (float("nan"), 1.0),
        (torch.zeros(1, requires_grad=True), torch.ones(1)),
        (F.cross_entropy, F.mse_loss),
        (None, torch.ones(2)),
        (torch.tensor(3, dtype=torch.bfloat16), torch.ones(2)),
        (torch.empty(0, 2), torch.ones(2, 2)),
        (np.float32(2), np.ones(2)),
        (Phase.WARM, Phase.HOT),
        (Pair(1, [2]), Pair(3, [4])),
        ({1, "a"}, {2}),
        (Counter(a=1), Counter(a=2, b=1)),
        (defaultdict(list, {(1, 2): [3]}), defaultdict(list)),
        ([print, 1], [print, 2, 3]),
        (deque([1], maxlen=2), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_kept_value_is_rebuilt(first, later):
    module = nn.Module()
    module.value = copy.copy(first)
    before = Attributes(module)
    module.value = later
    changes = Attributes(module).changed_since(before)
    assert [*changes] == ["value"] and not write_attributes(module, changes)
    assert repr(module.value) == repr(first) or module.value == first


def test_a_value_that_cannot_be_rebuilt_is_refused():
    class Dropping(Net):
        def on_train_end(self):
            self.helper = [self.layers[0].bias.detach() + 1]

    model = Dropping()
    model.helper = Helper()
    trainer, _ = fitted(Retrain(), model)
    with pytest.raises(UnlearningError, match="'helper', which cannot be put back"):
        trainer.unlearn([1])
