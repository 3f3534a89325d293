"""What a method for linear heads is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_unlearn.mechanisms.noise import GaussianNoise
from lightning_unlearn.methods.heads.features import FeatureRows
from lightning_unlearn.modules.linear_head import Form
from lightning_unlearn.store import checkpoints

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """One fit or one request, on rank 0.

    Attributes:
        rows: All that the head must now stand on.
        added: Those of `rows` that are new. A request has none.
        removed: The rows that leave, still readable. In a fit, the old rows of ids that came back with more.
        outputs: The probe's `num_classes`.
        notes: Those of the latest `Release`; empty in a first fit.
        files: Where the latest `Release` left each of its `keep`.
        noise: Fresh for this task, and never stored.
    """

    rows: FeatureRows
    added: FeatureRows
    removed: FeatureRows
    outputs: int
    notes: Mapping[str, Any]
    files: Mapping[str, Path]
    noise: GaussianNoise

    def load(self, name: str, *, on_device: bool = True) -> Tensors:
        """The tensors that were kept under `name`."""
        tensors: Tensors = checkpoints.load(self.files[name])["tensors"]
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
    keep: Mapping[str, Tensors | None] = field(default_factory=dict)
    leftovers: Collection[str] = ()
    notes: dict[str, Any] = field(default_factory=dict)
    cost: dict[str, Any] = field(default_factory=dict)


class Head(ABC):
    """From cached features to a head's weights. `fit_head` and `unlearn_head` run on rank 0 alone."""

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
