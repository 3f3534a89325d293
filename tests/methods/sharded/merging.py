"""MergedShards on the problem of `common`."""

from lightning_unlearn import MergedShards
from lightning_unlearn.mechanisms.seeding import seeded
from tests.methods.sharded.common import SHARDS, SLICES, Member, loader
from tests.support import trainer_for


def started(factory=Member, seed=0):
    with seeded(seed):
        return factory()


def trainer(folder, merged=None, callbacks=(), **options):
    arguments = {"shards": SHARDS, "slices": SLICES, "ids": "names", "threads": 1, "dirpath": folder / "lineage"}
    method = MergedShards(**arguments | (merged or {}))
    return trainer_for(method, *callbacks, default_root_dir=folder, **{"max_epochs": 1} | options)


def fit(folder, data=None, factory=Member, merged=None, **options):
    model, fitted = started(factory), trainer(folder, merged, **options)
    fitted.fit(model, data or loader())
    return model, fitted


def sums(folder):
    return list((folder / "lineage" / "state").glob("sum-*"))
