"""Any `nn.Module` as a LightningModule."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_unlearn._lightning.bases import AnyModule
from lightning_unlearn.modules.batches import Output, Unpack, apply_model, inputs_of, unpack_pair
from lightning_unlearn.store.checkpoints import Stamp, set_stamp

# The first form lets YAML name an optimizer's class.
MakeOptimizer = Callable[[Iterable[Tensor]], torch.optim.Optimizer] | Callable[[Iterable[Tensor]], Any]


class UnlearnableModule(AnyModule):
    """Trains a plain model on a loss. It logs `train_loss`, `val_loss` and `test_loss`, and a classifier's `*_acc`.

    Args:
        model: The network.
        loss: From outputs and targets to a scalar.
        optimizer: From the trainable parameters to an optimizer, or to anything else that `configure_optimizers`
            may return. The default is Adam at 1e-3.
        unpack: From a batch to `(inputs, targets)`. A mapping of inputs is passed as keyword arguments.
        output: From the model's result to a tensor.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Tensor, Any], Tensor] = functional.cross_entropy,
        optimizer: MakeOptimizer = torch.optim.Adam,
        *,
        unpack: Unpack | None = None,
        output: Output | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ValueError(f"`model` must be a torch.nn.Module, but got {model!r}.")
        if not callable(optimizer):
            raise ValueError(
                "`optimizer` must make a new optimizer from the parameters, such as "
                f"`functools.partial(torch.optim.SGD, lr=0.1)`, but got a {type(optimizer).__name__}."
            )
        self.model = model
        self.loss = loss
        self.optimizer = optimizer
        self.unpack = unpack or unpack_pair
        self.output = output

    def forward(self, inputs: Any) -> Tensor:
        return apply_model(self.model, inputs, self.output)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._step(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.forward(inputs_of(batch, self.unpack))

    def configure_optimizers(self) -> Any:
        return self.optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        set_stamp(self, Stamp.of(checkpoint))

    def _step(self, batch: Any, stage: str) -> Tensor:
        inputs, targets = self.unpack(batch)
        outputs = self(inputs)
        loss = self.loss(outputs, targets)
        metrics = {f"{stage}_loss": loss}
        classifies = isinstance(targets, Tensor) and outputs.ndim == 2 and not targets.is_floating_point()
        if stage != "train" and classifies and targets.shape == outputs.shape[:1]:
            metrics[f"{stage}_acc"] = (outputs.argmax(1) == targets).float().mean()
        self.log_dict(metrics, prog_bar=True, batch_size=len(outputs), sync_dist=stage != "train")
        return loss
