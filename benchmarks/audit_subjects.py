"""What the audit's table is run on: more settings of the shipped methods, and methods that are broken on purpose."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import torch
from torch.nn import functional as F

import lightning_unlearn as lu
from lightning_unlearn.audit import Claimed
from lightning_unlearn.audit.examples import EXAMPLES, example
from lightning_unlearn.engine.run import Outcome
from lightning_unlearn.mechanisms.noise import KEY_BYTES, GaussianNoise
from lightning_unlearn.methods.anchored.training import train
from lightning_unlearn.methods.sharded.placement import Layout

BUDGET = {"epsilon": 1.0, "delta": 1e-5}


def do_nothing(model, retain, forget):
    pass


def fine_tune(model, retain, forget, epochs=3):
    optimizer = model.configure_optimizers()
    for _ in range(epochs):
        for inputs, labels in retain:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


def ascend(model, retain, forget):
    """Raise the loss on the forgotten rows, and then repair the rest."""
    optimizer = model.configure_optimizers()
    for inputs, labels in forget:
        optimizer.zero_grad()
        (-F.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
    fine_tune(model, retain, forget)


class StaleRetrain(lu.Retrain):
    """Saves half of the work by resuming from the middle of the first training, which saw the forgotten rows."""

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == trainer.max_epochs // 2:
            self.halfway = copy.deepcopy(pl_module.state_dict())

    def forget(self, run, plan):
        run.model.load_state_dict(self.halfway)
        train(run, plan.coverage.public, run.trainer.max_epochs // 2)
        return Outcome(parameters={"bound": "exact"}, reference="Training on the retained rows alone.")


def no_noise(left=0.0):
    """The real methods run and issue their certificates, but every draw is scaled to zero, or by `left`."""
    real = GaussianNoise.step_
    return mock.patch.object(GaussianNoise, "step_", lambda self, to, std, **rest: real(self, to, left * std, **rest))


def keyed_by(key):
    """All of the noise is there, but `key()` stands in for its secret key. Poisson batches keep theirs."""
    real = GaussianNoise.__init__
    return mock.patch.object(GaussianNoise, "__init__", lambda self, _: real(self, key()))


def fixed_key():
    return keyed_by(lambda: bytes(KEY_BYTES))


def global_noise():
    return keyed_by(lambda: bytes(torch.randint(256, (KEY_BYTES,)).tolist()))


def stale_stage():
    """SISA takes its first stage for sound whatever rows that saw, and replays only the later ones."""
    real = Layout.digest
    return mock.patch.object(Layout, "digest", lambda self, shard, part: real(self, shard, part) if part else "stale")


@dataclass(frozen=True)
class Row:
    """An example with some arguments changed. `reference` is "fit" where that is the run on the certificate."""

    base: str
    method: Callable | None = None
    fault: Callable[[], AbstractContextManager] = nullcontext
    reference: str = "decoy"
    changes: dict = field(default_factory=dict)

    def arguments(self):
        method = {"method": self.method()} if self.method else {}
        return example(self.base) | method | self.changes


_FROM_ZERO = partial(lu.NoisyFinetune, **BUDGET, anchor="zero", recovery_epochs=0)
_NO_REPLAY = partial(lu.Langevin, **BUDGET, expected_forget=100)
_OWN_REFERENCE = ("NoisyFinetune", "Langevin", "PrivateTraining")
SHIPPED = {
    **{name: Row(name, reference="decoy" if name in _OWN_REFERENCE else "fit") for name in EXAMPLES},
    "NoisyFinetune, zero anchor, no recovery": Row("NoisyFinetune", _FROM_ZERO),
    "Langevin, 100 rows expected": Row("Langevin", _NO_REPLAY),
    "Langevin on a probe": Row(
        "Ridge",
        partial(lu.Langevin, **BUDGET, weight_decay=0.02, temperature=0.002),
        changes={"trainer": {"max_steps": 100, "accelerator": "cpu"}},
    ),
    "Newton, one step": Row("Newton", partial(lu.Newton, **BUDGET, weight_decay=1.0, max_forget=100)),
    "DescentToDelete, fixed steps": Row(
        "DescentToDelete", partial(lu.DescentToDelete, **BUDGET, weight_decay=0.01, max_forget=100)
    ),
}
BROKEN = {
    "Doing nothing": Row("Retrain", partial(Claimed, do_nothing, **BUDGET), reference="fit"),
    "Fine-tuning, 3 epochs": Row("Retrain", partial(Claimed, fine_tune, **BUDGET)),
    "Gradient ascent, then 3 epochs": Row("Retrain", partial(Claimed, ascend, **BUDGET)),
    "Retrain from a stale checkpoint": Row("Retrain", StaleRetrain),
    "SISA with a stale stage": Row("SISA", fault=stale_stage),
    "PrivateTraining, no noise": Row("PrivateTraining", fault=no_noise),
    "Langevin, 100 rows expected, no noise": Row("Langevin", _NO_REPLAY, no_noise),
    "NoisyFinetune, zero anchor, no recovery, no noise": Row("NoisyFinetune", _FROM_ZERO, no_noise),
    "NoisyFinetune, no noise": Row("NoisyFinetune", fault=no_noise),
    "Newton, no noise": Row("Newton", fault=no_noise, reference="fit"),
    "DescentToDelete, no noise": Row("DescentToDelete", fault=no_noise, reference="fit"),
    "Langevin, no noise": Row("Langevin", fault=no_noise),
    "Langevin on a probe, no noise": replace(SHIPPED["Langevin on a probe"], fault=no_noise),
    "Langevin, fixed noise_seed": Row("Langevin", partial(lu.Langevin, **BUDGET, noise_seed=0)),
    "NoisyFinetune, fixed key": Row("NoisyFinetune", fault=fixed_key),
    "Newton, noise from torch's seed": Row("Newton", fault=global_noise),
    "Newton, 90% of the noise": Row("Newton", fault=partial(no_noise, 0.9), reference="fit"),
}
