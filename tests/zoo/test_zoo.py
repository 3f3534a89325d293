"""Every method that should apply, at its defaults, on every model of the zoo."""

from contextlib import nullcontext
from functools import partial
from itertools import chain

import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, Subset, default_collate

import lightning_unlearn as lu
from lightning_unlearn.engine.rehearsal import HEADLINE
from tests.contract.cases import BUDGET
from tests.support import ROOT, same_bits, state_of, trainer_for
from tests.zoo.models import ZOO, No, table
from tests.zoo.tasks import error

pytestmark = pytest.mark.filterwarnings(f"error:{HEADLINE}")

ROWS, EPOCHS, SEEDS = 33, 5, 12
NOISY_HEADS = (lu.Newton, lu.DescentToDelete, lu.CertifiedRemoval, lu.Langevin)
METHODS = {
    "NoisyFinetune": [partial(lu.NoisyFinetune, **BUDGET)],
    "SISA": [lu.SISA],
    "MergedShards": [partial(lu.MergedShards, shards=2)],
    "Private steps": [partial(lu.PrivateTraining, **BUDGET), partial(lu.Langevin, **BUDGET)],
    "Heads": [lu.Ridge, lu.NearestCentroid, lu.NaiveBayes, *(partial(head, **BUDGET) for head in NOISY_HEADS)],
}


def applies(animal, column):
    limit = animal.limits.get(column)
    return not isinstance(limit, No) or limit.message is not None


CELLS = [
    pytest.param(animal, column, method, id=f"{name}-{column}-{getattr(method, 'func', method).__name__}")
    for name, animal in ZOO.items()
    for column, methods in METHODS.items()
    for method in methods
    if applies(animal, column)
]


def model_for(animal, column, rows):
    if column == "SISA":
        return lu.ShardedModule(animal.model, 2)
    if column == "Heads":
        features = lu.LayerFeatures(animal.network(), example=default_collate(rows[:1])[0], max_features=128)
        return lu.LinearProbe(features, features.num_features, 2)
    return animal.model()


@pytest.mark.parametrize(("animal", "column", "method"), CELLS)
@pytest.mark.slow
def test_a_request_is_served_unless_fit_refuses(animal, column, method):
    rows, limit = animal.rows(4 if column in ("SISA", "MergedShards") else 8), animal.limits.get(column)
    model, trainer = model_for(animal, column, rows), trainer_for(method(), max_epochs=1)
    with pytest.raises(lu.UnlearningError, match=limit.message) if limit else nullcontext():
        trainer.fit(model, DataLoader(rows, 4, shuffle=True))
    if limit:
        assert trainer.global_step == 0
        return
    before = state_of(model)
    certificate = trainer.unlearn([3])
    certificate.verify(model)
    assert certificate.num_forgotten == 1
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    covered_by_noise = certificate.method in ("PrivateTraining", "Langevin")
    assert covered_by_noise or not same_bits(model, before)


def trained(animal, rows, seed, *callbacks):
    torch.manual_seed(seed)
    model, trainer = animal.model(), trainer_for(*callbacks, max_epochs=EPOCHS)
    torch.manual_seed(seed)  # where a request's draws start
    trainer.fit(model, DataLoader(rows, 8, shuffle=True))
    return trainer, model


@pytest.mark.parametrize("animal", ZOO.values(), ids=ZOO)
@pytest.mark.slow
def test_retrain_is_as_good_as_a_plain_second_training(animal):
    rows, held_out = animal.rows(ROWS), default_collate(animal.rows(64, seed=1))
    retained = Subset(rows, range(1, ROWS))
    trainer, model = trained(animal, rows, 0, lu.Retrain())
    trainer.unlearn([0]).verify(model)
    _, plain = trained(animal, retained, 0)
    assert same_bits(model, plain)

    limit, untrained = animal.limits.get("Adopted"), error(animal.model(), held_out)
    method = lu.Retrain(dirpath="adopted", **limit.options(animal) if limit else {})
    seed_everything(SEEDS, verbose=False)
    trainer_for(method, max_epochs=EPOCHS).unlearn([0], model=plain, train_dataloaders=DataLoader(rows, 8, True))
    adopted = error(plain, held_out)
    others = chain([model], (trained(animal, retained, seed)[1] for seed in range(1, SEEDS)))
    assert adopted < 0.7 * untrained
    assert any(adopted <= error(other, held_out) + 0.02 * untrained for other in others)


def test_the_manual_has_this_table():
    assert table() in (ROOT / "docs/models.md").read_text("utf-8"), "Paste in: python -m tests.zoo.models"
