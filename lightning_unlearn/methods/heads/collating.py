"""A guard for work that matches a batch's rows to their ids by place."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from lightning_unlearn.errors import UnlearningError

Collate = Callable[[Any], Any]


def order_checked(collate: Collate) -> Collate:
    """`collate`, refusing any batch whose rows it moves."""
    return collate if collate is default_collate else _OrderChecked(collate)


@dataclass(frozen=True)
class _OrderChecked:
    collate: Collate

    def __call__(self, rows: Any) -> Any:
        if not isinstance(rows, list):  # the data set has made the batch itself
            return self.collate(rows)
        size, turned = len(rows), self.collate(copy.deepcopy(rows[-1:] + rows[:-1]))
        batch = self.collate(rows)
        for first, second in zip(_by_row(batch, size), _by_row(turned, size), strict=False):
            # The same rows in other places. A random transform gives other rows, and is let through.
            if not torch.equal(first.roll(1, 0), second) and _same_rows(first, second):
                raise UnlearningError(
                    "The `collate_fn` reorders the rows of a batch, so a request would forget other rows than it "
                    "names. Keep their order: `pack_padded_sequence` takes `enforce_sorted=False`."
                )
        return batch


def _by_row(batch: Any, size: int) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and not leaf.is_sparse)
    return [tensor.reshape(size, -1) for tensor in tensors if tensor.shape[:1] == (size,) and tensor.numel()]


def _same_rows(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.sort(0).values, second.sort(0).values)
