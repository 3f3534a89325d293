"""Which tensors a checkpoint must hold itself. For the others its stamp gives digests, which anyone can copy."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.state import digest, plain_name

_STATISTICS = ("running_mean", "running_var")


def layout_of(names: Iterable[str], frozen: Collection[str] = ()) -> str:
    """A digest of the names in a clean checkpoint's state dict, by which a certificate fixes what it must hold.

    If some are `frozen`, and so in another file, a second digest follows, of those that the checkpoint has alone.
    """
    whole = sorted(map(plain_name, names))
    alone = [name for name in whole if name not in frozen]
    return " ".join(dict.fromkeys(digest(part)[:32] for part in (whole, alone)))


def with_settings(layout: str, settings: Mapping[str, float | None]) -> str:
    """A layout that also fixes hyper-parameters which, like weights, decide the model's outputs."""
    return " ".join([layout, *(f"{name}={value!r}" for name, value in settings.items())])


def check_settings(layout: str | None, read: Callable[[str], Any], holder: object) -> None:
    """Refuse a model or a checkpoint in which `read` finds other settings than the layout fixes."""
    for name, _, certified in (part.partition("=") for part in (layout or "").split() if "=" in part):
        if repr(float(found) if type(found := read(name)) is int else found) != certified:
            raise UnlearningError(
                f"{holder} has `{name}={found!r:.40}`, but the certificate is for a model with `{name}={certified}`."
            )


def holds_trained(state: Mapping[str, Any], elsewhere: Collection[str], layout: str | None) -> bool:
    """Whether a state dict has the trained weights of a model whose other tensors are named in `elsewhere`.

    The certificate's `layout` settles this. Without one, only the names tell, and they cannot tell a frozen layer
    from a trained one. They do tell a probe without its head, and scraps that no way of training leaves.
    """
    held = {plain_name(name): value for name, value in state.items()}
    missing = set(elsewhere) - held.keys()
    if not missing:
        return True
    layouts = (layout or "").split()
    if not held:  # whatever an edited `layout` says
        return False
    trained = [name for name in held if not _of_backbone(name)]
    if "head.log_prior" in {*held, *missing}:  # a LinearProbe
        if any(name.startswith("head.") for name in missing):
            return False
        if all(map(_of_backbone, missing)) and layout_of(trained) in layouts:  # the user's own has the backbone too
            return True
    if layout is not None:
        return layout_of(held) in layouts
    values = [
        name
        for name, value in held.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel() and not name.endswith(_STATISTICS)
    ]
    biases = [name for name in values if name.endswith("bias")]
    if len(biases) > 1 and not any(name.endswith("bias") for name in missing):  # only the biases were tuned
        return True
    return any(name not in biases and name.removesuffix("weight") + "bias" not in missing for name in values)


def _of_backbone(name: str) -> bool:
    return name.startswith("backbone.") or name == "projection"
