"""Drives `NoisyDescent` with the user's own `training_step`, and leaves nothing behind but the last iterate."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_unlearn._lightning.inner import run_bare_steps, training_flags
from lightning_unlearn._namespaces import either, rehomed
from lightning_unlearn.accounting.schedule import Schedule
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.data.samplers import groups_rows
from lightning_unlearn.engine.attributes import Watch
from lightning_unlearn.engine.modes import training_mode
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.mechanisms.constants import constant_entries
from lightning_unlearn.methods.anchored.base import Start
from lightning_unlearn.methods.anchored.batches import CountedBatches, Together
from lightning_unlearn.methods.anchored.kept_noise import KeptNoise
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent
from lightning_unlearn.methods.anchored.training import check_public
from lightning_unlearn.store.state import Bindings, named_state, named_tensors, write_state

STATISTICS_BATCHES = 50  # for BatchNorm, whose usual moving average rests on about 20


def take_noisy_steps(run: Run, start: Start, schedule: Schedule, key: bytes, kept: KeptNoise | None = None) -> int:
    """Clip the weights and take exactly T steps, with those `kept`. Return how many gradients were not finite."""
    model, ranks, names = run.model, run.ranks, start.coverage.parameters
    settings = {name: value for name, value in asdict(schedule).items() if name != "steps"}
    accumulate = training_flags(run.trainer)["accumulate_grad_batches"]
    descents: list[NoisyDescent] = []
    state = named_state(model)
    parameters = [state[name] for name in names]
    ranks.broadcast_(named_tensors(model).values())
    if kept:
        kept.prepare(schedule.steps, accumulate)

    def begin() -> None:
        anchor = [start.values[name] for name in names]
        descents.append(NoisyDescent(parameters, anchor, key=key, constants=constant_entries(model), **settings))
        if kept:
            kept.resume(descents[0])

    def step() -> None:
        for parameter in parameters if ranks.size > 1 else ():  # the clip comes after the mean over ranks
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = ranks.sum_(gradient.contiguous()).div_(ranks.size)
        descents[0].step()
        run.log({"progress": descents[0].steps / schedule.steps})
        run.step += 1
        if kept:
            kept.after_step(descents[0])

    with training_mode(run, start.coverage.public):
        attributes, watch = Bindings(model), Watch(model)
        batches = _batches(run, (schedule.steps - (kept.steps if kept else 0)) * accumulate)
        run_bare_steps(
            run.trainer, model, run.lineage.scratch, batches, lr=schedule.lr, accumulate=accumulate,
            on_start=begin, on_step=step,
        )  # fmt: skip
        (descent,) = descents
        ranks.agree(descent.steps, "The ranks took different numbers of noisy steps, so no certificate is issued.")
        if descent.steps != schedule.steps:
            raise UnlearningError(
                f"Only {descent.steps} of {schedule.steps} noisy steps ran, so no certificate is issued."
            )
        # Earlier iterates carry less noise than the bound needs, so all that was computed from them goes.
        attributes.restore()
        if stuck := watch.undo():
            raise UnlearningError(
                f"The noisy steps wrote to {first_few(stuck)}. Register them as buffers, to be reset."
            )
        descent.write()
        write_state(model, {name: start.values[name] for name in start.coverage.buffers})
        if start.coverage.buffers:
            _estimate_buffers(run, schedule.lr)
            descent.write()
    ranks.broadcast_(named_tensors(model).values())
    ranks.together(lambda: check_public(run, [*start.coverage.public, *start.coverage.frozen]))
    return descent.non_finite_steps


def _estimate_buffers(run: Run, lr: float) -> None:
    """Forward passes at the last iterate, on retained rows. BatchNorm takes their plain mean."""
    momenta = {name: layer.momentum for name, layer in _batch_norms(run).items()}
    for layer in _batch_norms(run).values():
        layer.reset_running_stats()
        layer.momentum = None
    epochs = [-(-len(part) // (part.batch_size or 1)) for part in run.rows.parts] if run.rows else [STATISTICS_BATCHES]
    count = min(STATISTICS_BATCHES, max(run.ranks.gather(max(epochs))))
    run_bare_steps(run.trainer, run.model, run.lineage.scratch, _batches(run, count), lr=lr)
    for name, layer in _batch_norms(run).items():  # `sync_batchnorm` has replaced the layers
        layer.momentum = momenta.get(name, layer.momentum)


def _batch_norms(run: Run) -> dict[str, _BatchNorm]:
    return {name: m for name, m in run.model.named_modules() if isinstance(m, _BatchNorm) and m.training}


def _batches(run: Run, count: int) -> Any:
    if run.rows is not None:
        return run.rows.combined(partial(_drawn, run, count))
    combined = isinstance(run.opaque, either(CombinedLoader))
    loader = run.opaque if combined else CombinedLoader(run.opaque, "max_size_cycle")
    own = CountedBatches(lambda: (batch for batch, _, _ in loader), count, run.opaque)
    return rehomed(run.trainer, Together(own, run.ranks))


def _drawn(run: Run, count: int, rows: Rows) -> CountedBatches:
    if groups_rows(rows.source):  # a batch sampler of the user's makes its own
        return CountedBatches(partial(run.loader_of, rows), count, rows)
    return CountedBatches.drawn(rows, count, run.ranks.rank)
