"""Langevin unlearning for any network: θ ← Π(θ − η(ḡ + λθ) + sZ), where ḡ averages the rows' clipped gradients.

That is DP-SGD with a plain optimizer, at the noise multiplier σ = s·normaliser/(ηC).
"""

from contextlib import suppress
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn.accounting.langevin import (
    NETWORK_CLIP,
    NETWORK_LR,
    DecayingRenyi,
    noise_scale_at,
    temperature_at,
)
from lightning_unlearn.accounting.sampled import SampledGaussian, snapshot_steps
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.langevin_options import Options
from lightning_unlearn.methods.private.chain import Chain, Snapshot
from lightning_unlearn.methods.private.descent import DescentChain
from lightning_unlearn.methods.private.earlier import why_unsound
from lightning_unlearn.methods.private.steps import Sampling

_MOST_TRAININGS = 1000  # that a request under declared constants may cost


class NetworkChain(DescentChain):
    """What the two chains on a network share."""

    name = "Langevin"

    def __init__(self, options: Options) -> None:
        self.epsilon, self.delta, self.noise_seed = options.epsilon, options.delta, options.noise_seed
        self.options = options

    def settings(self) -> dict[str, Any]:
        """The options that a new chain fixes, with their defaults."""
        options = self.options
        if options.steps is not None:
            raise UnlearningError(
                "`steps` sets the temperature of a LinearProbe. On a network a request takes as many as it needs: "
                "leave it out, and give `expected_forget` or `temperature`."
            )
        settings = {"lr": options.lr or NETWORK_LR, "weight_decay": options.weight_decay or 0.0}
        return settings | {"radius": options.radius, "grad_clip": options.grad_clip or NETWORK_CLIP} | options.declared

    def check_chain(self, chain: Chain, rows: int) -> None:
        self.options.check_unchanged(chain.settings)
        if bool(self.options.declared) != ("renyi" in chain.settings):
            raise UnlearningError("This chain was trained with declared constants. Give `Langevin` the same.")


class SampledChain(NetworkChain):
    """Poisson batches. A request goes back to the latest snapshot within budget, and takes the rest again."""

    def new_chain(self, rows: int, steps_per_epoch: int, steps: int) -> Chain:
        settings, rate, temperature = self.settings(), 1 / steps_per_epoch, self.options.temperature
        if temperature is None:  # the least at which the expected rows need no step
            if self.options.expected_forget >= rows:
                raise UnlearningError(f"`expected_forget` must be below the {rows:,} rows.")
            run = SampledGaussian(rate, [(steps, self.options.expected_forget)])
            sigma = run.noise_multiplier(epsilon=self.epsilon, delta=self.delta)
            sampling = Sampling(rate, rate * rows, settings["grad_clip"], sigma)
            temperature = temperature_at(
                settings["lr"] * sigma * sampling.grad_clip / sampling.normaliser, settings["lr"]
            )
        else:
            sampling = _sampling(rate, rows, settings | {"temperature": temperature})
        settings |= {"temperature": temperature, "snapshots": self.options.snapshots}
        return Chain(sampling, steps_per_epoch, steps, settings)

    def marked(self, chain: Chain, step: int) -> bool:
        within = (step - 1) % chain.planned_steps + 1  # later fits repeat the spacing of the first
        return within in snapshot_steps(chain.planned_steps, chain.settings["snapshots"])

    def check(self, run: Run) -> tuple[Chain, int, Snapshot | None]:
        chain, retained = self.stored_chain(run)
        if "renyi" in chain.settings:
            self.check_chain(chain, retained)
        places: dict[int, Snapshot | None] = {snapshot.step: snapshot for snapshot in chain.snapshots}
        if self.in_hand(run, chain):
            places[chain.steps] = None
        # From counts of rows alone: a choice that looked at the batches or the weights would itself leak.
        step = self.exposure(chain, retained).latest(
            sorted(places), epsilon=self.epsilon, delta=self.delta, noise_multiplier=chain.sampling.noise_multiplier
        )
        if step and why_unsound(run, chain):  # the start's padding rows have no noise
            step = 0
        if step < chain.steps:
            self.check_replay(run)
        return chain, retained, places[step]

    def forget(self, run: Run, plan: tuple[Chain, int, Snapshot | None]) -> Outcome:
        chain, retained, snapshot = plan
        total, kept = chain.steps, self._go_back(run, chain, snapshot)
        chain.move_to(kept, retained)
        self.replay(run, chain, retained, total - kept)
        parameters, reference = self.sampled_claim(run, chain, retained)
        parameters |= _as_run(chain) | {"steps": total - kept, "train_steps": total}
        return self.outcome(run, chain, parameters, reference, total - kept)

    def _go_back(self, run: Run, chain: Chain, snapshot: Snapshot | None) -> int:
        """Restore that snapshot or, if it is damaged, the latest sound one before it, and return its step."""
        step = snapshot.step if snapshot else chain.steps
        try:
            self.restore(run, chain, snapshot)
        except UnlearningError as damage:
            for other in reversed([other for other in chain.snapshots if other.step < step]):
                with suppress(UnlearningError):
                    self.restore(run, chain, other)
                    break
            else:
                raise
            self.check_replay(run)
            rank_zero_warn(f"{damage} This request goes back to step {other.step:,} instead.")
            return other.step
        return step


