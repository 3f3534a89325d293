"""What Ferrari does to a model, seen from outside."""

import copy
from operator import itemgetter

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import Subset, TensorDataset

from lightning_unlearn import Certificate, Ferrari, UnlearnableModule, UnlearningError
from tests.methods.ferrari.common import LEAK, QUICK, accuracy, batches, slope, table, trained
from tests.support import Net, files_in, same_bits, state_of, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:The sensitivity on held-out rows")


def adopt(model, data=None, folder="lineage", **settings):
    method = Ferrari(**{"mask": LEAK, "dirpath": folder} | settings)
    return trainer_for(method).unlearn(batches() if data is None else data, model=model)


def test_the_feature_goes_and_the_rest_stays():
    trainer, model, data = trained(Net(norm=True))
    leak, other, buffers = slope(model), slope(model, 0), copy.deepcopy(list(model.buffers()))
    model.train()
    record = trainer.unlearn(data, request_id="T-1")
    assert model.training and all(map(torch.equal, buffers, model.buffers()))
    assert slope(model) < leak / 8 and slope(model, 0) > other * 0.8 and accuracy(model) > 0.95
    figures = record.parameters
    assert figures["sensitivity_before"] == pytest.approx(leak, rel=0.15)
    assert figures["sensitivity_after"] <= figures["sensitivity_before"] / 10 and figures["target_reached"]
    assert figures["steps"] < figures["max_steps"]
    assert (record.kind, record.epsilon, record.delta, record.num_forgotten) == ("empirical", None, None, 0)
    assert record.request_id == "T-1" and not record.forgets_rows and "No row was forgotten" in record.reference
    assert "none forgotten by this request" in str(record) and "certificate" not in str(record)
    record.save("record.json")
    for subject in (model, trainer.callbacks[0].checkpoint_path):
        Certificate.load("record.json").verify(subject)


def test_a_zero_learning_rate_changes_nothing_and_says_so():
    trainer, model, data = trained(lr=0, max_steps=5)
    weights = state_of(model)
    with pytest.warns(UserWarning, match="still 100% of what it was"):
        figures = trainer.unlearn(data).parameters
    assert same_bits(model, weights) and not figures["target_reached"]
    assert figures["sensitivity_after"] == figures["sensitivity_before"]


def test_the_published_objective_keeps_less_of_the_outputs():
    _, model, _ = trained()
    blank, errors = table(seed=1)[:][0].masked_fill(LEAK, 0), []
    for preserve in (0, 2):
        twin = Net()
        twin.load_state_dict(model.state_dict())
        adopt(twin, folder=str(preserve), preserve=preserve, min_agreement=None, max_drop=None)
        assert slope(twin) < slope(model) / 8
        errors.append((twin(blank) - model(blank)).norm().item())
    assert errors[0] > 3 * errors[1]


def test_no_gradient_sees_a_held_out_row_and_no_other_data_is_read():
    seen = {True: set(), False: set()}

    class Unreadable(TensorDataset):
        closed = False

        def __getitem__(self, index):
            assert not self.closed
            return super().__getitem__(index)

    train, model = Unreadable(*table().tensors), Net()
    trainer = trainer_for(Ferrari(mask=LEAK, max_steps=30))
    trainer.fit(model, batches(train), batches(train))
    train.closed = True

    def note(_, inputs):
        if len(inputs[0]) > 2:  # two rows test that the outputs have a gradient, and no step follows
            seen[torch.is_grad_enabled()].update(inputs[0][:, 0].tolist())

    model.register_forward_pre_hook(note)
    client = Subset(table(40, seed=2), [*range(40), *range(40)])
    assert trainer.unlearn(batches(client.dataset, sampler=client.indices)).parameters["held_out_rows"] == 10
    assert (len(seen[True]), len(seen[False] - seen[True])) == (30, 10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 30, "preserve": 0, "max_steps": 30}, "agreement with the old model"),
        ({"lr": 1e30}, "no longer finite"),
        ({"mask": [1, 1, 1, 0, 0, 1], "min_agreement": None, "max_steps": 90}, "accuracy on the client rows fell"),
    ],
)
def test_a_collapse_is_undone_and_reported(settings, message):
    trainer, model, data = trained(**settings)
    weights, files = state_of(model), files_in("checkpoints")
    with pytest.raises(UnlearningError, match=f"collapsed: .*{message}.* restored"):
        trainer.unlearn(data)
    assert same_bits(model, weights) and files_in("checkpoints") == files


