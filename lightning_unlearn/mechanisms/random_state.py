"""Where the random generators stand, as data that can be stored. The noise's own generator is never among them."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Generators:
    """The global generators, that of a device, and some that objects hold."""

    device: torch.device
    held: Sequence[Any] = ()

    def state(self) -> dict[str, Any]:
        """As of now."""
        on_device = None if self.device.type == "cpu" else self._backend.get_rng_state(self.device)
        return {"device": on_device, "each": [(kind, _read(each)) for kind, each in self._each()]}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state`, perhaps of another process. Generators that it did not have stay as they are."""
        for (kind, each), (earlier, value) in zip(self._each(), state["each"], strict=False):
            if kind == earlier:
                _write(each, value)
        if state["device"] is not None:
            self._backend.set_rng_state(state["device"], self.device)

    @contextmanager
    def forked(self, state: dict[str, Any] | None = None) -> Iterator[None]:
        """Draw for a while from `state`, or from where they stand, and leave no trace of it."""
        before = self.state()
        try:
            self.restore(state or before)
            yield
        finally:
            self.restore(before)

    @property
    def _backend(self) -> Any:
        return torch.get_device_module(self.device)

    def _each(self) -> list[tuple[str, Any]]:
        everything = (torch.default_generator, random, np.random, *self.held)
        return [(f"{type(getattr(g, 'bit_generator', g)).__name__} {getattr(g, 'device', '')}", g) for g in everything]


def _read(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def _write(generator: Any, value: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(value)
    elif hasattr(generator, "setstate"):
        version, words, spare = json.loads(value)
        generator.setstate((version, tuple(words), spare))
    else:
        generator.set_state(json.loads(value))