class DeclaredChain(NetworkChain):
    """Full batches. A request goes on for as many steps as the rate of Chien et al. asks, given the constants."""

    full_batch = True

    def new_chain(self, rows: int, steps_per_epoch: int, steps: int) -> Chain:
        settings = self.settings() | {"temperature": self.options.temperature}
        chain = Chain(_sampling(1.0, rows, settings), 1, steps, settings)
        self._request_steps(chain)
        return chain

    def check_chain(self, chain: Chain, rows: int) -> None:
        super().check_chain(chain, rows)
        chain.sampling = _sampling(1.0, rows, chain.settings)  # the mean is over the rows that are left

    def check(self, run: Run) -> tuple[Chain, int, int]:
        chain, retained = self.stored_chain(run)
        self.check_replay(run)
        self.check_chain(chain, len(run.counted))
        self.check_latest(run, chain)
        return chain, retained, self._request_steps(chain)

    def forget(self, run: Run, plan: tuple[Chain, int, int]) -> Outcome:
        chain, retained, steps = plan
        self.restore(run, chain, None if self.in_hand(run, chain) else chain.snapshots[-1])
        self.replay(run, chain, retained, steps)
        settings = chain.settings
        run.assumptions += [
            f"The drift, with its clipping and weight decay, is the gradient of a {settings['smoothness']:g}-smooth "
            f"loss, and the chain's laws have a log-Sobolev constant of at most {settings['log_sobolev']:g}.",
            "When this request began, the chain's law and its stationary law on the retained rows were within a Rényi "
            f"divergence of {settings['renyi']:g}·α at every order α, in both directions.",
        ]
        parameters = {"bound": "declared_langevin", **_as_run(chain), "steps": steps}
        reference = "The same chain on the retained rows alone, run until it is stationary."
        return self.outcome(run, chain, parameters, reference, steps)

    def _request_steps(self, chain: Chain) -> int:
        names = ("lr", "temperature", "smoothness", "log_sobolev", "renyi")
        bound = DecayingRenyi.non_convex(**{name: chain.settings[name] for name in names})
        steps = bound.steps(epsilon=self.epsilon, delta=self.delta)
        if steps > _MOST_TRAININGS * chain.planned_steps:
            raise UnlearningError(
                f"With these constants a request takes {steps:,} steps, and training takes {chain.planned_steps:,}. "
                "Raise the temperature, or declare no constants and let the chain go back to a snapshot."
            )
        return steps


def _sampling(rate: float, rows: int, settings: dict[str, Any]) -> Sampling:
    lr, clip = settings["lr"], settings["grad_clip"]
    return Sampling(rate, rate * rows, clip, noise_scale_at(settings["temperature"], lr) * rate * rows / (lr * clip))


def _as_run(chain: Chain) -> dict[str, Any]:
    settings = {name: value for name, value in chain.settings.items() if name != "snapshots"}
    return settings | {"noise_scale": noise_scale_at(settings["temperature"], settings["lr"])}
