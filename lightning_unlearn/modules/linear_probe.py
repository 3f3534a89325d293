"""A linear head on a frozen backbone."""

import os
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_unlearn._lightning.bases import AnyModule
from lightning_unlearn._lightning.probes import class_only
from lightning_unlearn.errors import UnlearningError, check_count, check_number
from lightning_unlearn.mechanisms.clipping import working_device
from lightning_unlearn.mechanisms.fixed_point import (
    MAX_WIDTH,
    UNIT,
    expand,
    memory_problem,
    random_projection,
    unit_rows,
)
from lightning_unlearn.modules.batches import Output, Unpack, apply_model, inputs_of, unpack_pair
from lightning_unlearn.modules.layer_features.module import LayerFeatures
from lightning_unlearn.modules.linear_head import Form, LinearHead
from lightning_unlearn.modules.unlearnable import MakeOptimizer
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.backbones import complete
from lightning_unlearn.store.checkpoints import Stamp, check_intact, set_stamp
from lightning_unlearn.store.state import named_state

_LOADING: ContextVar[Any] = ContextVar("loading", default=None)  # Lightning does not tell the hook which file it is


class LinearProbe(AnyModule):
    """A frozen backbone, whose features are scaled to norm at most 1, and a linear head.

    One integer target for a row is its label, `num_classes` integers or booleans are flags for several labels, and
    floating-point targets are values to regress on. It logs `train_loss`, `val_loss` and `test_loss`, and for labels
    `val_acc` and `test_acc`. For flags those are the share of right flags, and `val_exact_match` and
    `test_exact_match` the share of rows with no wrong one.

    Args:
        backbone: From inputs to features; `nn.Identity()` for ready ones. It is frozen and kept in eval mode, and
            must never have seen the rows that may be forgotten.
        num_features: The backbone's features for one row.
        num_classes: The head's outputs. One output is a single logit for the labels 0 and 1, or one real value.
        feature_norm: A bound on the features' norm that was not measured on the rows. Rows are then scaled by this
            one constant, and only longer ones by their own norm. By default every row is scaled by its own.
        expansion: How many random ReLU features of the backbone's features to add.
        seed: Of the expansion.
        optimizer: From the head's parameters to an optimizer. Only `Retrain` and a plain `fit` use it.
        unpack: From a batch to `(inputs, targets)`. A mapping of inputs is passed as keyword arguments.
        output: From the backbone's result to a tensor.
    """

    projection: Tensor | None

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        num_classes: int,
        *,
        feature_norm: float | None = None,
        expansion: int = 0,
        seed: int = 0,
        optimizer: MakeOptimizer | None = None,
        unpack: Unpack | None = None,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, nn.Module):
            raise ValueError(f"`backbone` must be a torch.nn.Module, such as nn.Identity(), but got {backbone!r}.")
        self.num_features = check_count("num_features", num_features)
        self.num_classes = check_count("num_classes", num_classes)
        self.feature_norm = None if feature_norm is None else check_number("feature_norm", feature_norm)
        self.expansion = check_count("expansion", expansion, least=0)
        self.seed = check_count("seed", seed, least=0)
        self.width = self.expansion + self.num_features + 1
        # Other backbones are refused by `fit`, which knows the head: some heads take any width.
        if isinstance(backbone, LayerFeatures) and (problem := memory_problem(self.width)):
            raise ValueError(problem)
        if self.width > MAX_WIDTH:
            raise ValueError(f"`num_features` and `expansion` must add up to less than {MAX_WIDTH:,}.")
        self.save_hyperparameters(self.settings, logger=False)
        self.backbone = backbone.requires_grad_(False).eval()
        self.register_buffer("projection", random_projection(num_features + 1, expansion, seed) if expansion else None)
        self.head = LinearHead(self.width, self.num_classes)
        self.optimizer = optimizer or partial(torch.optim.Adam, lr=0.1)  # unit rows call for large weights
        self.unpack = unpack or unpack_pair
        self.output = output

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that give cached rows their meaning."""
        names = ("num_features", "num_classes", "feature_norm", "expansion", "seed")
        return {name: getattr(self, name) for name in names}

    def public_names(self, names: Iterable[str] | None = None) -> list[str]:
        """The tensors that never see the data, the backbone's and the expansion's, among `names` or among all."""
        names = named_state(self) if names is None else names
        return [name for name in names if name.startswith("backbone.") or name == "projection"]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    @torch.no_grad()
    def raw_features(self, inputs: Any) -> Tensor:
        """The backbone's features, one flat row for each input."""
        self.backbone.eval()  # BatchNorm statistics would take in the rows
        features = apply_model(self.backbone, inputs, self.output)
        if features.ndim < 2 or features.shape[1:].numel() != self.num_features:
            raise UnlearningError(
                f"`num_features` is {self.num_features}, but the backbone returned a batch of shape "
                f"{tuple(features.shape)}. Correct it, or remove the backbone's own classifier."
            )
        return features.flatten(1)

    def working_features(self, inputs: Any) -> Tensor:
        """`raw_features`, on a device that has float64."""
        features = self.raw_features(inputs)
        return features.to(working_device(features.device))

    @torch.no_grad()
    def encode(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """The fixed-point rows that the head sees, and the column of factors by which they were shrunk."""
        rows, stretch = unit_rows(self.working_features(inputs), self.feature_norm)
        if self.projection is not None:
            rows, further = expand(rows, self.projection.to(rows.device))
            stretch = stretch * further
        return rows, stretch

    def forward(self, inputs: Any) -> Tensor:
        if int(self.head.form) & Form.CENTRED:
            rows = functional.pad(self.working_features(inputs).double(), (0, 1), value=1.0)
            stretch = rows[:, -1:]
        else:
            rows, stretch = self.encode(inputs)
            rows = rows / UNIT
        outputs: Tensor = self.head(rows, stretch)
        return outputs

    @torch.no_grad()
    def predict_proba(self, inputs: Any) -> Tensor:
        """Each class's probability, in the shape of the outputs. A single output gives that of the label 1."""
        return self.head.probabilities(self.forward(inputs))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.head.form.fill_(self._form_for(self.unpack(batch)[1]))
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.forward(inputs_of(batch, self.unpack))

    def configure_optimizers(self) -> Any:
        return self.optimizer(list(self.head.parameters()))

    @class_only
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's. Pass `backbone=`; its weights are restored, for a clean checkpoint from the folder."""
        if isinstance(checkpoint_path, str | os.PathLike):
            path = Path(checkpoint_path)
            if Lineage(path.parent).owns(path) and path.is_file():  # Lightning would read a clean one unchecked
                check_intact(path)
        token = _LOADING.set(checkpoint_path)
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        finally:
            _LOADING.reset(token)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stamp = Stamp.of(checkpoint)
        if stamp is not None:
            files = [_LOADING.get()]
            folders: list[Any] = [stamp.folder]
            with suppress(RuntimeError):  # there is no Trainer
                files.append(self.trainer.ckpt_path)
                folders += [getattr(callback, "given_dirpath", None) for callback in self.trainer.callbacks]  # type: ignore[attr-defined]
            beside = [Path(file).absolute().parent for file in files if isinstance(file, str | os.PathLike)]
            complete(checkpoint, self.state_dict(), [*beside, *map(Path, filter(None, folders))])
        set_stamp(self, stamp)

    def _form_for(self, targets: Tensor) -> Form:
        if targets.is_floating_point():
            return Form.REGRESSION
        return Form.MULTILABEL if targets.shape[1:].numel() == self.num_classes > 1 else Form.LINEAR

    def _step(self, batch: Any, stage: str) -> Tensor:
        inputs, targets = self.unpack(batch)
        outputs, hits, form = self(inputs), None, self._form_for(targets)
        if form == Form.REGRESSION:
            loss = functional.mse_loss(outputs, targets.to(outputs.dtype).reshape(outputs.shape))
        elif self.num_classes == 1 or form == Form.MULTILABEL:
            loss = functional.binary_cross_entropy_with_logits(outputs.flatten(), targets.flatten().to(outputs.dtype))
            hits = (outputs.flatten() > 0) == targets.flatten()
        else:
            loss = functional.cross_entropy(outputs, targets.flatten().long())
            hits = outputs.argmax(dim=1) == targets.flatten()
        log = partial(self.log, prog_bar=True, batch_size=len(outputs), sync_dist=stage != "train")
        log(f"{stage}_loss", loss)
        if hits is not None and stage != "train":
            log(f"{stage}_acc", hits.float().mean())
            if form == Form.MULTILABEL:
                log(f"{stage}_exact_match", hits.view(outputs.shape).all(dim=1).float().mean())
        return loss
