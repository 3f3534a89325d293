"""Features from several depths of a frozen backbone."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearningError, check_count, first_few
from lightning_unlearn.modules.layer_features.choice import chosen_taps
from lightning_unlearn.modules.layer_features.layouts import first_tensor
from lightning_unlearn.modules.layer_features.masks import Arguments, mask_of, padded_right
from lightning_unlearn.modules.layer_features.pooling import pool
from lightning_unlearn.modules.layer_features.taps import Layers, mask_reader, named_taps
from lightning_unlearn.modules.layer_features.tracing import stand_in, trace, watching


class _Enough(Exception):
    """Ends the backbone's forward pass once the last layer has been read."""


class LayerFeatures(nn.Module):
    """Pools the outputs of several layers of a backbone, scales each block to norm 1, and joins them.

    Nothing is fitted: a row's features are a fixed function of that row, so a head on them still forgets exactly.

    Args:
        backbone: A convolutional network, a vision transformer or a text encoder. It is kept in eval mode, and runs
            only as far as the last layer that is read.
        layers: From a submodule's name to the side of the grid that its output is averaged to; for text, the number
            of equal runs of tokens. `"max"` takes each channel's largest value, `"first"` the class token, and
            `"opening"` a mean that favours a text's first tokens. A list gives several blocks. By default they are
            chosen from the architecture and `max_features`.
        example: A batch of inputs: a tensor, or a mapping of keyword arguments. Only its shapes and types are read.
        max_features: The most features for a row; if the layers are chosen, 4,096, or 6,144 for text. A `Ridge` request
            takes time as its cube, and memory as its square.
        flip: Average an image's features with its mirror image's. This doubles the backbone's work, and suits only
            labels that a flip does not change.

    Attributes:
        num_features: The features for one row.

    Examples:
        >>> net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU())
        >>> LayerFeatures(net, {"1": 4, "3": 1}, example=torch.zeros(1, 3, 32, 32)).num_features
        144
    """

    def __init__(
        self,
        backbone: nn.Module,
        layers: Layers | None = None,
        *,
        example: Any,
        max_features: int | None = None,
        flip: bool = False,
    ) -> None:
        super().__init__()
        _check_backbone(backbone)
        limit = None if max_features is None else check_count("max_features", max_features)
        self._flip = bool(flip)
        self.backbone = backbone.eval()  # or BatchNorm would take in the example

        weight = next(backbone.parameters(), None)
        args, kwargs = _arguments((stand_in(example, None if weight is None else weight.device),), {})
        if flip and not any(map(_is_image, (*args, *kwargs.values()))):
            raise ValueError("`flip` needs images of shape (rows, channels, height, width), and `example` has none.")
        try:
            root = trace(backbone, args, kwargs)
        except Exception as error:
            raise ValueError(
                f"The backbone failed on an input like `example`, with {type(error).__name__}: {error}\nPass a batch "
                "as the backbone takes it, with its first axis: say, `torch.zeros(1, 3, 64, 64)`, or a tokenizer's "
                "result with `return_tensors='pt'`."
            ) from error
        self._taps = chosen_taps(root, limit) if layers is None else named_taps(root, layers)
        self._mask_reader, self._moves_padding = mask_reader(root, self._taps)
        self.num_features = sum(tap.width for tap in self._taps.values())
        if limit is not None and self.num_features > limit:
            widths = ", ".join(f"{key!r} gives {tap.width:,}" for key, tap in self._taps.items())
            raise ValueError(
                f"These layers give {self.num_features:,} features, but `max_features` is {limit:,}: {widths}. Use "
                "fewer layers or coarser grids, or raise `max_features`."
            )
        with torch.no_grad():  # what cannot be pooled is refused now, not in the middle of a fit
            once, twice = (torch.cat(self._read(args, kwargs), dim=1) for _ in range(2))
        if (once - twice).norm() > 0.01 * once.norm():
            raise ValueError(
                "The backbone gives other features each time, even in eval mode, as a masked autoencoder does when it "
                "shuffles its patches. Use its plain encoder."
            )

    @property
    def layers(self) -> Layers:
        """The layers that are read, named or chosen, in the order of their blocks."""
        return {key: tap.poolings[0] if len(tap.poolings) == 1 else [*tap.poolings] for key, tap in self._taps.items()}

    def extra_repr(self) -> str:
        return f"layers={self.layers}, flip={self._flip}"

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # compiled code would not see the hooks
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """The features of a batch, which is passed on to the backbone; a mapping as keyword arguments."""
        self.backbone.eval()  # BatchNorm would mix the rows
        args, kwargs = _arguments(args, kwargs)
        blocks = self._read(args, kwargs)
        if self._flip:
            mirrored = self._read(tuple(map(_mirror, args)), {name: _mirror(value) for name, value in kwargs.items()})
            blocks = [one + other for one, other in zip(blocks, mirrored, strict=True)]
        features = torch.cat([nn.functional.normalize(block) for block in blocks], dim=1)
        return features if features.dtype == torch.float64 else features.float()

    def get_extra_state(self) -> Tensor:
        """What decides the features beside the weights, so that digests cover it. As bytes, it suits any format."""
        settings = {"layers": self.layers, "flip": self._flip}
        return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if (saved := state.byte().tolist()) != self.get_extra_state().tolist():
            settings = ", ".join(f"{name}={value!r}" for name, value in json.loads(bytes(saved)).items())
            raise UnlearningError(
                f"These weights were saved by a LayerFeatures with {settings}, but this one has {self.extra_repr()}. "
                "A head that was fitted on one cannot read the other. Build it with the saved arguments."
            )

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Each block, unscaled. All state is local, so threads may share the module."""
        reader = self.backbone.get_submodule(self._mask_reader)
        blocks: dict[str, list[Tensor]] = {}
        turns = Counter[str]()
        mask: Tensor | None = None

        def note_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            nonlocal mask
            mask = mask_of(reader, args, kwargs)
            if mask is not None and self._moves_padding:
                mask, (args, kwargs) = padded_right(reader, mask, args, kwargs)
            return args, kwargs

        def take(name: str, result: Any) -> None:
            turns[name] += 1
            for key, tap in self._taps.items():
                if (tap.name, tap.turn) == (name, turns[name]) and (output := first_tensor(result)) is not None:
                    # At once, since the next operation may overwrite the output in place.
                    with torch.autocast(output.device.type, enabled=False):
                        blocks[key] = [pool(key, output, tap.layout, pooling, mask) for pooling in tap.poolings]
            if len(blocks) == len(self._taps):
                raise _Enough

        hooks = {self.backbone.get_submodule(tap.name): partial(take, tap.name) for tap in self._taps.values()}
        with watching({reader: note_mask}, hooks), suppress(_Enough):
            self.backbone(*args, **kwargs)
        if missing := [key for key in self._taps if key not in blocks]:
            raise UnlearningError(
                f"The layers {first_few(missing)} ran for `example`, but not for this batch. Pass batches of the same "
                "form as `example`, and do not compile the backbone."
            )
        return [block for key in self._taps for block in blocks[key]]


def _check_backbone(backbone: Any) -> None:
    if not isinstance(backbone, nn.Module):
        raise ValueError(f"`backbone` must be a torch.nn.Module, but got {backbone!r}.")
    if any(isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod") for module in backbone.modules()):
        raise ValueError("The layers of a compiled or scripted backbone cannot be read. Pass the plain module.")


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return ((), {**args[0], **kwargs}) if len(args) == 1 and isinstance(args[0], Mapping) else (args, kwargs)


def _is_image(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


def _mirror(value: Any) -> Any:
    return value.flip(-1) if _is_image(value) else value
