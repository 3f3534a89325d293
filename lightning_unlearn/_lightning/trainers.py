"""New Trainers, for the user's namespace and release of Lightning."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_unlearn._namespaces import like, rehomed
from lightning_unlearn.errors import UnlearningError

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def trainer_like(host: object, kind: type[AnyTrainer], **flags: Any) -> AnyTrainer:
    """A Trainer of this kind, in the namespace of `host`. So are the callbacks and plugins that we made for it."""
    for value in flags.values():
        for part in value if isinstance(value, list) else [value]:
            rehomed(host, part)
    kind = like(host, kind)
    if not _takes(kind, "enable_autolog_hparams"):  # before 2.6, they are always logged
        flags.pop("enable_autolog_hparams", None)
    return kind(**flags)


def loading_options(trainer: Trainer, weights_only: bool | None) -> dict[str, Any]:
    """`weights_only`, for a release of Lightning that takes it."""
    if _takes(trainer.fit, "weights_only"):
        return {"weights_only": weights_only}
    if weights_only:
        raise UnlearningError("`weights_only=True` needs Lightning 2.6. Earlier releases unpickle every checkpoint.")
    return {}


def _takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters
