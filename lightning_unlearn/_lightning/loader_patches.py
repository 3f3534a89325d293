"""Lightning patches torch's loader classes while it asks for a loader, and after an error it would leave them so."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import BatchSampler, DataLoader


@contextmanager
def unpatched_on_error() -> Iterator[None]:
    """Put the classes' own methods back if building a loader fails."""
    try:
        yield
    except BaseException:
        for cls in {DataLoader, BatchSampler, *get_all_subclasses(DataLoader), *get_all_subclasses(BatchSampler)}:
            for saved in [name for name in vars(cls) if name.startswith("__old__")]:
                setattr(cls, saved.removeprefix("__old"), vars(cls)[saved])
                delattr(cls, saved)
        raise
