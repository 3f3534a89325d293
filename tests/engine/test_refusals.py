"""Bad arguments, and set-ups that no certificate could answer for."""

import math
from pathlib import Path

import pytest
import pytorch_lightning
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from tests.support import Net, files_in, fitted, same_bits, state_of, trainer_for

BUDGET = {"epsilon": 1.0, "delta": 1e-5}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, math.nan) for name in ("epsilon", "delta", "noise_scale", "model_clip", "lr", "weight_decay")),
        *[("epsilon", 0), ("epsilon", math.inf), ("delta", 1), ("grad_clip", -1), ("steps", 0), ("steps", 1.5)],
        *[("recovery_epochs", -1), ("noise_seed", "7"), ("anchor", "random"), ("public", [3]), ("ids", 3)],
        *[("dirpath", "s3://bucket"), ("dirpath", Path("s3://bucket")), ("purge_checkpoints", "no")],
    ],
)
def test_a_bad_constructor_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        NoisyFinetune(**BUDGET | {name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"missing": "skip"}, "`missing`"),
        ({"request_id": 7}, "`request_id`"),
        ({"ckpt_path": "absent.ckpt"}, "absent.ckpt"),
        ({"retain": iter([])}, "more than once"),
        ({"model": nn.Linear(1, 1)}, "UnlearnableModule"),
        ({"model": pytorch_lightning.LightningModule()}, "comes from `pytorch_lightning`"),
        ({"trained_ids": [100]}, "has a ledger already"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, message):
    trainer, model = fitted(Retrain(dirpath="lineage"))
    weights, files = state_of(model), files_in("lineage")
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn([1], **arguments)
    assert same_bits(model, weights) and files_in("lineage") == files
    trainer.unlearn([1]).verify(model)


def test_a_refusal_undoes_the_loading_of_a_checkpoint():
    trainer, _ = fitted(Retrain())
    trainer.save_checkpoint("model.ckpt")
    model = Net()
    weights = state_of(model)
    with pytest.raises(UnlearningError, match="Pass `train_dataloaders=`"):
        trainer_for(Retrain(), precision="64-true").unlearn([1], model=model, ckpt_path="model.ckpt")
    assert same_bits(model, weights)


def test_one_callback_and_a_model_are_needed():
    with pytest.raises(UnlearningError, match="Retrain and NoisyFinetune"):
        fitted(Retrain(), None, None, NoisyFinetune(**BUDGET))
    with pytest.raises(UnlearningError, match="has none"):
        trainer_for().unlearn([1], model=Net())
    with pytest.raises(UnlearningError, match="Pass `model=`"):
        trainer_for(Retrain()).unlearn([1])


class DeepSpeedStrategy(DDPStrategy):
    """Stands in for Lightning's, which cannot be built without the package."""


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (FSDPStrategy, "FSDPStrategy shards"),
        (ModelParallelStrategy, "ModelParallelStrategy shards"),
        (DeepSpeedStrategy, "DeepSpeedStrategy shards"),
        (lambda: DDPStrategy(ddp_comm_hook=fp16_compress_hook), "communication hook"),
    ],
)
def test_strategies_that_step_on_their_own(strategy, message):
    trainer = trainer_for(Retrain())
    trainer._accelerator_connector.strategy = strategy()  # some need a GPU to pass the Trainer's constructor
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn([1], model=Net())


def test_lightnings_fallback_of_1000_epochs_is_no_budget():
    class Brief(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    trainer, _ = fitted(NoisyFinetune(**BUDGET), Brief(), max_epochs=None)
    with pytest.raises(UnlearningError, match="sets no limit"):
        trainer.unlearn([1])
    trainer, model = fitted(NoisyFinetune(**BUDGET), Brief(), max_epochs=1000)
    trainer.unlearn([1]).verify(model)
