"""A request's random draws. Every generator that served the old training has a state that depends on its rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.host import Sources
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.run import Run
from lightning_unlearn.mechanisms.generators import end_workers, held_generators, origin, reseed, reseeded
from lightning_unlearn.mechanisms.seeding import derive_seed, fresh_seed, seeded

_CLOSED = (either(Trainer, Logger),)


class SeedWatch:
    """torch knows the seed that it was last given. That is the user's, unless a run reseeds, as some transforms do."""

    reseeded_in_a_run = False

    def __init__(self) -> None:
        self._seed = torch.initial_seed()

    def end(self) -> None:
        """The run is over."""
        SeedWatch.reseeded_in_a_run |= torch.initial_seed() != self._seed


@contextmanager
def drawing_anew(run: Run, sources: Sources, *, reads_rows: bool) -> Iterator[None]:
    """Start the global generators again from the user's seed or, if that is unknown, from the system's entropy.

    Those that the data, the model and the callbacks hold start from a fixed seed, which differs by rank if
    theirs did. The caller gets its own state back.
    """
    loaders = [part.source for part in run.rows.parts] if run.rows else []
    streams = [run.stream.source.loader, *run.stream.source.streams] if run.stream else []
    data = [run.opaque, *streams, *loaders, sources.val, sources.built_val, sources.datamodule]
    holders = [*data, run.model, *callbacks_of(run.trainer)] if reads_rows else []
    seed = derive_seed("request", os.environ.get("PL_GLOBAL_SEED"))
    own = torch.initial_seed() if run.history.facts.watched and not SeedWatch.reseeded_in_a_run else None
    held = held_generators(holders, _CLOSED)
    everywhere = set.intersection(*run.ranks.gather(set(map(origin, held))))
    common, ranked = ([g for g in held if (origin(g) in everywhere) is same] for same in (True, False))
    with (
        seeded(fresh_seed() if own is None else own, run.device if reads_rows else torch.device("cpu")),
        reseeded(common, seed),
        reseeded(ranked, derive_seed(seed, run.ranks.rank)),
    ):
        if own is None or str(own) == os.environ.get("PL_GLOBAL_SEED"):
            reset_seed()  # as `seed_everything` did, if it was called
        end_workers(holders, _CLOSED)
        yield
    if reads_rows:  # these are saved with the model
        saved = set(map(id, held_generators([run.model], (*_CLOSED, FunctionType), named=False)))
        for generators, first in ((common, seed), (ranked, derive_seed(seed, run.ranks.rank))):
            reseed([generator for generator in generators if id(generator) in saved], first)
