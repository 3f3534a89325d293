"""DP-SGD, whose model needs no change to forget a few rows."""

import warnings
from dataclasses import replace
from typing import Unpack

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn.accounting.sampled import SampledGaussian, capacity
from lightning_unlearn.accounting.search import rounded_up
from lightning_unlearn.accounting.stretches import forgotten_in, head
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.methods.private.base import PrivateChain
from lightning_unlearn.methods.private.chain import Chain
from lightning_unlearn.methods.private.earlier import why_unsound
from lightning_unlearn.methods.private.steps import Sampling


class PrivateTraining(UnlearningCallback, PrivateChain):
    """Trains with the module's own optimizer on Poisson batches, with each row's gradient clipped and noise added.

    `unlearn` then certifies the model as it stands, until the forgotten rows together would exceed the budget.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        grad_clip: C, the norm that each row's gradient is clipped to. The noise grows in proportion.
        max_forget: The rows, over all requests, that the noise is calibrated for. Raising it costs accuracy.
        total_steps: The optimizer steps that the noise is calibrated for, if later fits will add to those of the first.
            Raising it adds noise to every step.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    needs = replace(PrivateChain.needs, reads_retained=False)

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        grad_clip: float = 1.0,
        max_forget: int = 1,
        total_steps: int | None = None,
        noise_seed: int | None = None,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**common)
        self.epsilon, self.delta = check_number("epsilon", epsilon), check_number("delta", delta, below=1)
        self.noise_seed = None if noise_seed is None else check_count("noise_seed", noise_seed, least=0)
        self.grad_clip = check_number("grad_clip", grad_clip)
        self.max_forget = check_count("max_forget", max_forget)
        self.total_steps = None if total_steps is None else check_count("total_steps", total_steps)

    def new_chain(self, rows: int, steps_per_epoch: int, steps: int) -> Chain:
        if self.max_forget >= rows:
            raise UnlearningError(f"`max_forget` is {self.max_forget:,}, but it must be below the {rows:,} rows.")
        rate, planned = 1 / steps_per_epoch, max(steps, self.total_steps or 0)
        run = SampledGaussian(rate, [(planned, self.max_forget)])
        sigma = run.noise_multiplier(epsilon=self.epsilon, delta=self.delta)
        return Chain(
            Sampling(rate, rate * rows, self.grad_clip, sigma), steps_per_epoch, steps, {"calibrated": planned}
        )

    def check_chain(self, chain: Chain, rows: int) -> None:
        if self.grad_clip != chain.sampling.grad_clip:
            raise UnlearningError(f"Training began with grad_clip={chain.sampling.grad_clip:g}, which stays fixed.")

    def foresee(self, run: Run, chain: Chain, end: int) -> None:
        largest = int(run.history.counts.max())
        if not chain.steps and largest > self.max_forget:
            rank_zero_warn(
                f"An id has {largest:,} rows, and the noise covers `max_forget={self.max_forget}` rows in all, so a "
                "request for it would be refused at this epsilon. Raise `max_forget` to the rows of all expected ids."
            )
        if end > chain.settings["calibrated"]:
            rows = self._capacity(chain, max(end + chain.idle, chain.owed))
            warnings.warn(
                f"The noise was calibrated for {chain.settings['calibrated']:,} steps, and this fit goes on to "
                f"{end:,}. Then epsilon={self.epsilon:g} may cover only {rows:,} rows in all. To "
                "plan for several fits, give the first one `total_steps`.",
                stacklevel=2,
            )

    def exposure(self, chain: Chain, retained: int) -> SampledGaussian:
        return SampledGaussian(
            chain.sampling.sample_rate, forgotten_in(head(chain.stretches, _charged(chain)), retained)
        )

    def check(self, run: Run) -> tuple[Chain, int]:
        chain, retained = self.stored_chain(run)
        reached = self.exposure(chain, retained).epsilon(
            delta=self.delta, noise_multiplier=chain.sampling.noise_multiplier
        )
        if reached > self.epsilon:
            raise UnlearningError(
                f"With this request, {chain.stretches[0][1] - retained:,} rows are forgotten. The {_charged(chain):,} "
                f"steps of training certify them at epsilon={rounded_up(reached)}, and the budget of "
                f"epsilon={self.epsilon:g} at delta={self.delta:g} covers {self._capacity(chain, _charged(chain)):,} "
                "rows. Ask again with the larger `epsilon`, or let `Retrain` take over."
            )
        self.check_latest(run, chain)
        if problem := why_unsound(run, chain):
            raise UnlearningError(
                "No bound covers this model: release 0.1 trained it with noise on its embedding's padding row, and the "
                f"module fails its test there. Let `Retrain` take over. The test found: {problem}"
            )
        return chain, retained

    def forget(self, run: Run, plan: tuple[Chain, int]) -> Outcome:
        chain, retained = plan
        self.restore(run, chain, None if self.in_hand(run, chain) else chain.snapshots[-1])
        parameters, reference = self.sampled_claim(run, chain, retained)
        sampling = chain.sampling
        noise_scale = sampling.noise_multiplier * sampling.grad_clip / sampling.normaliser
        parameters |= {"steps": _charged(chain), "noise_scale": noise_scale}
        return self.outcome(run, chain, parameters, reference, steps=0)

    def _capacity(self, chain: Chain, steps: int) -> int:
        budget = {"epsilon": self.epsilon, "delta": self.delta, "noise_multiplier": chain.sampling.noise_multiplier}
        return capacity(chain.sampling.sample_rate, steps, chain.stretches[0][1], **budget)


def _charged(chain: Chain) -> int:
    """A later fit may use up what an early stop left of the calibrated steps: the run is then one of that length."""
    calibrated: int = chain.settings["calibrated"]
    return min(chain.steps, calibrated) if chain.steps - chain.idle <= calibrated else chain.steps