def test_validation_data_judges_in_place_of_labels_that_follow_the_feature():
    trainer, model, _ = trained(max_drop=0.1)
    inputs, labels = table(seed=2)[:]
    inputs[:, -1] = 8 * (torch.rand(len(labels)) < 0.5) * torch.randn(len(labels)).sign()
    client = batches(TensorDataset(inputs, model(inputs).argmax(1)))
    with pytest.raises(UnlearningError, match="pass `val_dataloaders`"):
        trainer.unlearn(client)
    figures = trainer.unlearn(client, val_dataloaders=batches(table(seed=3))).parameters
    assert figures["accuracy_on"] == "validation" and figures["accuracy_after"] > 0.9


def test_a_seed_fixes_the_result_and_frozen_parameters_stay():
    model = Net()
    model.layers[-1].requires_grad_(False)
    twins = [copy.deepcopy(model) for _ in range(3)]
    for number, (twin, seed) in enumerate(zip(twins, (0, 0, 1), strict=True)):
        adopt(twin, batches(shuffle=True), str(number), **QUICK, seed=seed, min_agreement=None)
    assert same_bits(twins[0], twins[1]) and not same_bits(twins[0], twins[2])
    assert same_bits(twins[0].layers[-1], model.layers[-1])


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.kinds = Net().layers, nn.Embedding(3, 3)

    def forward(self, values, kind):
        return {"logits": self.net(values.clamp_(-9, 9)) + self.kinds(kind)}


def test_named_inputs_of_a_wrapped_model():
    inputs, labels = table()[:]
    rows = [{"values": row, "kind": 0, "label": label} for row, label in zip(inputs, labels, strict=True)]
    model = UnlearnableModule(
        Named(), unpack=lambda b: ({"values": b["values"], "kind": b["kind"]}, b["label"]), output=itemgetter("logits")
    )
    with pytest.raises(UnlearningError, match=r"one of \['values', 'kind'\]"):
        adopt(model, batches(rows))
    before = slope(model.model.net)
    adopt(model, batches(rows), mask={"values": LEAK}, min_agreement=None)
    assert slope(model.model.net) < before / 8


@pytest.mark.parametrize(
    "data", [table(), [table()[:]], iter([table()[:][0]]), batches(TensorDataset(table()[:][0]), drop_last=True)]
)
def test_data_sets_lists_streams_and_rows_without_labels(data):
    assert adopt(Net(), data, **QUICK, min_agreement=None, max_rows=100).parameters["held_out_rows"] == 25


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_other_precisions(precision):
    trainer, model, data = trained(flags={"precision": precision})
    dtype, before = model.layers[0].weight.dtype, slope(copy.deepcopy(model.layers).float())
    trainer.unlearn(data).verify(model)
    assert model.layers[0].weight.dtype == dtype and slope(model.float()) < before / 8


def test_the_descent_is_logged(tmp_path):
    trainer, _, data = trained(flags={"logger": CSVLogger(tmp_path)}, **QUICK)
    trainer.unlearn(data)
    header, *lines = (line.split(",") for line in next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert sum(bool(line[header.index("unlearn/sensitivity")]) for line in lines) == 6


@pytest.mark.parametrize(
    "settings",
    [
        *({"mask": mask} for mask in ([0, 0], [2, 5], [0.5, 1], "sex", None, True, {"a": [1], "b": [1]})),
        *({"noise": noise} for noise in (1.0, (0, 1), (2, 1))),
        *({name: float("nan")} for name in ("lr", "preserve", "target", "baseline", "min_agreement", "max_drop")),
        *({name: -1} for name in ("max_steps", "batch_size", "max_rows", "seed", "unpack")),
    ],
    ids=str,
)
def test_bad_arguments(settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}`"):
        Ferrari(**{"mask": LEAK} | settings)


@pytest.mark.parametrize(
    ("model", "data", "settings", "message"),
    [
        (Net, [1, 2, 3], {}, "not ids"),
        (Net, "request.csv", {}, "forgets no rows"),
        (Net, torch.arange(20), {}, "forgets no rows"),
        (Net, [], {}, "no batch"),
        (Net, table(7), {}, "At least 8 rows"),
        (Net, [torch.ones(9, 6), torch.ones(9, 5)], {}, "differ in shape"),
        (Net, [torch.ones(9, 6, dtype=torch.long)], {}, "inputs of type"),
        (Net, [torch.full((9, 6), torch.nan)], {}, "not finite"),
        (Net, None, {"mask": [0, 1]}, "does not broadcast"),
        (Net, None, {"baseline": [0, 1]}, "does not broadcast"),
        (Net, None, {"mask": [1]}, "whole input"),
        (Net, None, {"output": lambda logits: logits.argmax(1)}, "real outputs"),
        (lambda: Net().requires_grad_(False), None, {}, "no gradient"),
        (L.LightningModule, None, {}, "no `forward`"),
    ],
)
def test_refusals_store_nothing(model, data, settings, message):
    with pytest.raises(UnlearningError, match=message):
        adopt(model(), data, **settings)
    assert not files_in("lineage")
