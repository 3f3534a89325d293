"""Langevin unlearning (Chien et al., 2024): training and unlearning are one chain of noisy steps.

It stands above the families because its chain on a probe is a head, and its chains on a network are private steps.
"""

from typing import Unpack

from lightning.pytorch import LightningModule

from lightning_unlearn.accounting.langevin import SNAPSHOTS
from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.method import Common
from lightning_unlearn.engine.old_hooks import OldRequestHooks
from lightning_unlearn.mechanisms.langevin_options import Options
from lightning_unlearn.methods.heads.langevin_convex import ConvexChain
from lightning_unlearn.methods.private.langevin_network import DeclaredChain, SampledChain
from lightning_unlearn.modules.linear_probe import LinearProbe


class Langevin(UnlearningCallback, OldRequestHooks):
    """Makes `fit` run θ ← Π(θ − η(∇f(θ) + λθ) + τ√(2η)·Z), and `unlearn` go on with it on the retained rows.

    On a `LinearProbe` the steps read all rows, and a request takes the least that reach ε. On any other module they
    read Poisson batches and clip each row, and a request goes back to the latest snapshot that is within budget.

    Args:
        epsilon: How far the model may be told from one that never saw the rows. Raising it weakens the guarantee,
            and needs less noise.
        delta: The chance that `epsilon` fails to hold. Keep it well below one over the number of rows.
        temperature: τ. A step adds noise of standard deviation τ√(2η) to each weight. Raising it makes requests
            cheaper, and costs accuracy. By default the least at which `expected_forget` rows take `steps` steps.
        lr: η, the learning rate. By default 1/L on a probe, where L is its loss's smoothness, and 0.5 on a network.
        weight_decay: λ, the penalty λ‖θ‖²/2. On a probe, raising it makes requests cheaper, and costs accuracy. By
            default 1e-3 on a probe, and 0 on a network.
        radius: The norm that all weights together are held within. By default there is no limit.
        grad_clip: On a network, the norm that each row's gradient is clipped to. By default 1. Raising it needs more
            noise.
        expected_forget: The rows of a typical request. Raising it raises the default temperature.
        steps: On a probe, the passes over the features that such a request may take. Raising it lowers the default
            temperature. By default none.
        snapshots: On a network, how many copies of the trained parameters to keep along the way. Raising it shortens
            a replay, and takes disk space.
        smoothness: L, a bound on the loss's curvature. Declaring it with the next two, for a network, gives full
            batches and the paper's rate. The certificate is then `conditional`. Raising any of them lengthens requests.
        log_sobolev: C, the log-Sobolev constant of the chain's laws.
        renyi: At a request's start, the Rényi divergence of order α from the new stationary law is at most α·this.
        noise_seed: For tests. Whoever knows it can remove the noise, so the certificate lists it as an assumption.
    """

    needs = SampledChain.needs  # until the model is known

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
        **common: Unpack[Common],
    ) -> None:
        super().__init__(**common)
        self.noise_seed = noise_seed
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

    def algorithm(self, model: LightningModule) -> Algorithm:
        if isinstance(model, LinearProbe):
            return ConvexChain(self.options)
        return (DeclaredChain if self.options.declared else SampledChain)(self.options)
