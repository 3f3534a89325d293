from dataclasses import fields

import pytest

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.langevin_options import Options

DECLARED = {"smoothness": 1.0, "log_sobolev": 2.0, "renyi": 3.0}
SETTINGS = DECLARED | {"temperature": 0.5, "lr": 0.1, "weight_decay": 0.0, "radius": 4.0, "grad_clip": 5.0}


def options(**given):
    needed = {"epsilon": 1.0, "delta": 1e-5, "expected_forget": 1, "snapshots": 1}
    return Options(**dict.fromkeys(field.name for field in fields(Options)) | needed | given)


@pytest.mark.parametrize(
    ("name", "value"),
    [("delta", 1), ("steps", -1), ("noise_seed", -1), ("expected_forget", 0), ("snapshots", 0), ("lr", 0)],
)
def test_a_value_just_out_of_range_is_named(name, value):
    options(steps=0, noise_seed=0, weight_decay=0)
    with pytest.raises(ValueError, match=name):
        options(**{name: value})


def test_constants_are_declared_together_for_one_chain():
    assert (options(**SETTINGS).declared, options(lr=0.1).declared) == (DECLARED, {})
    for name in (*DECLARED, "temperature", "lr"):
        with pytest.raises(ValueError, match=f"`{name}` is missing"):
            options(**SETTINGS | {name: None})


def test_no_setting_of_a_chain_can_change():
    for same in (options(), options(**SETTINGS)):
        same.check_unchanged(SETTINGS)
    for name in SETTINGS:
        with pytest.raises(UnlearningError, match=f"began with {name}=9,"):
            options(**SETTINGS).check_unchanged(SETTINGS | {name: 9})
