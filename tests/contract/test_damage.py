"""One bit flips in one stored file. The next request gives what the intact folder gives, or names the file."""

import random
import shutil

import pytest
import torch

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.cli import main
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.state import digest_each
from tests.contract.cases import every_method
from tests.support import People, files_in, fitted, flip, loader, state_of, trainer_for

FIELDS = ("kind", "epsilon", "assumptions", "num_forgotten", "num_retained", "request_digest", "previous")


def method_of(case):
    """Seeded, so that the intact folder always gives the same model."""
    return case.method(dirpath="lineage", ids="names", **{} if case.kind == "exact" else {"noise_seed": 0})


def request(case, weights):
    model = case.model()
    model.load_state_dict(weights)
    torch.manual_seed(0)
    certificate = trainer_for(method_of(case), **case.flags).unlearn(
        ["p1"], model=model, train_dataloaders=loader(People(erased={0, 1}))
    )
    return [getattr(certificate, name) for name in FIELDS], state_of(model)


@every_method
def test_a_flipped_bit_changes_nothing_or_is_named(case):
    trainer, model = fitted(method_of(case), case.model(), **case.flags)
    trainer.unlearn(["p0"])
    files, weights = files_in("lineage"), state_of(model)
    shutil.copytree("lineage", "intact")
    (claim, expected), draw = request(case, weights), random.Random(type(trainer.callbacks[0]).__name__)
    for path, content in sorted(files.items()):
        shutil.rmtree("lineage")
        shutil.copytree("intact", "lineage")
        place = draw.choice([place for place, byte in enumerate(content) if byte])
        flip(path, place, 1 << draw.randrange(8))
        main(["history", "lineage"])
        try:
            fields, model = request(case, weights)
        except UnlearningError as error:
            assert path.name in str(error), (path, place)
        else:  # a solve that lost its start ends elsewhere within its tolerance
            slack = 0.014 if path.name.startswith(("weights", "curvature")) else 0
            assert fields == claim, (path, place)
            torch.testing.assert_close(model, expected, rtol=0, atol=slack)


def test_a_damaged_clean_checkpoint_is_not_gone_on_from():
    trainer, model = fitted(method := NoisyFinetune(epsilon=1.0, delta=1e-5, recovery_epochs=0))
    trainer.unlearn([0])
    path, weight = method.checkpoint_path, model.layers[0].weight.detach().numpy().tobytes()
    flip(path, path.read_bytes().index(weight), 1)
    with pytest.raises(UnlearningError, match=path.name):
        trainer.unlearn([1], ckpt_path=path)


def test_a_stamp_cannot_stand_in_for_a_trained_layer():
    trainer, _ = fitted(method := Retrain())
    certificate = trainer.unlearn([0])
    checkpoint = torch.load(method.checkpoint_path)
    dropped = {name: checkpoint["state_dict"].pop(name) for name in ("layers.3.weight", "layers.3.bias")}
    checkpoint["lightning_unlearn"]["absent"] |= digest_each(dropped)
    torch.save(checkpoint, "forged.ckpt")
    with pytest.raises(UnlearningError, match="does not hold the trained weights"):
        certificate.verify("forged.ckpt")


def test_an_empty_request_finishes_an_erasure_that_was_cut_short(monkeypatch):
    trainer, model = fitted(Retrain(dirpath="lineage"))
    with monkeypatch.context() as patch, pytest.raises(UnlearningError):
        patch.setattr(Lineage, "sweep", None)
        trainer.unlearn([0])
    assert main(["history", "lineage"]) == 1
    trainer.unlearn([]).verify(model)
    assert main(["history", "lineage"]) == 0
