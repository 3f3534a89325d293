"""The stored chain answers for its own weights and rows alone, and only from sound files."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.store.state import Digests
from tests.methods.private.problems import BUDGET, At, Classifier, Quadratic, crash, flat, loader
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")

private = partial(PrivateTraining, **BUDGET, dirpath="lineage")
langevin = partial(Langevin, **BUDGET, dirpath="lineage")


def flip(step):
    (path,) = Path("lineage/state").glob(f"step-{step:08d}-*")
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state"]["net.0.bias"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    return path


def test_a_replay_goes_back_past_damaged_and_missing_snapshots():
    model, trainer = Classifier(), trainer_for(langevin(expected_forget=8, snapshots=6))
    trainer.fit(model, loader())
    damaged = flip(8)
    next(Path("lineage/state").glob("step-00000006-*")).unlink()
    with pytest.warns(UserWarning, match=f"{damaged.name}.*back to step 4"):
        certificate = trainer.unlearn(range(9))
    assert certificate.parameters["stretches"] == [[4, 9], [8, 0]]
    assert not damaged.exists()

    clean, start = flat(model), flip(0)
    with pytest.raises(UnlearningError, match=start.name):
        trainer.unlearn(range(40))
    assert torch.equal(flat(model), clean)


def test_weights_that_are_not_finite_are_never_certified():
    model, trainer = Classifier(optimizer=partial(torch.optim.SGD, lr=3e38)), trainer_for(private(grad_clip=1e3))
    with pytest.raises(UnlearningError, match="not finite"):
        trainer.fit(model, loader())
    with pytest.raises(UnlearningError, match="never ended"):
        trainer.unlearn([0])


@pytest.mark.parametrize("method", [private, langevin])
@pytest.mark.parametrize("crashed", [False, True])
def test_a_run_that_starts_afresh_does_not_answer_for_the_abandoned_one(method, crashed):
    abandoned, model = Quadratic(), Quadratic()
    trainer = trainer_for(method(epsilon=8.0), At(5 if crashed else None, crash))
    try:
        trainer.fit(abandoned, loader(20))
    except OSError:
        assert crashed
    old = set(Path("lineage/state").glob("*-changes.pt"))
    trainer_for(method()).fit(model, loader(30))
    assert not old & set(Path("lineage/state").iterdir())
    with pytest.raises(UnlearningError, match="not among those"):
        trainer_for(method()).fit(abandoned, loader(30))

    certificate = trainer_for(method()).unlearn([0], model=abandoned, train_dataloaders=loader(30))
    assert torch.equal(flat(abandoned), flat(model))
    assert (certificate.parameters["stretches"], certificate.parameters["sample_rate"]) == ([[4, 1]], 0.5)
    assert certificate.epsilon > 0.99
    assert flat(model).std() == pytest.approx(certificate.parameters["noise_scale"] * math.sqrt(4), rel=0.025)


def test_a_run_that_starts_afresh_on_fewer_rows_gives_the_lineages_count():
    data, trainer = loader(30), trainer_for(private())
    trainer_for(private()).fit(Classifier(), data)
    trainer.fit(Classifier(), DataLoader(Subset(data.dataset, range(40)), 20))
    parameters = trainer.unlearn([0]).parameters
    assert (parameters["normaliser"], parameters["lineage_rows"], parameters["stretches"]) == (20, 60, [[4, 1]])


def test_weights_that_a_request_replaced_are_no_place_on_the_chain():
    model, trainer = Classifier(), trainer_for(langevin())
    trainer.fit(model, loader(30))
    old = copy.deepcopy(model.state_dict())
    trainer.unlearn(range(20))
    assert [*Ledger(Path("lineage")).facts().state["known"]] == [Digests.of(model).weights]
    model.load_state_dict(old)  # the model keeps the request's stamp
    with pytest.raises(UnlearningError, match=r"not among those|before a recorded request"):
        trainer_for(langevin()).fit(model, loader(30))


def test_abandoned_weights_do_not_pass_for_a_fresh_start():
    abandoned = Classifier()
    trainer_for(private()).fit(abandoned, loader(30))
    with pytest.raises(UnlearningError, match="mean of the rows"):  # after it has replaced the chain
        trainer_for(private()).fit(Classifier(loss=nn.CrossEntropyLoss(reduction="sum")), loader(30))
    with pytest.raises(UnlearningError, match="earlier run"):
        trainer_for(private()).fit(abandoned, loader(30))


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_later_fit_on_fewer_rows_is_charged_for_all_that_it_could_have_drawn(earlier):
    model, data = Classifier(), loader(30)
    trainer = trainer_for(private(max_forget=4, total_steps=8))
    trainer.fit(model, data)
    if earlier:
        trainer.unlearn([10])
    trainer = trainer_for(private())
    trainer.fit(model, DataLoader(Subset(data.dataset, range(58)), 30))
    certificate = trainer.unlearn([0, 1, 2])
    assert certificate.parameters["stretches"] == ([[4, 4], [4, 3]] if earlier else [[8, 3]])


def with_constants():
    model = Classifier()
    model.net[0].requires_grad_(False)
    model.register_buffer("centre", torch.zeros(5), persistent=False)
    return model


def test_a_replay_takes_frozen_tensors_from_the_start_and_labels_as_they_are_now():
    def run(folder, labels_at_fit):
        model, data = with_constants(), loader(30)
        labels = data.dataset.tensors[1].clone()
        data.dataset.tensors[1].copy_(labels if labels_at_fit else 1 - labels)
        trainer_for(langevin(noise_seed=0, dirpath=folder)).fit(model, data)
        if not labels_at_fit:
            model.net[0].bias += 1
            model.centre += 1
        trainer_for(langevin(noise_seed=0, dirpath=folder)).unlearn(
            range(30), model=model, train_dataloaders=loader(30)
        )
        return flat(model).tolist(), model.centre.tolist()

    assert run("changed", False) == run("same", True)


def test_a_later_fit_refuses_a_refitted_buffer_that_no_checkpoint_holds():
    model, data = with_constants(), loader(30)
    trainer_for(private(total_steps=8)).fit(model, data)
    model.centre += data.dataset.tensors[0].mean(0)
    with pytest.raises(UnlearningError, match="'centre' are not as they were"):
        trainer_for(private()).fit(model, data)
