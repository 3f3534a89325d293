"""A training with the requests that it expects, and one method's figures for it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

from lightning_unlearn.accounting.gaussian import mu_for
from lightning_unlearn.accounting.sampled import epoch_steps
from lightning_unlearn.errors import check_count, check_number

LAYER_FEATURES = 4096  # the most that `LayerFeatures` gives by default
MONTH = 30  # days
_SIMULATED = 12  # requests; later ones are taken to cost as much as the last half of these
_COUNTS = "rows parameters epochs batch_size requests rows_per_id request_rows shards slices classes head_steps"


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A training, its budget and the requests that it expects.

    Attributes:
        request_rows: Rounded up to whole ids, since a request removes all rows of each.
        features: Those of a frozen backbone. Either of this and `pretrained` implies the other.
        generates: The model must generate, as a language model does.
        requests_per_month: Their rate, if it is known.
        wait_days: How long a request may wait for others, to be served with them.
    """

    epsilon: float
    delta: float
    rows: int
    parameters: int
    epochs: int
    batch_size: int
    requests: int
    request_rows: int
    shards: int
    slices: int
    features: int | None
    classes: int
    head_steps: int
    trained: bool
    rows_per_id: int = 1
    pretrained: bool = False
    generates: bool = False
    requests_per_month: float | None = None
    wait_days: float = 0.0

    def __post_init__(self) -> None:
        mu_for(self.epsilon, self.delta)
        for name in [*_COUNTS.split(), *([] if self.features is None else ["features"])]:
            if check_count(name, value := getattr(self, name)) > 10**15:
                raise ValueError(f"`{name}` must be at most 1e15, but got {value}.")
        if self.requests_per_month is not None:
            check_number("requests_per_month", self.requests_per_month, below=1e15)
        if check_number("wait_days", self.wait_days, allow_zero=True, below=1e15) and not self.requests_per_month:
            raise ValueError("`wait_days` needs `requests_per_month`, which says how many requests come meanwhile.")
        object.__setattr__(self, "request_rows", self.request_ids * self.rows_per_id)
        object.__setattr__(self, "features", self.features or (LAYER_FEATURES if self.pretrained else None))
        object.__setattr__(self, "pretrained", self.features is not None)
        if self.forgotten >= self.rows:
            raise ValueError(f"The requests would forget {self.forgotten:,} of {self.rows:,} rows, and leave none.")

    @property
    def budget(self) -> dict[str, float]:
        """As a callback's arguments."""
        return {"epsilon": self.epsilon, "delta": self.delta}

    @property
    def request_ids(self) -> int:
        """How many a request names."""
        return -(-self.request_rows // self.rows_per_id)

    @property
    def together(self) -> int:
        """The requests that one run serves: the first, and those that come while it waits."""
        return min(1 + math.floor((self.requests_per_month or 0) * self.wait_days / MONTH), self.requests)

    def as_served(self) -> Self:
        """The same, with the requests of one run as one request. The last run counts as full, if rows are left."""
        size, rate = self.together * self.request_rows, self.requests_per_month
        runs = min(-(-self.requests // self.together), (self.rows - 1) // size)
        return replace(
            self, requests=runs, request_rows=size, requests_per_month=rate and rate / self.together, wait_days=0.0
        )

    @property
    def forgotten(self) -> int:
        """Rows, over all the requests."""
        return self.requests * self.request_rows

    @property
    def sample_rate(self) -> float:
        """q."""
        return 1 / epoch_steps(self.rows, self.batch_size)

    @property
    def steps(self) -> int:
        """Of one training."""
        return self.epochs * epoch_steps(self.rows, self.batch_size)

    def share(self, multiply_adds: float) -> float:
        """Of one retraining."""
        return multiply_adds / (3 * self.parameters * self.rows * self.epochs)

    def mean_steps(self, request: Callable[[int], int]) -> float:
        """The average over the requests. `request` takes the rows that stay, and is called in order."""
        steps = [request(self.rows - (n + 1) * self.request_rows) for n in range(min(self.requests, _SIMULATED))]
        return (sum(steps) + (self.requests - len(steps)) * fmean(steps[len(steps) // 2 :])) / self.requests


@dataclass(frozen=True)
class Plan:
    """One method's figures. `None` stands for one that it does not have, or that the workload does not settle.

    Attributes:
        model: `any` or `probe`.
        noise_scale: s, the standard deviation of one step's noise in each value.
        steps: T, the noisy steps or passes of a request; for `PrivateTraining`, of the training.
        capacity: The most rows that it can ever forget, or `None` for any number.
        arguments: For the callback, to get these figures.
        obstacle: Why it is not recommended for this workload, whatever it costs.
        curve: ε at a noise scale and a number of steps.
        monthly_cost: In retrainings, at the workload's rate of requests.
    """

    method: str
    model: str
    kind: str
    note: str
    noise_scale: float | None = None
    steps: int | None = None
    cost: float | None = None
    capacity: int | None = None
    epsilon: float | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    obstacle: str | None = None
    curve: Callable[[float, int], float] | None = None
    monthly_cost: float | None = None
