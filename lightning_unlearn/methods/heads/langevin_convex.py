"""Langevin unlearning for a linear head, whose loss is strongly convex."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from lightning_unlearn.accounting import ConvexLangevin, RenyiAccountant
from lightning_unlearn.accounting.langevin import head_chain, noise_scale_at
from lightning_unlearn.accounting.search import rounded_up
from lightning_unlearn.accounting.stretches import as_stretches
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.needs import Additions
from lightning_unlearn.engine.run import Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.clipping import clip_
from lightning_unlearn.mechanisms.langevin_options import Options
from lightning_unlearn.methods.heads.base import CachedHead
from lightning_unlearn.methods.heads.objectives import head_objective
from lightning_unlearn.methods.heads.task import Release, Task

_LOUD = 1.0  # the noise in a logit above which training warns
_REFERENCE = "The same number of steps, with the same settings, on the retained rows alone from the start."


class ConvexChain(CachedHead):
    """Full-batch steps from zero, θ ← Π(θ − η∇f(θ) + sZ): the Trainer's number in a fit, the least for a request."""

    name = "Langevin"
    needs = replace(CachedHead.needs, additions=Additions.NONE)

    def __init__(self, options: Options) -> None:
        self.options = options
        self.epsilon, self.delta, self.noise_seed = options.epsilon, options.delta, options.noise_seed
        self._fit_steps, self._first = 0, True

    def prepare(self, run: Run) -> Training:
        if self.options.grad_clip is not None or self.options.declared:
            raise UnlearningError(
                "A LinearProbe's constants are enforced by its unit rows, and clipping could break the contraction. "
                "Leave out `grad_clip`, `smoothness`, `log_sobolev` and `renyi`."
            )
        if "sampling" in run.history.facts.state:
            raise UnlearningError("This lineage is another network's. Give the probe a new `dirpath`.")
        limits = [limit for limit in (run.trainer.max_steps, run.trainer.max_epochs) if limit not in (None, -1)]
        self._fit_steps = min(filter(None, limits), default=0)
        if not self._fit_steps:
            raise UnlearningError("Give the Trainer `max_steps` or `max_epochs`. Each step reads all the rows once.")
        if notes := run.history.facts.state.get("notes"):
            self.options.check_unchanged(notes["settings"])
        self._first = not notes
        return super().prepare(run)

    def irreplaceable(self, fitting: bool) -> Collection[str]:
        return ("iterate",)

    def check_head(self, outputs: int, rows: int) -> None:
        if self._first:
            chain, settings = self._start(outputs, rows)
            if (level := chain.noise_level(settings["temperature"])) > _LOUD:
                warnings.warn(
                    f"Training leaves noise of up to {level:.2g} in a logit, which may cost most of the accuracy. "
                    "Give a lower `temperature`, or let a request take more `steps`.",
                    stacklevel=2,
                )
            if self._fit_steps < 0.05 * (memory := 1 / (chain.lr * chain.strong_convexity)):
                warnings.warn(
                    f"The head gets {self._fit_steps} full-batch steps, and needs about {memory:,.0f} to converge. "
                    "Give the Trainer that many as `max_steps`.",
                    stacklevel=2,
                )

    def fit_head(self, task: Task) -> Release:
        if not task.notes:
            chain, settings = self._start(task.outputs, len(task.rows))
            zeros = head_objective(task.rows, task.outputs, chain.strong_convexity).zeros()
            return self._advance(task, zeros, chain, settings, chain.train_steps, trains=True)
        if len(task.added):
            raise UnlearningError(
                "No bound covers rows that join the chain late, or change on the way. Train them in a new `dirpath`."
            )
        chain = ConvexLangevin(**task.notes["chain"])
        return self._advance(task, _iterate(task), chain, task.notes["settings"], self._fit_steps)

    def check_request(self, notes: Mapping[str, Any], outputs: int, retained: int) -> None:
        self._request(notes, retained)

    def unlearn_head(self, task: Task) -> Release:
        chain, steps = self._request(task.notes, len(task.rows))
        return self._advance(task, _iterate(task), chain, task.notes["settings"], steps)

    def _start(self, outputs: int, rows: int) -> tuple[ConvexLangevin, dict[str, Any]]:
        """A new chain, at the given temperature or the least that forgets the expected rows in the given steps."""
        options, target = self.options, {"epsilon": self.epsilon, "delta": self.delta}
        try:
            expected = head_chain(
                outputs, rows, self._fit_steps, options.expected_forget, options.weight_decay, options.lr
            )
        except ValueError as error:
            raise UnlearningError(str(error)) from error
        least = expected.temperature(**target, steps=options.steps or 0)
        temperature = options.temperature or least * (1 + 1e-12)
        if options.steps is not None and temperature < least:
            needed = RenyiAccountant(expected).steps(**target, noise_scale=noise_scale_at(temperature, expected.lr))
            raise UnlearningError(
                f"At temperature={temperature:g}, steps={options.steps} cannot forget {options.expected_forget:,} rows "
                f"at epsilon={self.epsilon:g}. Use steps={needed}, or temperature={rounded_up(least)}."
            )
        settings = {"temperature": temperature, "lr": expected.lr, "weight_decay": expected.strong_convexity}
        return replace(expected, num_forgotten=0), settings | {"radius": options.radius}

    def _request(self, notes: Mapping[str, Any], retained: int) -> tuple[ConvexLangevin, int]:
        """The chain with all but that many rows counted as forgotten, and the least steps that it needs."""
        chain = ConvexLangevin(**notes["chain"])
        chain = replace(chain, num_forgotten=chain.num_samples - retained)
        noise_scale = noise_scale_at(notes["settings"]["temperature"], chain.lr)
        return chain, RenyiAccountant(chain).steps(epsilon=self.epsilon, delta=self.delta, noise_scale=noise_scale)

    def _advance(
        self,
        task: Task,
        weight: Tensor,
        chain: ConvexLangevin,
        settings: Mapping[str, Any],
        steps: int,
        *,
        trains: bool = False,
    ) -> Release:
        objective = head_objective(task.rows, task.outputs, chain.strong_convexity)
        noise_scale = noise_scale_at(settings["temperature"], chain.lr)
        for _ in range(steps):
            weight.sub_(objective.gradient(weight), alpha=chain.lr)
            task.noise.add_([weight], noise_scale)
            if settings["radius"] is not None:
                clip_([weight], settings["radius"])

        after = chain if trains else replace(chain, since=as_stretches([*chain.since, (steps, len(task.rows))]))
        run = {"bound": "convex_langevin", "steps": steps, "noise_scale": noise_scale, "loss": objective.loss_name}
        parameters = run | dict(settings) | asdict(chain) | {"since": [list(part) for part in chain.since]}
        return Release(
            weight,
            parameters,
            _REFERENCE,
            keep={"iterate": {"weight": weight}},  # the last one alone is covered, and only it is ever stored
            notes={"chain": asdict(after), "settings": dict(settings)},
            cost={"steps": steps, "training_steps": chain.train_steps},
        )


def _iterate(task: Task) -> Tensor:
    return task.load("iterate")["weight"].clone()
