"""Every row method, with a model for `People`. The tests beside this file hold each to the same promises."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest

import lightning_unlearn as lu
from lightning_unlearn.mechanisms.seeding import seeded
from tests.methods.heads.runs import people_probe
from tests.support import Net


@dataclass(frozen=True)
class Case:
    method: Callable  # takes `dirpath`, `ids` and `purge_checkpoints`, and can forget at least 6 of 48 rows
    model: Callable
    kind: str
    flags: dict = field(default_factory=dict)  # for the Trainer


def seeded_net():
    """Its weights are the start, which a later run must find again."""
    with seeded(0):
        return Net(norm=True)


BUDGET = {"epsilon": 1.0, "delta": 1e-5}
FIXED = BUDGET | {"weight_decay": 0.5, "max_forget": 6}
CASES = {
    "NoisyFinetune": Case(partial(lu.NoisyFinetune, **BUDGET), partial(Net, norm=True), "certified"),
    "Langevin": Case(partial(lu.Langevin, **BUDGET, snapshots=3), Net, "certified"),
    "Langevin on a probe": Case(partial(lu.Langevin, **BUDGET, weight_decay=0.05), people_probe, "certified"),
    "PrivateTraining": Case(partial(lu.PrivateTraining, **BUDGET, max_forget=6), Net, "certified"),
    "Retrain": Case(lu.Retrain, partial(Net, norm=True), "exact"),
    "SISA": Case(partial(lu.SISA, slices=2), partial(lu.ShardedModule, partial(Net, norm=True), 2), "exact"),
    "MergedShards": Case(partial(lu.MergedShards, shards=2, slices=2), seeded_net, "exact"),
    "Ridge": Case(lu.Ridge, people_probe, "exact"),
    "NearestCentroid": Case(lu.NearestCentroid, people_probe, "exact"),
    "NaiveBayes": Case(lu.NaiveBayes, people_probe, "exact"),
    "Newton": Case(partial(lu.Newton, **BUDGET, weight_decay=0.01), people_probe, "certified"),
    "DescentToDelete": Case(partial(lu.DescentToDelete, **BUDGET, weight_decay=0.01), people_probe, "certified"),
    "Newton, one step": Case(partial(lu.Newton, **FIXED), people_probe, "certified"),
    "DescentToDelete, fixed steps": Case(partial(lu.DescentToDelete, **FIXED), people_probe, "certified"),
    "CertifiedRemoval": Case(partial(lu.CertifiedRemoval, **BUDGET, weight_decay=0.01), people_probe, "conditional"),
}
every_method = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
