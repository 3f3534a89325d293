"""Some rows in memory, and the user's model as a plain function of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from lightning_unlearn._lightning.probes import batch_on_device
from lightning_unlearn._namespaces import from_lightning
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.ferrari.sensitivity import Function, Inputs, count, join, take
from lightning_unlearn.modules.batches import Output, Unpack, apply_model, inputs_of, unpack_pair
from lightning_unlearn.modules.linear_probe import LinearProbe
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.modules.unlearnable import UnlearnableModule
from lightning_unlearn.store.state import named_tensors

UNNAMED = ""  # the key of inputs that are one tensor


@dataclass(frozen=True)
class Sample:
    """Shuffled rows on the CPU. They have no `targets` unless each batch had one tensor of them."""

    inputs: Inputs
    targets: Tensor | None

    def __len__(self) -> int:
        return count(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> "Sample":
        return Sample(take(self.inputs, rows), None if self.targets is None else self.targets[rows])


def read_sample(run: Run, data: Rows | Iterable[Any], unpack: Unpack | None, most: int, generator: Generator) -> Sample:
    """At most `most` rows: a random choice of `Rows`, or the first of any other batches."""
    if isinstance(data, Rows):
        positions = data.roots.positions(data.source.dataset)[data.indices]
        places = np.sort(np.unique(positions, return_index=True)[1])  # a repeat would not be held out
        chosen = data.select(places[torch.randperm(len(places), generator=generator)[:most].numpy()])
        data = chosen.loader(shuffle=False, drop_last=False, in_order=True, persistent_workers=False)
    unpack = unpack or getattr(run.model, "unpack", unpack_pair)
    parts, size = [], 0
    for batch in data:
        parts.append(_unpacked(batch_on_device(run.trainer, batch), unpack))
        size += len(parts[-1])
        if size >= most:
            break
    if not parts:
        raise UnlearningError("The data gave no batch. Pass a loader that holds some rows.")
    if len({tuple((key, values.shape[1:]) for key, values in part.inputs.items()) for part in parts}) > 1:
        raise UnlearningError("The rows differ in shape from batch to batch. Pad or resize them all to one shape.")
    targets = [part.targets for part in parts if part.targets is not None]
    labelled = len(targets) == len(parts) and len({values.shape[1:] for values in targets}) == 1
    whole = Sample(join([part.inputs for part in parts]), torch.cat(targets) if labelled else None)
    return whole[torch.randperm(size, generator=generator)[:most]]


def _unpacked(batch: Any, unpack: Unpack) -> Sample:
    paired = unpack is not unpack_pair or (isinstance(batch, tuple | list) and len(batch) == 2)
    inputs, targets = unpack(batch) if paired else (inputs_of(batch, unpack), None)
    named = dict(inputs) if isinstance(inputs, Mapping) and paired else {UNNAMED: inputs}
    sizes = {len(values) if isinstance(values, Tensor) and values.ndim else None for values in named.values()}
    if len(sizes) != 1 or None in sizes:
        raise UnlearningError(
            f"Expected batches of (inputs, targets), but got {batch!r:.60}. Pass a DataLoader, and not ids. For other "
            "batches pass `unpack=`, a function to that pair, whose inputs are a tensor or a mapping of tensors."
        )
    labels = _widened(targets) if isinstance(targets, Tensor) and targets.ndim and len(targets) in sizes else None
    return Sample({key: _widened(values) for key, values in named.items()}, labels)


def _widened(values: Tensor) -> Tensor:
    return values.detach().to("cpu", torch.float32 if _is_half(values) else None, copy=True)


def _is_half(values: Tensor) -> bool:
    return values.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def as_function(run: Run, output: Output | None) -> Iterator[Function]:
    """The model's `forward` on its device, in eval mode, from rows on the CPU to a matrix on the CPU.

    It runs in at least single precision: the difference of two half-precision outputs is mostly rounding.
    """
    model = run.model
    if from_lightning(type(model).forward) and "forward" not in vars(model):
        raise UnlearningError(f"{type(model).__name__} has no `forward`. Define it, from the inputs to the logits.")
    home, modes = model.device, {module: module.training for module in model.modules()}
    model.to(run.device).eval()
    halves = {tensor: tensor.dtype for tensor in named_tensors(model).values() if _is_half(tensor)}
    for tensor in halves:
        tensor.data = tensor.data.float()

    wraps = isinstance(model, UnlearnableModule | ShardedModule | LinearProbe)
    named: Any = (lambda **inputs: model(inputs)) if wraps else model  # a wrapper takes a mapping whole

    def function(inputs: Inputs) -> Tensor:
        copies = {key: values.to(run.device, copy=True) for key, values in inputs.items()}  # a layer may work in place
        outputs = apply_model(model if UNNAMED in copies else named, copies.get(UNNAMED, copies), output)
        if outputs.shape[:1] != (count(inputs),) or not outputs.is_floating_point():
            raise UnlearningError(
                f"The model must give real outputs, such as logits, for each of {count(inputs)} rows, but gave "
                f"{outputs.dtype} of shape {tuple(outputs.shape)}. Pass `output=`, a function that picks them."
            )
        return outputs.reshape(len(outputs), -1).cpu()

    try:
        yield function
    finally:
        model.zero_grad(set_to_none=True)
        for tensor, dtype in halves.items():
            tensor.data = tensor.data.to(dtype)
        model.to(home)
        for module, training in modes.items():
            module.training = training
