"""Compare the methods for a training and its expected requests, before any training."""

import json
import math
import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, fields
from pathlib import Path

from lightning_unlearn.accounting.plans import compare, recommend
from lightning_unlearn.accounting.workload import LAYER_FEATURES, Plan, Workload
from lightning_unlearn.cli.plan_plot import plot
from lightning_unlearn.errors import UnlearningError, check_count, check_number

FORMAT_VERSION = 1
_SCHEDULE = ("noise_level", "steps", "noise_scale", "model_clip", "grad_clip", "lr", "weight_decay")
_REQUESTS = 10
_DEFAULT = " (default: %(default)s)"


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--epsilon", type=float, default=1.0, help="the target epsilon" + _DEFAULT)
    parser.add_argument("--delta", type=float, default=1e-5, help="the target delta" + _DEFAULT)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw epsilon against steps and noise, as .png or .svg"
    )

    group = parser.add_argument_group("The training")
    group.add_argument("--rows", type=count, default=50_000, help="the training rows" + _DEFAULT)
    group.add_argument("--parameters", type=count, default=1_000_000, help="the model's parameters" + _DEFAULT)
    group.add_argument("--epochs", type=count, default=10, help="of one training" + _DEFAULT)
    group.add_argument("--batch-size", type=count, default=256, help="rows in a step, over all ranks" + _DEFAULT)
    group.add_argument("--pretrained", action="store_true", help="you start from weights that never saw your rows")
    group.add_argument("--generates", action="store_true", help="the model generates, as a language model does")
    group.add_argument("--trained", action="store_true", help="the model has been trained already, unprepared")

    group = parser.add_argument_group("Its requests")
    group.add_argument("--rows-per-id", type=count, default=1, help="the rows of one id, such as a person" + _DEFAULT)
    group.add_argument("--requests", type=count, help=f"in all (default: a year's at their rate, or {_REQUESTS})")
    size = group.add_mutually_exclusive_group()
    size.add_argument("--request-ids", type=count, help="the ids that each names (default: 1)")
    size.add_argument("--request-rows", type=count, default=1, help="or its rows, which are rounded up to whole ids")
    group.add_argument("--requests-per-month", type=float, help="their rate, to get the cost of a month")
    group.add_argument("--wait-days", type=float, default=0.0, help="how long one may wait for others" + _DEFAULT)

    group = parser.add_argument_group("Shards and linear heads")
    group.add_argument("--shards", type=count, default=8, help="of SISA and MergedShards" + _DEFAULT)
    group.add_argument("--slices", type=count, default=4, help="the slices of a shard" + _DEFAULT)
    group.add_argument(
        "--features", type=count, help=f"the backbone's, which implies --pretrained (default: {LAYER_FEATURES})"
    )
    group.add_argument("--classes", type=count, default=10, help="the head's outputs" + _DEFAULT)
    group.add_argument("--head-steps", type=count, default=1000, help="Langevin's training of a head" + _DEFAULT)

    group = parser.add_argument_group("NoisyFinetune", "Whatever is left out is solved for.")
    group.add_argument("--steps", type=int, help="the number of noisy steps, T")
    group.add_argument("--noise-scale", type=float, help="one step's standard deviation, s")
    group.add_argument("--model-clip", type=float, help="the radius that the trained weights are clipped to")
    group.add_argument("--grad-clip", type=float, help="the radius that each gradient is clipped to")
    group.add_argument("--lr", type=float, help="the learning rate of the noisy steps")
    group.add_argument("--weight-decay", type=float, default=0.0, help="their weight decay" + _DEFAULT)
    group.add_argument(
        "--noise-level",
        type=float,
        default=0.01,
        help="the noise to aim for in the final weights; the callback takes it from the anchor" + _DEFAULT,
    )


