"""Langevin unlearning (Chien et al., 2024): training and unlearning are one chain of noisy steps."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn.accounting.langevin import SNAPSHOTS
from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.run import Outcome, Run
from lightning_unlearn.mechanisms.langevin_options import Options
from lightning_unlearn.methods.heads.langevin_convex import ConvexChain
from lightning_unlearn.methods.private.langevin_network import DeclaredChain, NetworkChain, SampledChain
from lightning_unlearn.modules.linear_probe import LinearProbe

_TRAITS = ("own_loop", "atomic_fit", "syncs_gradients", "reads_retained", "reads_weights")


class Langevin(UnlearningCallback):
    """Makes `fit` run θ ← Π(θ − η(∇f(θ) + λθ) + τ√(2η)·Z), and `unlearn` go on with it on the retained rows.

    On a `LinearProbe` the steps read all rows, and a request takes the least that reach ε. On any other module they
    read Poisson batches and clip each row, and a request goes back to the latest snapshot that is within budget.

    Args:
        epsilon: With `delta`, the guarantee for all forgotten rows together.
        temperature: τ. By default the least at which `expected_forget` rows take `steps` steps.
        lr: η. By default 1/L on a probe, and 0.5 on a network.
        weight_decay: λ. By default 1e-3 on a probe, and 0 on a network.
        radius: Of the ball about the origin that Π projects onto. By default there is none.
        grad_clip: On a network, the norm that each row's gradient is clipped to. By default 1.
        expected_forget: The rows of a typical request.
        steps: On a probe, the steps that such a request may take. By default none.
        snapshots: On a network, how many copies of the trained parameters to keep along the way.
        smoothness: L. Declaring it with the next two, for a network, gives full batches and the paper's rate. The
            certificate is then `conditional`.
        log_sobolev: C, the log-Sobolev constant of the chain's laws.
        renyi: At a request's start, the Rényi divergence of order α from the new stationary law is at most α·this.
        noise_seed: For tests. It is listed on the certificate.
    """

    prepared = True
    accepts_new_rows = False

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        temperature: float | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        radius: float | None = None,
        grad_clip: float | None = None,
        expected_forget: int = 1,
        steps: int | None = None,
        snapshots: int = SNAPSHOTS,
        smoothness: float | None = None,
        log_sobolev: float | None = None,
        renyi: float | None = None,
        noise_seed: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        ids: IdSource = None,
        purge_checkpoints: bool = False,
    ) -> None:
        super().__init__(dirpath=dirpath, ids=ids, purge_checkpoints=purge_checkpoints)
        self.options = Options(
            epsilon=epsilon,
            delta=delta,
            temperature=temperature,
            lr=lr,
            weight_decay=weight_decay,
            radius=radius,
            grad_clip=grad_clip,
            expected_forget=expected_forget,
            steps=steps,
            snapshots=snapshots,
            smoothness=smoothness,
            log_sobolev=log_sobolev,
            renyi=renyi,
            noise_seed=noise_seed,
        )
        self._chain: Method = SampledChain(self.options)

    def bind(self, model: LightningModule) -> None:
        on_network = DeclaredChain if self.options.declared else SampledChain
        self._chain = (ConvexChain if isinstance(model, LinearProbe) else on_network)(self.options)
        for trait in _TRAITS:
            setattr(self, trait, getattr(self._chain, trait))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._fitting and isinstance(self._chain, NetworkChain):
            self._chain.take_over(pl_module, self._fitting.stack)

    def check_fit(self, run: Run) -> None:
        self._chain.check_fit(run)

    def train_loader(self, run: Run) -> Iterable[Any] | None:
        return self._chain.train_loader(run)

    def begin_fit(self, run: Run) -> None:
        self._chain.begin_fit(run)

    def train(self, run: Run) -> None:
        self._chain.train(run)

    def end_fit(self, run: Run) -> None:
        self._chain.end_fit(run)

    def untouched(self, model: LightningModule) -> Collection[str]:
        return self._chain.untouched(model)

    def check(self, run: Run) -> Any:
        return self._chain.check(run)

    def forget(self, run: Run, plan: Any) -> Outcome:
        return self._chain.forget(run, plan)

    def tidy(self, run: Run) -> None:
        self._chain.tidy(run)
