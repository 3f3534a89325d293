"""Noisy fine-tuning with gradient clipping (Koloskova et al., 2025), for any model."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Unpack

from lightning_unlearn.accounting.schedule import Schedule, calibrate
from lightning_unlearn.engine.habits import trainable_as_in_fit
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.mechanisms.noise import describe_generator
from lightning_unlearn.methods.anchored.anchors import Anchor, noise_level
from lightning_unlearn.methods.anchored.base import AnchoredMethod, Start
from lightning_unlearn.methods.anchored.kept_noise import KeptNoise
from lightning_unlearn.methods.anchored.noisy_descent import check_resolution
from lightning_unlearn.methods.anchored.noisy_steps import take_noisy_steps
from lightning_unlearn.methods.anchored.progress import Progress
from lightning_unlearn.methods.anchored.training import train


class NoisyFinetune(AnchoredMethod):
    """Certifies a model that was trained with no preparation. It saves no training against `Retrain`.

    With θ measured from the anchor, it clips θ to `model_clip`, takes T steps of
    θ ← θ − η (clip(g, C_g) + λθ) + sZ on retained rows, and then recovers by ordinary training on them.
    Whatever is left at `None` is solved for.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        steps: T, the number of noisy optimizer steps. Each reads one batch, and spreads the budget thinner.
        noise_scale: s, the standard deviation of one step's noise in each weight. Raising it allows larger clips, and
            leaves more for the recovery to repair.
        model_clip: C₀, the norm that the trained weights' distance from the anchor is clipped to. Raising it keeps more
            of the old model, and needs more noise.
        grad_clip: C_g, the norm that each step's gradient is clipped to. Raising it needs more noise.
        lr: η, the learning rate of the noisy steps. Raising it needs more noise.
        weight_decay: λ. Each step moves the weights a share ηλ of the way to the anchor, which lets the old model fade.
        anchor: A point that never saw the data: "initial", "fresh", "zero", or a factory, module or state dict.
            "auto" is where the first `fit` started if that is known to be clean, and else the model's own
            initialisation.
        public: Glob patterns, or "frozen", for the tensors that never saw the data. They are left alone.
        recovery_epochs: Epochs of ordinary training after the noisy steps, which take most of a request's time. By
            default the Trainer's own budget.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        steps: int | None = None,
        noise_scale: float | None = None,
        model_clip: float | None = None,
        grad_clip: float | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        anchor: Anchor = "auto",
        public: str | Iterable[str] = (),
        recovery_epochs: int | None = None,
        noise_seed: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(anchor=anchor, public=public, **common)
        self.epsilon, self.delta = check_number("epsilon", epsilon), check_number("delta", delta, below=1)
        self.recovery_epochs = recovery_epochs
        self.noise_seed = noise_seed
        for name, count in (("recovery_epochs", recovery_epochs), ("noise_seed", noise_seed)):
            if count is not None:
                check_count(name, count, least=0)
        self._calibrate = partial(
            calibrate,
            self.epsilon,
            self.delta,
            steps=steps,
            noise_scale=noise_scale,
            model_clip=model_clip,
            grad_clip=grad_clip,
            lr=lr,
            weight_decay=weight_decay,
        )
        with suppress(UnlearningError):  # a bad value fails here, and an unreachable ε when it is asked for
            self._calibrate(noise_level=1.0)

    def check_trainer(self, run: Run) -> None:
        if self.recovery_epochs is None:
            self.require_budget(run, ", or set `recovery_epochs`")

    def check_start(self, start: Start) -> Schedule:
        anchor = [start.values[name] for name in start.coverage.parameters]
        schedule = self._calibrate(noise_level=noise_level(anchor))
        check_resolution(anchor, **asdict(schedule))
        return schedule

    def check(self, run: Run) -> tuple[Start, Schedule]:
        self.check_trainer(run)
        start = self.find_start(run)
        return start, self.check_start(start)

    def forget(self, run: Run, plan: tuple[Start, Schedule]) -> Outcome:
        start, schedule = plan
        progress = self.progress_of(run, start, self._settings(run, start))
        if progress.start is not start:  # an earlier attempt's draw of a random anchor
            start, schedule = progress.start, self.check_start(progress.start)
        public, epochs = start.coverage.public, self.recovery_epochs
        with trainable_as_in_fit(run, start.coverage.parameters):
            non_finite = self._add_noise(run, progress, schedule)
            recovery_steps = 0 if epochs == 0 else train(run, public, epochs, progress)
        size = sum(start.values[name].numel() for name in start.coverage.parameters)
        return Outcome(
            parameters={
                "bound": "gradient_clipping",
                **asdict(schedule),
                "anchor": start.kind,
                "generator": describe_generator(run.device),
                "surviving_signal": schedule.mu / (2 * math.sqrt(size)),  # of the old model, against the noise
            },
            reference=(
                f"The same clipping toward {start.description}, noisy steps and recovery, started from a model that "
                "was trained on the retained rows alone."
            ),
            epsilon=self.epsilon,
            delta=self.delta,
            leftovers=self.leftovers_of(run, start),
            cost={
                "training_steps": schedule.steps + recovery_steps,
                "seconds": progress.earlier_seconds,
                # Nested, so that it reaches the ledger and no logger: it is computed from the noisy iterates.
                "notes": {"non_finite_gradients": non_finite},
            },
        )

    def _settings(self, run: Run, start: Start) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in ("epsilon", "delta", "recovery_epochs", "noise_seed")}
        arguments |= self._calibrate.keywords
        old = [run.before.each[name] for name in start.coverage.parameters]
        return {f"`{name}`": value for name, value in arguments.items()} | {"the old model": old}

    def _add_noise(self, run: Run, progress: Progress, schedule: Schedule) -> int:
        kept = KeptNoise(progress)
        # Every attempt has a key of its own. With a seed, so has every step at which one can begin.
        key = run.noise_key(self.noise_seed, *(("resumed", kept.steps) if kept.steps else ()))
        if kept.finished:
            return kept.restore_result()
        with progress.generators.forked():  # how many draws these steps make may depend on the iterates
            non_finite = take_noisy_steps(run, progress.start, schedule, key, kept)
        kept.keep_result(non_finite)
        return non_finite
