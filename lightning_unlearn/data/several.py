"""The rows of a dict or a list of loaders, or of a `CombinedLoader`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, DataLoader

from lightning_unlearn._lightning.host import loaders_in, map_loaders
from lightning_unlearn._namespaces import like
from lightning_unlearn.data.ids import IdSource, Indices, Roots
from lightning_unlearn.data.rows import Rows, why_opaque
from lightning_unlearn.errors import UnlearningError


def is_several(loaders: Any) -> bool:
    """Whether it is a collection of DataLoaders that Lightning combines in one of its own ways."""
    if type(loaders) is not like(loaders, CombinedLoader) and not isinstance(loaders, dict | list | tuple):
        return False
    return any(isinstance(leaf, DataLoader) for leaf in loaders_in(loaders))


def why_unlisted(loaders: Any) -> str | None:
    """Why the rows of one loader or of several cannot be told, or `None` if they can."""
    if not is_several(loaders):
        return why_opaque(loaders)
    causes = ((number, why_opaque(leaf)) for number, leaf in enumerate(loaders_in(loaders), 1))
    return next((f"in its loader number {number}, {cause}" for number, cause in causes if cause), None)


@dataclass(frozen=True)
class SeveralRows(Rows):
    """Each row once, however many loaders serve it. `source` serves their roots, laid end to end.

    Attributes:
        given: The user's collection.
        each: The rows of each of its loaders, with their positions in the roots.
    """

    given: Any
    each: tuple[tuple[Rows, Indices], ...]

    @classmethod
    def among(cls, loaders: Any, ids: IdSource) -> "SeveralRows":
        """Every row that one of the loaders may serve. None of them may be opaque."""
        leaves = loaders_in(loaders)
        roots = Roots.of(ConcatDataset([leaf.dataset for leaf in leaves]))
        parts = [Rows.of(leaf, ids, roots) for leaf in leaves]
        places = [roots.positions(part.source.dataset)[part.indices] for part in parts]
        indices, first = np.unique(np.concatenate(places), return_index=True)
        workers = {name: getattr(leaves[0], name) for name in ("num_workers", "multiprocessing_context", "timeout")}
        source = DataLoader[Any](ConcatDataset(roots.datasets), **workers)
        named = np.concatenate([part.ids for part in parts])[first]
        return cls(source, indices, named, roots, parts[0].scheme, loaders, tuple(zip(parts, places, strict=True)))

    @property
    def parts(self) -> list[Rows]:
        return [part for part, _ in self.each]

    @property
    def weighted(self) -> bool:
        return any(part.weighted for part in self.parts)

    def select(self, which: NDArray[Any]) -> "SeveralRows":
        indices, each = self.indices[which], []
        for number, (part, places) in enumerate(self.each, 1):
            kept = np.isin(places, indices)
            if len(part) and len(indices) and not kept.any():
                raise UnlearningError(
                    f"No row would be left in the training data's loader number {number}. Leave that loader out, and "
                    "give a request the others as `retain=`."
                )
            each.append((part.select(kept), places[kept]))
        return replace(self, indices=indices, ids=self.ids[which], each=tuple(each))

    def combined(self, make: Callable[[Rows], Any]) -> Any:
        parts = iter(self.parts)
        return map_loaders(lambda _: make(next(parts)), self.given)

    def loader(self, **options: Any) -> Any:
        return self.combined(lambda part: part.loader(**options))
