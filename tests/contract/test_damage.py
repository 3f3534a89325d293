"""One bit flips in one stored file. The next request gives what the intact folder gives, or names the file."""

import random
import shutil

import torch

from lightning_unlearn import UnlearningError
from lightning_unlearn.cli import main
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
    return [getattr(certificate, name) for name in FIELDS], certificate.model_digest


@every_method
def test_a_flipped_bit_changes_nothing_or_is_named(case):
    trainer, model = fitted(method_of(case), case.model(), **case.flags)
    trainer.unlearn(["p0"])
    files, weights = files_in("lineage"), state_of(model)
    shutil.copytree("lineage", "intact")
    expected, draw = request(case, weights), random.Random(type(trainer.callbacks[0]).__name__)
    for path, content in sorted(files.items()):
        if path.suffix == ".bin":
            continue
        shutil.rmtree("lineage")
        shutil.copytree("intact", "lineage")
        place = draw.choice([place for place, byte in enumerate(content) if byte])
        flip(path, place, 1 << draw.randrange(8))
        main(["history", "lineage"])
        try:
            assert request(case, weights) == expected, (path, place)
        except UnlearningError as error:
            assert path.name in str(error), (path, place)
