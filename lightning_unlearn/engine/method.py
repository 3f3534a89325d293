"""A method as the Trainer holds it: an algorithm, with the options that all methods share."""

import inspect
import os
import re
import secrets
from pathlib import Path
from typing import Any, TypedDict, Unpack

from lightning.pytorch import LightningModule

from lightning_unlearn._lightning.bases import AnyCallback
from lightning_unlearn.data.ids import IdSource
from lightning_unlearn.engine.algorithm import Algorithm
from lightning_unlearn.engine.old_hooks import OldHooks, adapted, member

_URL = re.compile(r"\w{2,}:/|.*://")  # a `Path` drops one of the slashes


class Common(TypedDict, total=False):
    """The options of `Method`, for a constructor that ends in `**common: Unpack[Common]`."""

    dirpath: str | os.PathLike[str] | None
    ids: IdSource
    purge_checkpoints: bool


class Method(AnyCallback, OldHooks):
    """Subclass `UnlearningCallback`, which joins this to Lightning's hooks.

    Attributes:
        checkpoint_path: The latest clean checkpoint, once `unlearn` has returned.
        cost: What the latest request cost, beside `training_seconds`.
        metrics: The module's validation metrics `"before"` and `"after"` it.
    """

    def __init__(
        self, *, dirpath: str | os.PathLike[str] | None = None, ids: IdSource = None, purge_checkpoints: bool = False
    ) -> None:
        """Set up the method.

        Args:
            dirpath: The lineage's folder. By default a new numbered one under
                `<default_root_dir>/checkpoints/unlearning`.
            ids: One id for each row of the root data set: a sequence, the name of a data set attribute, or a function
                of the data set. By default a row's id is its position, or its path below the root of an `ImageFolder`.
            purge_checkpoints: After a request, delete the user's checkpoints that are stamped with this lineage.
        """
        if not (dirpath is None or isinstance(dirpath, str | os.PathLike)) or _URL.match(str(dirpath)):
            raise ValueError(f"`dirpath` must be a folder on a local or mounted file system, but got {dirpath!r}.")
        if not (ids is None or callable(ids) or (hasattr(ids, "__len__") and not isinstance(ids, set | dict))):
            raise ValueError(f"`ids` must be a sequence, an attribute's name or a function, but got {ids!r:.80}.")
        if not isinstance(purge_checkpoints, bool):
            raise ValueError(f"`purge_checkpoints` must be True or False, but got {purge_checkpoints!r}.")
        self.given_dirpath = None if dirpath is None else Path(dirpath).expanduser().absolute()
        self.dirpath = self.given_dirpath  # the lineage's folder, once it is known
        self.ids = ids
        self.purge_checkpoints = purge_checkpoints
        self.checkpoint_path: Path | None = None
        self.cost: dict[str, Any] = {}
        self.metrics: dict[str, dict[str, float]] = {}
        self.token = secrets.token_hex(8)

    def __init_subclass__(cls, **options: Any) -> None:
        """Spell `**common` out for `help`, `inspect` and LightningCLI. Editors read its annotation."""
        super().__init_subclass__(**options)
        init: Any = vars(cls).get("__init__")
        if getattr(init, "__annotations__", {}).get("common") == Unpack[Common]:
            *own, _ = inspect.signature(init).parameters.values()
            _, *shared = inspect.signature(Method.__init__).parameters.values()
            init.__signature__ = inspect.signature(init).replace(parameters=[*own, *shared])
            init.__doc__ = init.__doc__ or Method.__init__.__doc__

    def algorithm(self, model: LightningModule) -> Algorithm:
        """What serves this model: the callback itself, unless it has several algorithms. It may refuse the model."""
        return self


def algorithm_of(method: Method, model: LightningModule) -> Algorithm:
    """The algorithm for one fit or one request."""
    return adapted(method, member(method, "algorithm")(model), model)
