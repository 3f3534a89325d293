"""The arguments of `Langevin`, as each of its chains gets them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_unlearn.errors import UnlearningError, check_count, check_number

_DECLARED = ("smoothness", "log_sobolev", "renyi")
_FROZEN = ("temperature", "lr", "weight_decay", "radius", "grad_clip", *_DECLARED)


@dataclass
class Options:
    """See `Langevin`."""

    epsilon: float
    delta: float
    temperature: float | None
    lr: float | None
    weight_decay: float | None
    radius: float | None
    grad_clip: float | None
    expected_forget: int
    steps: int | None
    snapshots: int
    smoothness: float | None
    log_sobolev: float | None
    renyi: float | None
    noise_seed: int | None

    def __post_init__(self) -> None:
        self.epsilon, self.delta = check_number("epsilon", self.epsilon), check_number("delta", self.delta, below=1)
        for name in _FROZEN:
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_number(name, value, allow_zero=name == "weight_decay"))
        self.expected_forget = check_count("expected_forget", self.expected_forget)
        self.snapshots = check_count("snapshots", self.snapshots)
        for name in ("steps", "noise_seed"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_count(name, value, least=0))
        missing = [name for name in (*_DECLARED, "temperature", "lr") if getattr(self, name) is None]
        if self.declared and missing:
            raise ValueError(
                "`smoothness`, `log_sobolev` and `renyi` are declared together, for one `temperature` and `lr`, but "
                f"{', '.join(f'`{name}`' for name in missing)} is missing."
            )

    @property
    def declared(self) -> dict[str, float]:
        """The constants that the user vouches for."""
        return {name: getattr(self, name) for name in _DECLARED if getattr(self, name) is not None}

    def check_unchanged(self, settings: Mapping[str, Any]) -> None:
        """Refuse to go on with a chain under other values than those that it began with."""
        if changed := [name for name in _FROZEN if getattr(self, name) not in (None, settings.get(name))]:
            began = ", ".join(f"{name}={settings.get(name)!r}" for name in changed)
            raise UnlearningError(f"This chain began with {began}, which stays fixed. Use that, or a new `dirpath`.")
