"""A request's random draws. Every generator that served the old training has a state that depends on its rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.host import Sources
from lightning_unlearn.engine.run import Run
from lightning_unlearn.mechanisms.generators import end_workers, held_generators, reseed, reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, fresh_seed, seeded

_CLOSED = (Trainer, Logger)


@contextmanager
def drawing_anew(run: Run, sources: Sources, *, reads_rows: bool) -> Iterator[None]:
    """Start the global generators from the seed of `seed_everything`, or else from the system's entropy.

    Those that the data, the model and the callbacks hold start from a seed that is the same on every rank, as the
    shuffle of a sampler may have to be. The caller gets its own state back.
    """
    data = [run.opaque, run.rows and run.rows.source, sources.val, sources.built_val, sources.datamodule]
    holders = [*data, run.model, *callbacks_of(run.trainer)] if reads_rows else []
    seed = derive_seed("request", os.environ.get("PL_GLOBAL_SEED"))
    with seeded(fresh_seed(), run.device), reseeded(holders, seed, _CLOSED):
        reset_seed()
        end_workers(holders, _CLOSED)
        yield
    if reads_rows:  # these are saved with the model
        reseed(held_generators([run.model], (*_CLOSED, FunctionType), named=False), seed)
