"""Work out the noise and the steps that a budget needs, before any training."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from lightning_unlearn.accounting.bounds import gradient_clipping
from lightning_unlearn.accounting.schedule import calibrate
from lightning_unlearn.errors import UnlearningError, check_count

FORMAT_VERSION = 1
_SCHEDULE = ("noise_level", "steps", "noise_scale", "model_clip", "grad_clip", "lr", "weight_decay")


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--epsilon", type=float, default=1.0, help="the target epsilon (default: %(default)s)")
    parser.add_argument("--delta", type=float, default=1e-5, help="the target delta (default: %(default)s)")
    parser.add_argument("--parameters", type=int, help="the model's number of trained values")
    parser.add_argument("--json", action="store_true", help="print JSON")

    group = parser.add_argument_group("NoisyFinetune", "Whatever is left out is solved for.")
    group.add_argument("--steps", type=int, help="the number of noisy steps, T")
    group.add_argument("--noise-scale", type=float, help="one step's standard deviation, s")
    group.add_argument("--model-clip", type=float, help="the radius that the trained weights are clipped to")
    group.add_argument("--grad-clip", type=float, help="the radius that each gradient is clipped to")
    group.add_argument("--lr", type=float, help="the learning rate of the noisy steps")
    group.add_argument("--weight-decay", type=float, default=0.0, help="their weight decay (default: %(default)s)")
    group.add_argument(
        "--noise-level",
        type=float,
        default=0.01,
        help="the noise to aim for in the final weights; the callback takes it from the anchor (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    """Print the plan."""
    try:
        method = _noisy_finetune(arguments)
    except ValueError as error:
        raise UnlearningError(str(error)) from error
    if arguments.json:
        target = {"epsilon": arguments.epsilon, "delta": arguments.delta}
        print(json.dumps({"format_version": FORMAT_VERSION, **target, "methods": [method]}, indent=2))
        return 0
    print(f"{method['method']}: {method['kind']} at epsilon={arguments.epsilon:g}, delta={arguments.delta:g}")
    for name, value in method["parameters"].items():
        print(f"  {name:<14}{value:.6g}")
    print(method["note"])
    return 0


def _noisy_finetune(arguments: Namespace) -> dict[str, Any]:
    schedule = calibrate(arguments.epsilon, arguments.delta, **{name: getattr(arguments, name) for name in _SCHEDULE})
    note = f"It needs no preparation and saves no training. Each weight ends with noise of {schedule.noise_level:.3g}."
    if arguments.parameters is not None:
        surviving = schedule.mu / (2 * math.sqrt(check_count("parameters", arguments.parameters)))
        note += f" What survives of the old model is at most {surviving:.2g} of that noise."
    return {
        "method": "NoisyFinetune",
        "kind": gradient_clipping.KIND,
        "epsilon": gradient_clipping.epsilon(asdict(schedule), arguments.delta),
        "noise_scale": schedule.noise_scale,
        "steps": schedule.steps,
        "parameters": asdict(schedule),
        "note": note,
    }
