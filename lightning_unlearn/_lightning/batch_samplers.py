"""Lightning puts its sampler into a batch sampler by calling that class again, with arguments that it has noted."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.data import _replace_dunder_methods
from torch.utils.data import BatchSampler

from lightning_unlearn._lightning.loader_patches import unpatched_on_error


@contextmanager
def noting_arguments() -> Iterator[None]:
    """Note them as a `train_dataloader` hook does, unless one is running: the patch cannot be nested."""
    if "__old__init__" in vars(BatchSampler):
        yield
    else:
        with unpatched_on_error(), _replace_dunder_methods(BatchSampler):
            yield
