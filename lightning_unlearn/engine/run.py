"""What the engine hands to a method, and what it takes back."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DistributedSampler

from lightning_unlearn._lightning.in_step import in_step
from lightning_unlearn._lightning.inner import training_flags
from lightning_unlearn._namespaces import rehomed
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.samplers import groups_rows, sampler_of
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.engine.streaming import Epochs, Streaming
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.noise import new_key
from lightning_unlearn.records.files import appears
from lightning_unlearn.records.history import History
from lightning_unlearn.records.idsets import NO_IDS, Ids
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.state import Digests


@dataclass
class Run:
    """One `fit` or one request, as every rank sees it.

    Attributes:
        trainer: The user's own.
        history: The ledger before this run. `history.facts.state` is the method's.
        before: The digests of the model in hand, which may be an older one of the lineage.
        rows: What a fit trains on, or a request retains. `None` if the data is opaque, or the method reads none.
        opaque: The training data where its rows cannot be listed. That of a `Stream` drops the forgotten ones.
        stream: With a `Stream`, what keeps its ids. They must be in the ledger before any weights are stored.
        removed: The sorted ids that this request takes out of the model.
        forgotten: The sorted ids of all requests, this one included. In a fit, those of open tickets too.
        validation: Builds the validation data without the forgotten rows, or gives `None`.
        assumptions: Sentences for the certificate. Add to it.
        step: The loggers' next step.
        reset: The plain attributes that this request has put back to their first values, or trained anew.
        supplied: Add the plain attributes that the method itself sets, so that they do not count as learnt.
        stack: What is entered here lasts until the fit or the request ends.
        pooled_rows: How many rows the ranks retain between them, if each has its own.
        first_values: What `Algorithm.copy_first_values` gave.
        record_fit: The engine's, for a method with `Loop.OWN`.
    """

    trainer: Trainer
    model: LightningModule
    ranks: Ranks
    lineage: Lineage
    history: History
    before: Digests
    rows: Rows | None = None
    opaque: Any = None
    stream: Streaming | None = None
    removed: Ids = field(default_factory=lambda: NO_IDS)
    forgotten: Ids = field(default_factory=lambda: NO_IDS)
    validation: Callable[[], Any] = lambda: None
    assumptions: list[str] = field(default_factory=list)
    step: int = 0
    reset: list[str] = field(default_factory=list)
    supplied: set[str] = field(default_factory=set)
    stack: ExitStack = field(default_factory=ExitStack)
    pooled_rows: int | None = None
    first_values: dict[str, Any] | None = None
    record_fit: Callable[[], None] | None = None

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.trainer.strategy.root_device

    @property
    def number(self) -> int:
        """The number of the next certificate."""
        return self.history.issued + 1

    @property
    def counted(self) -> Rows:
        """`rows`, for a method whose needs have `Ability.COUNT`."""
        assert self.rows is not None
        return self.rows

    def loader(self) -> Any:
        """A new loader of the rows to train on, made like the user's."""
        return self.opaque if self.rows is None else self.rows.combined(self.loader_of)

    def loader_of(self, rows: Rows) -> Any:
        """The same for one of their `parts`."""
        if groups_rows(rows.source):
            return rows.loader_without_lone() if self.has_batch_norm else rows.loader()
        shared = training_flags(self.trainer)["use_distributed_sampler"]
        shared |= isinstance(sampler_of(rows.source), DistributedSampler)
        share, size = -(-len(rows) // (self.ranks.size if shared else 1)), rows.batch_size
        if size and share < size:  # which `drop_last` would leave without a batch
            return rows.loader(drop_last=False)
        lone = size and share > size and share % size == 1  # a request may leave a last batch that BatchNorm refuses
        lone = lone and sized_len(rows.source) != 1  # a sampler may draw fewer rows than a batch has
        return rows.loader(drop_last=True) if lone and self.has_batch_norm else rows.loader()

    @property
    def has_batch_norm(self) -> bool:
        """Whether the model may refuse a batch of one row."""
        return any(isinstance(module, _BatchNorm) for module in self.model.modules())

    def in_step(self, loaders: Any) -> Any:
        """Training data for Lightning's loop, in which a rank that is left with fewer batches starts over."""
        if self.stream is not None:
            return rehomed(self.trainer, Epochs(loaders))
        return loaders if self.ranks.size == 1 else rehomed(self.trainer, in_step(loaders, self.ranks.gather))

    def save_state(self, state: dict[str, Any]) -> None:
        """Store the method's JSON state during a fit, in one transaction. A request returns it in its `Outcome`."""
        self.history.facts.state = state
        if self.record_fit is None:
            self.ranks.on_zero(lambda: self.lineage.ledger.update(state=state))
        else:
            self.record_fit()

    def noise_key(self, seed: int | None, *context: int | str) -> bytes:
        """One secret key for all ranks, which is never stored. With a seed, it differs by request and `context`."""
        if seed is not None:
            self.assumptions.append("The noise came from a fixed `noise_seed`, which nobody can know or guess.")
        return self.ranks.broadcast(new_key(seed, self.number, *context))

    def log(self, metrics: Mapping[str, float]) -> None:
        """Send figures to the user's loggers, under `unlearn/`."""
        if self.ranks.rank == 0:
            for logger in self.trainer.loggers:
                logger.log_metrics({f"unlearn/{name}": value for name, value in metrics.items()}, self.step)

    def require_shared_folder(self) -> None:
        """Refuse unless every rank sees the files that rank 0 writes in the lineage's folder."""
        if self.ranks.size == 1:
            return
        folder = self.lineage.folder
        with ExitStack() as stack:
            name = self.ranks.on_zero(lambda: stack.enter_context(NamedTemporaryFile(prefix="probe-", dir=folder)).name)
            seen = self.ranks.gather(self.ranks.together(lambda: appears(folder / Path(name).name)))
        if not all(seen):
            raise UnlearningError(
                f"Rank {seen.index(False)} cannot see rank 0's files in {folder}. This method keeps state from every "
                "rank, so give a `dirpath` on a shared file system."
            )


@dataclass
class Outcome:
    """What a method reports once the model is clean.

    Attributes:
        parameters: For the certificate, as run. `parameters["bound"]` names the module that gives ε and the kind.
        reference: The run that the model cannot be told from, in one sentence.
        epsilon: The most that the bound may give, or no certificate is issued.
        state: The method's JSON state, committed with the certificate. `None` keeps the old one.
        obsolete: Files and folders to delete after the commit.
        leftovers: The method's own files that still carry the forgotten rows' influence.
        absent: Entries of the state dict to leave out of the clean checkpoint. The module's `on_load_checkpoint`
            must supply them.
        cost: For the ledger and the loggers, never the certificate: figures that depend on the forgotten rows. Any
            `seconds` are those of earlier attempts.
    """

    parameters: dict[str, Any]
    reference: str
    epsilon: float | None = 0.0
    delta: float | None = 0.0
    state: dict[str, Any] | None = None
    obsolete: Collection[Path] = ()
    leftovers: Collection[Path] = ()
    absent: Collection[str] = ()
    cost: dict[str, Any] = field(default_factory=dict)
