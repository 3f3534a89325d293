"""From μ to (ε, δ) and back, for two runs that are no easier to tell apart than N(0, 1) and N(μ, 1).

δ(ε) = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ)
"""

import math
from functools import lru_cache

from scipy.special import erfcx, log_ndtr

from lightning_unlearn.accounting.search import boundary
from lightning_unlearn.errors import check_number

# Both are well above float64's error. `mu_for` takes ten times each, so that `epsilon_for` confirms its answer.
_RELATIVE_MARGIN = 1e-13
_CANCELLATION_MARGIN = 1e-14
_TINY, _HUGE = 1e-300, 1e300


def mu_for(epsilon: float, delta: float) -> float:
    """The largest μ that meets (ε, δ), rounded down.

    >>> round(mu_for(1.0, 1e-5), 6)
    0.268051
    """
    return _mu_for(check_number("epsilon", epsilon), check_number("delta", delta, below=1))


def epsilon_for(mu: float, delta: float) -> float:
    """The least ε that μ meets at δ, rounded up. It is infinite where float64 cannot hold it.

    >>> round(epsilon_for(0.268051, 1e-5), 5)
    1.0
    """
    log_delta = math.log(check_number("delta", delta, below=1))
    if mu == math.inf:
        return math.inf
    mu = check_number("mu", mu, allow_zero=True) * (1 + _RELATIVE_MARGIN)

    def meets(epsilon: float) -> bool:
        return _log_delta(mu, epsilon, _CANCELLATION_MARGIN) <= log_delta

    if mu == 0 or meets(0.0):
        return 0.0
    return boundary(meets, safe=_HUGE, unsafe=_TINY) if meets(_HUGE) else math.inf


@lru_cache(maxsize=256)
def _mu_for(epsilon: float, delta: float) -> float:
    def meets(mu: float) -> bool:
        return _log_delta(mu, epsilon, 10 * _CANCELLATION_MARGIN) <= math.log(delta)

    return boundary(meets, safe=_TINY, unsafe=_HUGE) * (1 - 10 * _RELATIVE_MARGIN)


def _log_delta(mu: float, epsilon: float, margin: float) -> float:
    """An upper bound on ln δ(ε). The factor e^ε cancels against the two normal densities, so nothing overflows."""
    upper, lower = mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu
    first_term = float(log_ndtr(upper))
    if first_term == -math.inf:
        return first_term
    ratio = float(erfcx(-lower / math.sqrt(2))) / float(erfcx(-upper / math.sqrt(2)))
    return first_term + math.log(1 - ratio + margin)
