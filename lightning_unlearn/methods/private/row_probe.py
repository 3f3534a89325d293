"""Runs a module's own `training_step` on a few rows, to see that it keeps them apart."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.constants import held_still
from lightning_unlearn.mechanisms.seeding import derive_seed
from lightning_unlearn.methods.private.checks import check_untouched
from lightning_unlearn.methods.private.draws import drawing_from, generators_of
from lightning_unlearn.methods.private.hooks import Hook, hooks_that_read_rows
from lightning_unlearn.methods.private.rehearsal import batch_loss, rehearsal
from lightning_unlearn.methods.private.row_checks import (
    Coupled,
    check_layers,
    check_mean_of_rows,
    check_other_batches,
    check_rows_apart,
)
from lightning_unlearn.methods.private.row_gradients import NeedsOwnPass, RowGradients, why_no_rule
from lightning_unlearn.store.attributes import Attributes, Kept, figures_in, write_attributes
from lightning_unlearn.store.objects import leaves
from lightning_unlearn.store.state import digest, digest_each

_SAMPLE = 8
_TRIALS = 32  # seeds and batch numbers; a step that mixes one batch in ten is found 97 times in 100
_CANDIDATES = 64  # among which the sample takes the shortest row and the longest
_NOISE = 0.25  # of a layer's output, for inputs of size 1: above the tolerance of 16 bits, and short of saturating


class Probe:
    """Refuses a module in which a row can reach the weights other than through its own clipped gradient.

    It leaves the module, the optimizer and all generators as they were, so that its rows leave no trace.

    Attributes:
        logged: The names that `training_step` would log.
        updated: The names of the torchmetrics objects that it updates.
        hooks: The user's hooks that read the rows.
        own_passes: Each row needs a forward and a backward pass of its own.
    """

    def __init__(self, trainer: Trainer, model: LightningModule, rows: Rows, gradients: RowGradients) -> None:
        self._trainer, self._model, self._gradients = trainer, model, gradients
        self.logged, self.updated = set[str](), set[str]()
        self.hooks: list[Hook] = []
        self._holders = [rows.source.dataset, rows.source.collate_fn, model, vars(trainer)["datamodule"]]
        self._generators, self._watch = generators_of(self._holders), Watch(model)
        self.own_passes, self._size = False, rows.batch_size or 1
        with self._seeded(0):
            self._count, self._collate = _sample(rows)

    def check_state(self) -> None:
        """`training_step` may neither write to the weights from its rows, nor read what earlier rows left."""
        check_layers(self._model)
        one, other = (self._written([row % self._count for row in pair]) for pair in ((0, 1), (-2, -1)))
        if written := [name for name, text in one.items() if other.get(name) != text]:
            raise UnlearningError(
                f"`training_step` writes to {first_few(written)} from its batch, as a data-dependent initialisation or "
                "a moving codebook does. That has no clip and no noise. Let only the optimizer learn from the rows."
            )
        self.check_memory()

    def check_gradients(self, constants: Mapping[nn.Parameter, int]) -> None:
        """Before the first step, at the weights in hand and with noise on them: find the way to each row's gradient."""
        self._check_buffers()
        reason: Exception | str | None = why_no_rule(self._model)
        if reason is None:
            try:
                self._gradients.attach()
                self._check_apart(0)
                return self.check_with_noise(constants, _TRIALS)
            except (NeedsOwnPass, RuntimeError) as error:  # one that is the module's own will come again below
                if isinstance(error, UnlearningError) and not isinstance(error, NeedsOwnPass):
                    raise
                reason = error.with_traceback(None)
        self._gradients.expect(0)
        self._gradients.remove()
        suspected = isinstance(reason, Coupled)
        try:
            cleared = all([self._is_mean(), self._is_mean(constants)])
        except UnlearningError:
            if not suspected:
                raise
            cleared = False
        if suspected and not cleared:
            raise UnlearningError(str(reason))
        self.own_passes = True
        cause = "Its layers do not keep the batch's order." if suspected else reason
        rank_zero_info(f"Each row of this model gets a pass of its own, which is slower. {cause}")

    def check_again(self, constants: Mapping[nn.Parameter, int]) -> None:
        """After some steps, when the module may have begun to mix its rows."""
        self._generators = generators_of(self._holders)
        self.check_state()
        if self.own_passes:
            return
        try:
            self._check_apart(_TRIALS // 4)
        except UnlearningError:  # a well-fitted row's gradient is mostly rounding, so this alone must not cost the fit
            self.check_with_noise(constants, _TRIALS // 4)

    def check_with_noise(self, constants: Mapping[nn.Parameter, int], trials: int = 0) -> None:
        """With noise on all but the `constants`. Layers, gates and biases that start at zero hide what they couple."""
        with self._rehearsal():
            self._add_noise(constants)
            self._check_apart(trials)

    def _add_noise(self, constants: Mapping[nn.Parameter, int]) -> None:
        source = torch.Generator().manual_seed(0)
        with held_still(constants):
            for parameter in self._gradients.parameters.values():
                inputs = parameter.shape[1:].numel()
                noise = torch.randn(parameter.shape, generator=source) * _NOISE / max(inputs, 1) ** 0.5
                parameter.detach().add_(noise.to(parameter))

    def _is_mean(self, noise_but_on: Mapping[nn.Parameter, int] | None = None) -> bool:
        with self._rehearsal():
            if noise_but_on is not None:
                self._add_noise(noise_but_on)
            return check_mean_of_rows(self._model, self._loss, self._count, _tolerance(self._trainer))

    def _check_buffers(self) -> None:
        before = digest_each(dict(self._model.named_buffers()))
        with self._rehearsal():
            self._loss([0, 1 % self._count], 0)
            check_untouched(before, digest_each(dict(self._model.named_buffers())))

    def check_memory(self) -> None:
        """A row's loss may depend neither on the batch before, nor on what the steps so far have left."""
        now = Attributes(self._model).values
        first = {name: kept for name, kept in self._watch.changes().items() if figures_in(now.get(name))}
        if not self.hooks:  # then a plain number is a schedule's
            first = {name: kept for name, kept in first.items() if now[name][0] != "float"}
        left = []

        def loss_after(batch: Sequence[int], attributes: Mapping[str, Kept]) -> float:
            with self._rehearsal():
                write_attributes(self._model, attributes)
                self._loss([row % self._count for row in batch], 0)
                left.append(Attributes(self._model))
                return self._loss([0, 1 % self._count], 0).item()

        usual, other = loss_after((0, 1), {}), loss_after((-2, -1), {})
        traces = {name.rpartition(".")[2] for name in left[1].changed_since(left[0])}
        self.hooks = self.hooks or hooks_that_read_rows(self._trainer, self._model, traces | self.logged)
        try:
            fresh = loss_after((0, 1), first) if first else usual
        except (AttributeError, TypeError):  # it cannot do without them
            fresh = math.inf
        if any(abs(loss - usual) > 1e-6 * abs(usual) for loss in (other, fresh)):
            raise UnlearningError(
                "`training_step` reads what earlier batches or a hook left in the module, as with a running mean, so "
                "one row would move the others' gradients. Let only the optimizer learn from the rows, and compute "
                "any schedule from `self.global_step`."
            )

    def _check_apart(self, trials: int) -> None:
        model, gradients, count, tolerance = self._model, self._gradients, self._count, _tolerance(self._trainer)

        def numbered(picked: Sequence[int], trial: int) -> Tensor:
            return self._loss(picked, trial, index=trial)

        with self._rehearsal():
            check_rows_apart(model, gradients, self._loss, count, tolerance)
            if trials:
                check_other_batches(model, gradients, numbered, count, tolerance, size=self._size, trials=trials)

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        # NumPy is seeded from the upper bits, which all small numbers share.
        return drawing_from(derive_seed(seed), self._generators, self._trainer.strategy.root_device)

    def _loss(self, picked: Sequence[int], seed: int, index: int = 0) -> Tensor:
        with self._seeded(seed):
            return batch_loss(self._trainer, self._model, self._collate(picked), index)

    def _written(self, picked: Sequence[int]) -> dict[str, str]:
        with self._rehearsal():
            self._loss(picked, 0)
            settings = [{name: group[name] for name in group.keys() - {"params"}} for group in self._groups()]
            return digest_each(self._gradients.parameters) | {
                name: digest([group.get(name) for group in settings]) for name in set().union(*settings)
            }

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    @contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Undo what `training_step` does, and note what it would log."""
        metrics = {name: module for name, module in self._model.named_modules() if isinstance(module, Metric)}
        counts = {name: metric.update_count for name, metric in metrics.items()}
        with rehearsal(self._trainer, self._model, self.logged):
            yield
            self.updated |= {name for name, metric in metrics.items() if metric.update_count != counts[name]}


def _sample(rows: Rows) -> tuple[int, Callable[[Sequence[int]], Any]]:
    """How many sample rows there are, and a function that collates some. A short one comes first, then the longest.

    Each is read once, since a data set may augment it.
    """
    dataset, collate = rows.dataset, rows.source.collate_fn
    places = _spread(len(rows), _CANDIDATES)
    items = dataset.__getitems__(places)
    picks = _spread(len(places), _SAMPLE)
    if not (isinstance(items, list) and len(items) == len(places)):  # it batches by itself
        return len(picks), lambda picked: collate(dataset.__getitems__([places[picks[index]] for index in picked]))
    sizes = [sum(map(_size, leaves(item))) for item in items]
    if min(sizes) < max(sizes):
        picks = list(dict.fromkeys([sizes.index(min(sizes)), sizes.index(max(sizes)), *picks]))[:_SAMPLE]
    sample = [items[index] for index in picks]
    return len(sample), lambda picked: collate([_copy(sample[index]) for index in picked])


def _spread(length: int, count: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, count).astype(int).tolist()))


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return len(value) if isinstance(value, Sized) else 1


def _copy(item: Any) -> Any:
    """New containers and tensors, which collating may change. `deepcopy` would copy the data set behind a view."""
    return apply_to_collection(item, Tensor, torch.clone, allow_frozen=True)


def _tolerance(trainer: Trainer) -> float:
    """How far rounding may move a row's gradient between two batches. CUDA convolutions use TF32 by default."""
    if "16" in trainer.precision:
        return 5e-2
    return 1e-2 if trainer.strategy.root_device.type != "cpu" else 1e-3
