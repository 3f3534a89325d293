"""How tests/fixtures/certificates-format-1 was made: release 0.1.0 ran this file, with that folder as its argument."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import IterableDataset, Subset

import lightning_unlearn as lu
from lightning_unlearn.engine.run import Outcome
from tests.support import CLASSES, FEATURES, Net, People, fitted, loader, trainer_for

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
HEAD = BUDGET | {"weight_decay": 0.1}
DECLARED = {"temperature": 1.0, "lr": 0.5, "smoothness": 1.0, "log_sobolev": 0.1, "renyi": 0.1}


def probe():
    return lu.LinearProbe(torch.nn.Identity(), FEATURES, CLASSES)


class Erase(lu.UnlearningCallback):
    reads_retained = False

    def forget(self, run, plan):
        for tensor in run.model.parameters():
            tensor.detach().zero_()
        parameters = {"bound": "exact", "lr": 0.1, "steps": 0, "noise_scale": 0, "weight_decay": 0, "loss": "hinge"}
        return Outcome(parameters=parameters, reference="Training from nothing.", delta=0)


def lineage(method, model):
    """A request, a later fit, and two more requests, the last with fewer retained rows if the method reads any."""
    trainer, model = fitted(method, model)
    yield trainer.unlearn([0, 1])
    trainer = trainer_for(method)
    trainer.fit(model, loader())
    yield trainer.unlearn([2])
    yield trainer.unlearn([3], retain=loader(Subset(People(), range(30))) if method.reads_retained else None)


def restarted():
    """The chain is begun again, from the same start, on fewer rows than the lineage has."""
    for rows in (48, 40):
        torch.manual_seed(0)
        method = lu.PrivateTraining(**BUDGET, ids="names", dirpath="restarted")
        trainer, _ = fitted(method, Net(), loader(People(range(rows))))
    yield trainer.unlearn(["p0"])


class Flow(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return (People()[row] for row in range(self.start, 48))


def untracked():
    yield fitted(lu.NoisyFinetune(**BUDGET), data=loader(Flow(0)))[0].unlearn(["p0", "p1"], retain=loader(Flow(2)))


def adopted():
    yield trainer_for(lu.Retrain(dirpath="adopted")).unlearn([0], model=Net(), train_dataloaders=loader())


def ferrari():
    method = partial(lu.Ferrari, mask=torch.arange(FEATURES) == 5, max_steps=3, min_agreement=None, max_drop=None)
    yield fitted(method())[0].unlearn(loader())
    trainer, model = fitted(lu.Retrain())
    trainer.unlearn([0])
    yield trainer_for(method()).unlearn(loader(), model=model)


LINEAGES = {
    "gradient_clipping": lambda: lineage(lu.NoisyFinetune(**BUDGET), Net()),
    "retrain": lambda: lineage(lu.Retrain(), Net()),
    "ridge": lambda: lineage(lu.Ridge(), probe()),
    "bayes": lambda: lineage(lu.NaiveBayes(), probe()),
    "centroid": lambda: lineage(lu.NearestCentroid(), probe()),
    "sisa": lambda: lineage(lu.SISA(slices=2), lu.ShardedModule(Net, 2)),
    "tolerance": lambda: lineage(lu.DescentToDelete(**HEAD), probe()),
    "newton_step": lambda: lineage(lu.Newton(**HEAD, max_forget=2), probe()),
    "descent_steps": lambda: lineage(lu.DescentToDelete(**HEAD, max_forget=2), probe()),
    "certified_removal": lambda: lineage(lu.CertifiedRemoval(**HEAD), probe()),
    "convex_langevin": lambda: lineage(lu.Langevin(**HEAD, radius=5.0), probe()),
    "declared_langevin": lambda: lineage(lu.Langevin(**BUDGET, **DECLARED), Net()),
    "sampled_langevin": lambda: lineage(lu.Langevin(**BUDGET, expected_forget=2), Net()),
    "replayed_langevin": lambda: lineage(lu.Langevin(**BUDGET, snapshots=1), Net()),
    "private": lambda: lineage(lu.PrivateTraining(**BUDGET, max_forget=4, total_steps=24), Net()),
    "subclass": lambda: lineage(type("Mine", (lu.Langevin,), {})(**HEAD), probe()),
    "own": lambda: lineage(Erase(), Net()),
    "namesake": lambda: lineage(type("Newton", (Erase,), {})(), Net()),
    "restarted": restarted,
    "untracked": untracked,
    "adopted": adopted,
    "ferrari": ferrari,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    for name in sys.argv[2:] or LINEAGES:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            for number, certificate in enumerate(LINEAGES[name](), 1):
                certificate.save(folder / f"{name}-{number}.json")
