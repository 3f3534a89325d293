"""What a method for linear heads is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.heads.features import FeatureRows
from lightning_unlearn.modules.linear_head import Form

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Saved:
    """A file of tensors that awaits its commit."""

    file: str
    checksum: str


@dataclass(frozen=True)
class Task:
    """One fit or one request, on rank 0.

    Attributes:
        rows: All that the head must now stand on.
        added: Those of `rows` that are new. A request has none.
        removed: The rows that leave. In a fit, the old rows of ids that came back changed, or with more.
        outputs: The probe's `num_classes`.
        notes: Those of the latest `Release`; empty in a first fit.
        files: Where the latest `Release` left each of its `keep`. They have been checked; a damaged one is left out,
            and so are the head's `subtracted` ones if `removed` cannot be read.
        noise: Fresh for this task, and never stored.
        save: Writes one of the next release's `keep` ahead of time.
        raw: The rows are the digits of the backbone's features, as `CachedHead.caches_raw` asked.
        fitting: It is a fit, which must read no file that a request lists as a leftover.
        withheld: In a fit, those of `rows` whose ticket is open. They stay stored, but must not reach the head.
    """

    rows: FeatureRows
    added: FeatureRows
    removed: FeatureRows
    outputs: int
    notes: Mapping[str, Any]
    files: Mapping[str, Path]
    noise: GaussianNoise
    save: Callable[[str, Tensors], Saved]
    raw: bool
    fitting: bool = False
    withheld: FeatureRows | None = None

    def load(self, name: str, *, on_device: bool = True) -> Tensors:
        """The tensors that were kept under `name`, mapped from their file. Clone one to change it."""
        tensors: Tensors = torch.load(self.files[name], "cpu", weights_only=True, mmap=True)["tensors"]
        return {key: value.to(self.rows.device) for key, value in tensors.items()} if on_device else tensors

    def noised(self, weights: Tensor, noise_scale: float) -> Tensor:
        """A copy of `weights`, with Gaussian noise of that standard deviation on each."""
        result = weights.clone()
        self.noise.add_([result], noise_scale)
        return result


@dataclass(frozen=True)
class Release:
    """A new head, its claim, and what the next task needs.

    Attributes:
        weight: With `form`, `spread` and `log_prior`, the arguments of `LinearHead.assign`.
        parameters: For the certificate, with the `bound`. Nothing here may depend on the forgotten rows.
        reference: The run that the head cannot be told from.
        keep: Tensors to store, by name. `None` leaves that name's file as it is; a name left out is deleted.
        leftovers: The names in `keep` that still carry the forgotten rows' influence.
        notes: JSON for the next task.
        cost: For the ledger and the loggers.
    """

    weight: Tensor
    parameters: dict[str, Any]
    reference: str
    form: Form = Form.LINEAR
    spread: Tensor | None = None
    log_prior: Tensor | None = None
    keep: Mapping[str, Tensors | Saved | None] = field(default_factory=dict)
    leftovers: Collection[str] = ()
    notes: dict[str, Any] = field(default_factory=dict)
    cost: dict[str, Any] = field(default_factory=dict)


class Head(ABC):
    """From cached features to a head's weights. `fit_head` and `unlearn_head` run on rank 0 alone.

    Attributes:
        subtracted: What it keeps and can only bring up to date by reading the rows that leave.
    """

    subtracted: Collection[str] = ()

    def irreplaceable(self, fitting: bool) -> Collection[str]:
        """What it keeps and cannot rebuild from the cache, so that a fit or a request is refused without it."""
        return ()

    def reads_rows(self, notes: Mapping[str, Any], intact: Collection[str]) -> bool:
        """Whether a request reads the retained rows, when those of the kept files are intact."""
        return True

    def check_head(self, outputs: int, rows: int) -> None:  # noqa: B027
        """Refuse to fit a head of this size, before the pass over the data."""

    def check_request(self, notes: Mapping[str, Any], outputs: int, retained: int) -> None:  # noqa: B027
        """Refuse a request that keeps `retained` rows of the head whose release left `notes`."""

    @abstractmethod
    def fit_head(self, task: Task) -> Release:
        """The head after a fit, which may be a later one."""

    @abstractmethod
    def unlearn_head(self, task: Task) -> Release:
        """The head after a request. The weights in the model are not to be read: they may be older."""
