from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_unlearn import NoisyFinetune, Retrain, UnlearnableModule
from tests.support import CLASSES, FEATURES, People, fitted, loader, trainer_for

ADAM = partial(torch.optim.Adam, lr=0.05)


class Keywords(nn.Linear):
    """Called and answering as a Hugging Face model does."""

    def forward(self, values, scale):
        return {"logits": super().forward(values * scale)}


def test_dict_batches_and_results_go_through_every_stage():
    rows = [{"values": values, "scale": torch.ones(1), "label": label} for values, label in People()]
    model = UnlearnableModule(
        Keywords(FEATURES, CLASSES),
        optimizer=ADAM,
        unpack=lambda batch: ({name: batch[name] for name in ("values", "scale")}, batch["label"]),
        output=lambda result: result["logits"],
    )
    trainer, _ = fitted(NoisyFinetune(epsilon=1.0, delta=1e-5), model, loader(rows), max_epochs=5)
    trainer.unlearn([0, 1]).verify(model)
    assert trainer.test(model, loader(rows), verbose=False)[0]["test_acc"] > 0.9
    assert torch.cat(trainer.predict(model, loader(rows))).shape == (48, CLASSES)


def test_a_regression_logs_no_accuracy():
    inputs = torch.randn(64, 2)
    data = loader(TensorDataset(inputs, inputs.sum(1, keepdim=True)))
    model = UnlearnableModule(nn.Linear(2, 1), nn.functional.mse_loss, ADAM)
    trainer, _ = fitted(Retrain(), model, data, max_epochs=10)
    trainer.unlearn([0])
    (scores,) = trainer.validate(model, data, verbose=False)
    assert scores.keys() == {"val_loss"} and scores["val_loss"] < 0.05


def test_a_loaded_module_finds_its_lineage_from_another_root():
    method = Retrain(dirpath="elsewhere")
    first = fitted(method, UnlearnableModule(nn.Linear(FEATURES, CLASSES)))[0].unlearn([0])
    model = UnlearnableModule.load_from_checkpoint(method.checkpoint_path, model=nn.Linear(FEATURES, CLASSES))
    assert trainer_for(Retrain()).unlearn([1], model=model, train_dataloaders=loader()).previous == first.digest


def test_bad_arguments_are_named():
    network = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="`model` must be"):
        UnlearnableModule(nn.Linear)
    with pytest.raises(ValueError, match=r"functools\.partial"):
        UnlearnableModule(network, optimizer=torch.optim.SGD(network.parameters()))
