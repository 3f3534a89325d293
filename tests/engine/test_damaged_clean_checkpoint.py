"""Lightning itself reads a checkpoint without looking at its checksum."""

from pathlib import Path

import pytest

from lightning_unlearn import Retrain, UnlearningError
from tests.support import Net, fitted, flip, loader, trainer_for


@pytest.mark.parametrize("stage", ["fit", "test"])
def test_no_stage_loads_a_damaged_clean_checkpoint(stage):
    trainer, model = fitted(Retrain(dirpath="a"))
    trainer.unlearn([1])
    path = Path("a/clean-0001.ckpt")
    flip(path, path.read_bytes().index(model.layers[0].weight.detach().numpy().tobytes()), 1)
    with pytest.raises(UnlearningError, match="damaged"):
        getattr(trainer_for(Retrain(dirpath="a")), stage)(Net(), loader(), ckpt_path=path)
