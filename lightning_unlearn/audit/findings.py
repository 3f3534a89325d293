"""What an audit measured, as plain values."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from lightning_unlearn.audit.attacks import Floats
from lightning_unlearn.records.certificate import Certificate

FALSE_ALARMS = 0.05
NoiseFinding = Literal["enough", "too little", "secret", "missing", "not needed", "untested"]


@dataclass(frozen=True)
class Attack:
    """Estimates of how well scores tell the forgotten rows from unseen ones.

    Attributes:
        auc: The area under the ROC curve. 0.5 is guessing.
        found: The share of forgotten rows above a threshold that flags at most 5% of the unseen ones.
    """

    auc: float
    found: float
    forgotten: list[float] = field(repr=False)
    unseen: list[float] = field(repr=False)

    @classmethod
    def of(cls, scores: Floats) -> "Attack":
        """From the scores of the forgotten rows, followed by those of as many unseen ones."""
        forgotten, unseen = np.sort(scores.reshape(2, -1))  # sorted, so that no score can be traced to its row
        auc = float(roc_auc_score(np.arange(len(scores)) < len(forgotten), scores))
        threshold = unseen[::-1][int(FALSE_ALARMS * len(unseen))]
        return cls(auc, float(np.mean(forgotten > threshold)), forgotten.tolist(), unseen.tolist())

    def roc(self) -> tuple[Floats, Floats]:
        """The false and true positive rates at every threshold."""
        alarms, hits, _ = roc_curve([1] * len(self.forgotten) + [0] * len(self.unseen), self.forgotten + self.unseen)
        return alarms, hits


@dataclass(frozen=True)
class Measured:
    """One model. `seconds` is its fit's or request's. `attacks` has `loss` and, with shadows, `likelihood_ratio`."""

    retained_accuracy: float
    forgotten_accuracy: float
    test_accuracy: float
    seconds: float
    attacks: dict[str, Attack]


@dataclass(frozen=True)
class Comparison:
    """Three models, and what the first two give away together.

    Attributes:
        models: `original`, `unlearned` and `retrained`.
        differencing: The same attacks, on the fall in each row's score from the original to the unlearned model.
        withdrawal_auc: How well that fall tells the forgotten rows from retained ones, and so shows who asked.
    """

    models: dict[str, Measured]
    differencing: dict[str, Attack]
    withdrawal_auc: float


@dataclass(frozen=True)
class Score:
    """How one attack did in a game, and the lower bound on ε that follows."""

    guesses: int
    correct: int
    bound: float
    false_positives: int | None = None
    false_negatives: int | None = None


@dataclass(frozen=True)
class Game:
    """One test of a claim.

    Attributes:
        epsilon: With `delta`, what was claimed for the game's own requests. `None` if nothing was.
        alpha: The most often that this game refutes a true claim.
        attack: Against the released model.
        control: Against a model that forgot nothing.
        plain_control: The control was trained without the method, whose own training hid the canaries.
        together: Against the models from before and after. No certificate covers that.
        other_try: A narrow refutation is played again with new coins. `attack` is then the weaker try.
        sets: In the matching game, how many sets of rows a guess chooses from.
    """

    epsilon: float | None
    delta: float
    alpha: float
    attack: Score
    control: Score
    plain_control: bool = False
    together: Score | None = None
    other_try: Score | None = None
    sets: int | None = None

    @property
    def refutes(self) -> bool:
        """Whether the bound is above the claim."""
        return self.epsilon is not None and self.attack.bound > self.epsilon

    @property
    def has_power(self) -> bool:
        """Whether the same claim would have been refuted for the control."""
        return self.control.bound > (self.epsilon or 0)


@dataclass(frozen=True)
class Spread:
    """The standard deviation of the noise in released weights.

    Attributes:
        stated: The least that the certificate allows.
        measured: An estimate, from that many `weights` of two releases.
        at_most: An upper bound, which is too low with probability at most `alpha`.
        single_step: The two releases were from trainings of one step.
    """

    stated: float
    measured: float
    at_most: float
    weights: int
    alpha: float
    single_step: bool = False

    @property
    def too_little(self) -> bool:
        """Whether the stated noise cannot have been there."""
        return self.at_most < self.stated


@dataclass(frozen=True)
class Noise:
    """How far apart two releases are that had the same rows and seeds.

    Attributes:
        finding: With a `spread`, there is `enough` or `too little`. Otherwise the noise is `secret` if the two differ
            as they should, `missing` if not, `not needed` by a procedure whose result ignores the forgotten rows, or
            `untested` if the training did not repeat either.
        distance: The root mean square difference of their weights.
        other_distance: The same, to a release that had those seeds and forgot other rows.
        spread: In place of that, where the certificate states the noise in the released weights.
    """

    finding: NoiseFinding
    distance: float
    other_distance: float | None = None
    spread: Spread | None = None

    @property
    def refutes(self) -> bool:
        """Whether the releases contradict their certificate."""
        return self.finding == "too little"

    @property
    def in_doubt(self) -> bool:
        """Whether the claim cannot pass, even if nothing refutes it."""
        return self.finding in ("missing", "untested")


@dataclass(frozen=True)
class Findings:
    """All that one audit measured, and the verdict that follows.

    Attributes:
        alpha: The most often that the verdict refutes a true claim.
        settings: The numbers of rows, canaries, shadows and runs, the reference and the seed.
        certificate: That of the comparison's request, or `None` for a `Claimed` function.
        comparison: Estimates, which the verdict does not rest on.
        games: `one_run`, and `matching` and `many_runs` if they were played.
        noise: The test of the noise, or `None` if the claim rests on none or `one_run` has refuted it.
    """

    title: str
    method: str
    created: str
    alpha: float
    settings: dict[str, Any]
    certificate: Certificate | None
    comparison: Comparison
    games: dict[str, Game]
    noise: Noise | None = None

    @property
    def verdict(self) -> str:
        """`refuted`, `not refuted`, `inconclusive` for a missed control or noise in doubt, or `no claim`."""
        games = self.games.values()
        if any(game.refutes for game in games) or (self.noise and self.noise.refutes):
            return "refuted"
        if self.epsilon is None:
            return "no claim"
        if self.noise and self.noise.in_doubt:
            return "inconclusive"
        return "not refuted" if any(game.has_power for game in games) else "inconclusive"

    @property
    def epsilon(self) -> float | None:
        """The ε that was claimed for forgetting the canaries."""
        return self._deciding.epsilon

    @property
    def lower_bound(self) -> float:
        """With confidence 1 − α, the true ε is at least this."""
        return self._deciding.attack.bound

    @property
    def _deciding(self) -> Game:
        return max(self.games.values(), key=lambda game: (game.refutes, game.attack.bound))
