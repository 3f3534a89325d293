"""Runs a module's own `training_step` on a few rows, to see that it keeps them apart."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn._lightning.shadows import shadowed
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.constants import held_still
from lightning_unlearn.methods.private.draws import drawing_from, generators_of
from lightning_unlearn.methods.private.hooks import Hook, hooks_that_read_rows
from lightning_unlearn.methods.private.row_checks import check_layers, check_rows_apart
from lightning_unlearn.methods.private.row_gradients import RowGradients
from lightning_unlearn.store.attributes import Attributes, Kept, figures_in, write_attributes
from lightning_unlearn.store.objects import leaves
from lightning_unlearn.store.state import Bindings, digest, digest_each

_SAMPLE = 8
_CANDIDATES = 64  # among which the sample takes the shortest row and the longest
_NOISE = 0.25  # of a layer's output, for inputs of size 1: above the tolerance of 16 bits, and short of saturating


class Probe:
    """Refuses a module in which a row can reach the weights other than through its own clipped gradient.

    It leaves the module, the optimizer and all generators as they were, so that its rows leave no trace.

    Attributes:
        logged: The names that `training_step` would log.
        updated: The names of the torchmetrics objects that it updates.
        hooks: The user's hooks that read the rows.
    """

    def __init__(self, trainer: Trainer, model: LightningModule, rows: Rows, gradients: RowGradients) -> None:
        self._trainer, self._model, self._gradients = trainer, model, gradients
        self.logged, self.updated = set[str](), set[str]()
        self.hooks: list[Hook] = []
        self._holders = [rows.source.dataset, rows.source.collate_fn, model, vars(trainer)["datamodule"]]
        self._generators, self._watch = generators_of(self._holders), Watch(model)
        self._takes_index = len(inspect.signature(model.training_step).parameters) > 1
        with self._seeded(0):
            self._count, self._collate = _sample(rows)

    def check(self, constants: Mapping[nn.Parameter, int]) -> None:
        """Before the first step: at the weights in hand, and with noise on them."""
        self._check_writes()
        self.check_memory()
        self._check_apart()
        self.check_with_noise(constants)

    def check_again(self, constants: Mapping[nn.Parameter, int]) -> None:
        """After some steps, when the module may have begun to mix its rows."""
        self._generators = generators_of(self._holders)
        self._check_writes()
        self.check_memory()
        try:
            self._check_apart()
        except UnlearningError:  # a well-fitted row's gradient is mostly rounding, so this alone must not cost the fit
            self.check_with_noise(constants)

    def check_with_noise(self, constants: Mapping[nn.Parameter, int]) -> None:
        """With noise on all but the `constants`. Layers, gates and biases that start at zero hide what they couple."""
        source = torch.Generator().manual_seed(0)
        with self._rehearsal():
            with held_still(constants):
                for parameter in self._gradients.parameters.values():
                    inputs = parameter.shape[1:].numel()
                    noise = torch.randn(parameter.shape, generator=source) * _NOISE / max(inputs, 1) ** 0.5
                    parameter.detach().add_(noise.to(parameter))
            self._check_apart()

    def _check_writes(self) -> None:
        check_layers(self._model)
        one, other = (self._written([row % self._count for row in pair]) for pair in ((0, 1), (-2, -1)))
        if written := [name for name, text in one.items() if other.get(name) != text]:
            raise UnlearningError(
                f"`training_step` writes to {first_few(written)} from its batch, as a data-dependent initialisation or "
                "a moving codebook does. That has no clip and no noise. Let only the optimizer learn from the rows."
            )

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

    def _check_apart(self) -> None:
        with self._rehearsal():
            check_rows_apart(self._model, self._gradients, self._loss, self._count, _tolerance(self._trainer))

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        return drawing_from(seed, self._generators, self._trainer.strategy.root_device)

    def _loss(self, picked: Sequence[int], seed: int) -> Tensor:
        model, trainer = self._model, self._trainer
        with self._seeded(seed):
            batch = batch_on_device(trainer, self._collate(picked))
            with trainer.precision_plugin.train_step_context():
                output = model.training_step(batch, 0) if self._takes_index else model.training_step(batch)
        value = output.get("loss") if isinstance(output, Mapping) else output
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise UnlearningError(f"`training_step` must return the mean loss of its batch, but gave {value!r:.80}.")
        return value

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
        model, trainer = self._model, self._trainer
        weights = {tensor: tensor.detach().clone() for tensor in self._gradients.parameters.values()}
        metrics = {name: module for name, module in model.named_modules() if isinstance(module, Metric)}
        counts = {name: metric.update_count for name, metric in metrics.items()}
        with ExitStack() as stack:
            stack.callback(model.zero_grad)
            stack.callback(lambda: [tensor.detach().copy_(values) for tensor, values in weights.items()])
            stack.callback(Watch(model).undo)
            stack.callback(Bindings(model).restore)
            for group in self._groups():
                stack.callback(group.update, dict(group))
            stack.enter_context(shadowed(trainer, should_stop=trainer.should_stop))
            stack.enter_context(shadowed(model, log=lambda name, *_, **__: self.logged.add(name)))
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
