"""The loss scale of `16-mixed`, which training learns from the rows."""

from typing import Any

from lightning.pytorch import Trainer

_FIRST = "_unlearning_first_scale"


def note_loss_scale(trainer: Trainer) -> None:
    """Remember the scale that the user chose. Copying a scaler or loading its state overwrites `_init_scale`."""
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None and scaler.is_enabled():
        vars(scaler).setdefault(_FIRST, scaler._init_scale)


def reset_loss_scale(plugin: Any) -> None:
    """Make a precision plugin's scaler as it was before any step."""
    if (scaler := getattr(plugin, "scaler", None)) is not None and scaler.is_enabled():
        scaler._init_scale, scaler._init_growth_tracker = vars(scaler).get(_FIRST, scaler._init_scale), 0
        scaler._scale = scaler._growth_tracker = None
