"""Attention masks: where a backbone is given one, and how padding is kept from the features."""

import inspect
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_BETWEEN_TOKENS = ("mask", "src_mask")  # torch's tokens × tokens masks, which may have the shape of rows × tokens


def mask_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """True at each row's real tokens, if this call has a mask under Hugging Face's name or torch's."""
    given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
    for name, marks_real in (("attention_mask", True), ("src_key_padding_mask", False)):
        if isinstance(mask := given.get(name), Tensor) and mask.ndim == 2:
            return (mask != 0) == marks_real
    return None


def padded_right(
    module: nn.Module, mask: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, Arguments]:
    """Move the padding in front of each row to its end, in the mask and in every argument with an entry per token.

    BERT and GPT-2 count positions from the batch's first column. With padding on the left, a row's features would
    depend on the length of the longest row in its batch, which may be one that is later forgotten.
    """
    if mask[:, 0].all():
        return mask, (args, kwargs)
    rows, length = mask.shape
    columns = (torch.arange(length, device=mask.device) + mask.byte().argmax(dim=1, keepdim=True)) % length

    def move(name: str, value: Any) -> Any:
        if name not in _BETWEEN_TOKENS and isinstance(value, Tensor) and value.shape[:2] == mask.shape:
            return value[torch.arange(rows, device=mask.device)[:, None], columns]
        return value

    names = chain(inspect.signature(module.forward).parameters, repeat(""))
    return move("", mask), (tuple(map(move, names, args)), {name: move(name, value) for name, value in kwargs.items()})
