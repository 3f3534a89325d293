"""What the linear heads would cost.

Their work is unlike a network's, so arithmetic alone is a poor guide. Each kind of it counts at the speed that the
benchmarks show, and only the ratios of these speeds matter. The tests compare the result with them.
"""

from dataclasses import replace

from lightning_unlearn.accounting.accountant import RenyiAccountant
from lightning_unlearn.accounting.langevin import head_chain, noise_scale_at
from lightning_unlearn.accounting.workload import Plan, Workload

_HEAD_NOISE = 0.05  # the default of `Newton` and `DescentToDelete`
_DENSE_WEIGHTS = 8192  # up to which `Newton` keeps the whole Hessian
_SOLVE_PASSES = 110  # over the features, to fit a head anew
_BOOKKEEPING = 0.1  # seconds of any request
# Multiply-adds a second. A network's count as three for each parameter and row, though it uses most of them many times.
_NETWORK, _DENSE, _PASSES = 7.3e9, 4e10, 4.3e9


def _cost(work: Workload, *, dense: float = 0, passes: float = 0) -> float:
    seconds = _BOOKKEEPING + dense / _DENSE + passes * 2 * work.rows * _width(work) * work.classes / _PASSES
    return work.share(seconds * _NETWORK)


def _width(work: Workload) -> int:
    return (work.features or 0) + 1


def head_plans(work: Workload) -> list[Plan]:
    """One for each method on a probe."""
    width, classes = _width(work), work.classes

    def exact(method: str, multiply_adds: float) -> Plan:
        note = "It subtracts the rows from integer sums."
        return Plan(method, "probe", "exact", note, cost=_cost(work, dense=multiply_adds), epsilon=0.0)

    def solved(method: str, kind: str, passes: int, noise: float | None, note: str) -> Plan:
        note = f"{note} The passes over the features are an estimate."
        cost = _cost(work, passes=passes)
        return Plan(method, "probe", kind, note, noise, passes, cost, epsilon=work.epsilon, arguments=work.budget)

    newton_passes = 5 if width * classes <= _DENSE_WEIGHTS else 100
    removal = _SOLVE_PASSES // 2 if work.request_rows == 1 else _SOLVE_PASSES  # more rows spend its budget
    plans = [
        exact("Ridge", width**3 / 3 + width**2 * (classes + work.request_rows)),
        exact("NearestCentroid", width * (classes + work.request_rows)),
        exact("NaiveBayes", 2 * width * (classes + work.request_rows)),
        solved("Newton", "certified", newton_passes, _HEAD_NOISE, "Its stored curvature is a leftover."),
        solved("DescentToDelete", "certified", _SOLVE_PASSES, _HEAD_NOISE, "It has no leftovers."),
        solved(
            "CertifiedRemoval",
            "conditional",
            removal,
            None,
            "It retrains the head when its budget is spent.",
        ),
        _convex_langevin(work),
    ]
    if work.pretrained and not work.generates:
        return plans
    obstacle = "A linear head cannot generate." if work.generates else "It needs a frozen backbone: see --pretrained."
    return [replace(plan, cost=None, obstacle=obstacle) for plan in plans]


def _convex_langevin(work: Workload) -> Plan:
    first = chain = head_chain(work.classes, work.rows, work.head_steps, work.request_rows, None, None)
    temperature = first.temperature(**work.budget, steps=0) * (1 + 1e-12)
    noise_scale = noise_scale_at(temperature, first.lr)

    def request(retained: int) -> int:
        nonlocal chain
        chain = replace(chain, num_forgotten=work.rows - retained)
        steps = RenyiAccountant(chain).steps(**work.budget, noise_scale=noise_scale)
        chain = replace(chain, since=(*chain.since, (steps, retained)))
        return steps

    steps = work.mean_steps(request)
    at_once = RenyiAccountant(replace(first, num_forgotten=work.forgotten))
    level = first.noise_level(temperature)
    return Plan(
        "Langevin",
        "probe",
        "certified",
        f"Training takes {work.head_steps:,} passes, and leaves noise of up to {level:.2g} in a logit.",
        noise_scale,
        round(steps),
        cost=_cost(work, passes=steps),
        epsilon=work.epsilon,
        arguments=work.budget | {"expected_forget": work.request_rows},
        parameters={"temperature": temperature, "lr": first.lr, "weight_decay": first.strong_convexity},
        curve=lambda noise, steps: at_once.epsilon(delta=work.delta, noise_scale=noise, steps=steps),
    )
