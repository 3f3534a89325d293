"""What a shipped method states beside its bound: settings that ε does not depend on, leftovers and assumptions."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.accounting.claim import require
from lightning_unlearn.records.fields import COUNT, DIGEST, NUMBER, TEXT, Rule, check_rules, or_null
from lightning_unlearn.records.statement import Statement


def _one_of(*values: object) -> Rule:
    return " or ".join(map(repr, values)), lambda given: any(given == v and type(given) is type(v) for v in values)


def _are_class_weights(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return bool(value == "balanced")
    return all(str(label).isdecimal() and NUMBER[1](weight) and weight > 0 for label, weight in value.items())


_FLAG = _one_of(True, False)
_SIGNED: Rule = "a number", lambda value: isinstance(value, int | float) and not isinstance(value, bool)
_POSITIVE: Rule = "a whole number above 0", lambda value: type(value) is int and value > 0
_LIMIT: Rule = "a whole number of at least -1", lambda value: type(value) is int and value >= -1
_SHARE = or_null(("a number from 0 to 1", lambda value: NUMBER[1](value) and value <= 1))

_NOISY = {"generator": TEXT}
_SHARDED = {
    **dict.fromkeys(("max_epochs", "max_steps"), _LIMIT),
    **dict.fromkeys(("batch_size", "accumulate_grad_batches"), _POSITIVE),
    **dict.fromkeys(("likelihood", "bit_identical"), _FLAG),
    "seed": COUNT,
    "limit_train_batches": NUMBER,
    "gradient_clip_val": or_null(_SIGNED),
    "gradient_clip_algorithm": _one_of("norm", "value", None),
    "threads": or_null(_POSITIVE),
}
_RULES: dict[str, Mapping[str, Rule]] = {
    **dict.fromkeys(("NoisyFinetune", "PrivateTraining", "Langevin"), _NOISY),
    **dict.fromkeys(("SISA", "MergedShards"), _SHARDED),
    "Ridge": {
        "weight_decay_rule": _one_of("auto"),
        "class_weight": ("'balanced', or a mapping from labels to numbers above 0", _are_class_weights),
        "class_scatter": _one_of("pooled", "own"),
        "standardize": _FLAG,
    },
    "Ferrari": {
        **dict.fromkeys(("accuracy_before", "accuracy_after"), _SHARE),
        **dict.fromkeys(("feature_size", "batch_size"), _POSITIVE),
        "held_out_rows": COUNT,
        "accuracy_on": _one_of("client", "validation"),
        "mask_digest": DIGEST,
        **dict.fromkeys(("agreement", "baseline"), _SIGNED),
        "noise": ("a list of numbers", lambda value: isinstance(value, list | tuple) and all(map(NUMBER[1], value))),
        "preserve": NUMBER,
        "seed": COUNT,
    },
}
# A request that takes a fixed number of steps goes on from weights without noise.
_KEPT = {"newton_step": ("weights", "curvature"), "descent_steps": ("weights",)}


def check_stated(certificate: Statement, method: str) -> None:
    """Raise `ValueError` unless that shipped method could have stated this. A setting may be absent."""
    parameters, assumptions = certificate.parameters, certificate.assumptions
    check_rules({name: rule for name, rule in _RULES.get(method, {}).items() if name in parameters}, parameters)
    if method in ("SISA", "MergedShards") and "bit_identical" in parameters:
        require(
            parameters["bit_identical"] is not any("bit for bit" in sentence for sentence in assumptions),
            "`bit_identical` contradicts its assumptions.",
        )
    require(
        bool(assumptions) or method in ("Retrain", "NoisyFinetune", "Ferrari"),
        f"{method} rests on assumptions, but it lists none.",
    )
    # By the time that a later model is certified, a fit may have replaced the files.
    for name in () if "descends_from" in parameters else _KEPT.get(parameters["bound"], ()):
        require(
            any(path.replace("\\", "/").startswith(f"state/{name}-") for path in certificate.leftovers),
            f"Its method keeps the {name} of the old training, but `leftovers` names no such file.",
        )