def count(text: str) -> int:
    """A whole number, which may be written as 1,281,167 or 25.6e6."""
    number = float(text.replace(",", ""))
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def workload(arguments: Namespace) -> Workload:
    """The one that the options describe."""
    given = {field.name: getattr(arguments, field.name) for field in fields(Workload)}
    if arguments.request_ids is not None:
        given["request_rows"] = check_count("request_ids", arguments.request_ids) * arguments.rows_per_id
    if arguments.requests is None and (rate := arguments.requests_per_month) is not None:
        given["requests"] = math.ceil(12 * check_number("requests_per_month", rate, below=1e15))
    elif arguments.requests is None:
        given["requests"] = _REQUESTS
    return Workload(**given)


def run(arguments: Namespace) -> int:
    """Print the plans."""
    try:
        work = workload(arguments)
        plans = compare(work, {name: getattr(arguments, name) for name in _SCHEDULE})
    except ValueError as error:
        raise UnlearningError(str(error)) from error
    best, reason = recommend(plans)
    if arguments.plot:
        plot(work.as_served(), plans, arguments.plot)
    if arguments.json:
        methods = [{name: value for name, value in vars(plan).items() if name != "curve"} for plan in plans]
        choice = {"method": best.method, "model": best.model, "call": _call(best), "reason": reason}
        sizes = asdict(work) | {"request_ids": work.request_ids, "served_together": work.together}
        report = {"format_version": FORMAT_VERSION, **sizes, "methods": methods, "recommended": choice}
        print(json.dumps(report, indent=2))
    else:
        print(_text(work, plans), f"\nRecommended: {_call(best)}", _wrapped(reason, "  "), sep="\n")
        if not (work.pretrained or work.trained):
            gain = "MergedShards then applies" if work.generates else "a head on its LayerFeatures is far cheaper"
            print(f"Only if you have a pretrained backbone, pass --pretrained: {gain}.")
    return 0


def _text(work: Workload, plans: list[Plan]) -> str:
    table = [("method", "kind", "s", "T", "cost", "capacity", "a month")]
    notes: dict[str, list[str]] = {}
    for plan in plans:
        capacity = "-" if plan.kind == "empirical" else "any" if plan.capacity is None else f"{plan.capacity:,}"
        figures = (_cell(plan.noise_scale, ".4g"), _cell(plan.steps, ","), _cell(plan.cost, ".3g"))
        table.append((_label(plan), plan.kind, *figures, capacity, _cell(plan.monthly_cost, ".3g")))
        note = plan.note if plan.cost is not None else ""
        if plan.method == "NoisyFinetune":
            note += " It has " + ", ".join(f"{name}={value:.6g}" for name, value in plan.parameters.items()) + "."
        notes.setdefault(f"{note} {plan.obstacle or ''}".strip(), []).append(_label(plan))
    rate, line = work.requests_per_month, "{:<18}{:<12}{:>10}{:>12}{:>10}{:>10}"
    size = _some(work.request_rows, "row")
    size = f"{_some(work.request_ids, 'id')} ({size})" if work.rows_per_id > 1 else size
    heading = (
        f"{work.rows:,} rows, {work.parameters:,} parameters, {work.epochs:,} epochs in batches of "
        f"{work.batch_size:,}; {work.requests:,} requests of {size} at epsilon={work.epsilon:g}, delta={work.delta:g}"
    )
    legend = "s: one step's noise. T: steps. cost: of a request, in retrainings. capacity: rows it can ever forget."
    if rate is not None:
        line, legend = line + "{:>10}", legend + "\na month: the cost of a month's requests, in retrainings."
        heading += f"\n{rate:g} requests a month, which makes them last {work.requests / rate:.3g} months. "
        together = f"{work.together:,} are served at a time, and count as one request below."
        heading += together if work.together > 1 else "Each is served alone: see --wait-days."
    remarks = (_wrapped(f"{', '.join(names)}: {note}") for note, names in notes.items())
    return "\n".join([heading, "", *(line.format(*row) for row in table), "", legend, "", *remarks])


def _some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number > 1)}"


def _label(plan: Plan) -> str:
    return f"{plan.method} (probe)" if (plan.method, plan.model) == ("Langevin", "probe") else plan.method


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _call(plan: Plan) -> str:
    return f"{plan.method}({', '.join(f'{name}={value!r}' for name, value in plan.arguments.items())})"


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 110, initial_indent=indent, subsequent_indent="  ")
