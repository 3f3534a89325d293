"""What a certificate promises to someone who holds the models from before and after its request."""

from lightning_unlearn.records.certificate import Certificate

_NOISY_HEAD = "the noise hides the solver's error, and the heads' difference still estimates the rows' gradient"
_WHY_NOTHING = {
    "gradient_clipping": "the old model has no noise, and tells as much about the rows as it ever did",
    "tolerance": _NOISY_HEAD,
    "newton_step": _NOISY_HEAD,
    "descent_steps": _NOISY_HEAD,
    "certified_removal": "both heads may share one random term, so their difference gives the rows' gradient",
    **dict.fromkeys(
        ("convex_langevin", "declared_langevin", "sampled_gaussian"),
        "the old model has the training's noise, but only the last step of the chain meets the stated epsilon",
    ),
}


def promise(certificate: Certificate) -> str:
    """One or two sentences for whoever releases the model."""
    parameters, opening = certificate.parameters, "To someone who holds this model and the one from before"
    if parameters["bound"] == "sampled_gaussian" and "train_steps" not in parameters:
        return f"{opening}, the same epsilon and delta hold: they cover every step of the training that was charged."
    why = _WHY_NOTHING.get(parameters["bound"], "their difference can reveal what was removed")
    return (
        f"{opening}, {certificate.method} promises nothing: {why}. Withdraw the old model, and serve requests in "
        "batches."
    )
