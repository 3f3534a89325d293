"""torchvision's ResNets: one to train, and one to freeze under a linear head, whole or read at several depths."""

import math
import warnings
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models

from lightning_unlearn import LayerFeatures, LinearProbe, UnlearningError


class Classifier(L.LightningModule):
    """Trains from scratch with SGD, a linear warm-up and a cosine decay, in channels-last.

    Args:
        architecture: A torchvision model's name.
        num_classes: Its outputs.
        small_images: Use a 3 × 3 stem without pooling, as is usual for CIFAR's 32 × 32 images.
        lr: For one device's batch. It is multiplied by the devices that share a step, which under SISA is one.
        weight_decay: On weight matrices and kernels, not on biases or BatchNorm.
        warmup: The share of the steps over which the learning rate rises.
        label_smoothing: Of the training loss.
    """

    def __init__(
        self,
        architecture: str = "resnet50",
        num_classes: int = 1000,
        small_images: bool = False,
        lr: float = 0.1,
        weight_decay: float = 1e-4,
        warmup: float = 0.05,
        label_smoothing: float = 0.1,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = models.get_model(architecture, num_classes=num_classes)
        if small_images:
            self.network.conv1 = nn.Conv2d(3, self.network.conv1.out_channels, 3, padding=1, bias=False)
            self.network.maxpool = nn.Identity()
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.hparams.label_smoothing)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        logits, labels = self(batch[0]), batch[1]
        scores = {"val_loss": F.cross_entropy(logits, labels), "val_acc": (logits.argmax(1) == labels).float().mean()}
        self.log_dict(scores, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.hparams.weight_decay},
            {"params": [p for p in self.parameters() if p.ndim <= 1]},
        ]
        optimizer = torch.optim.SGD(groups, lr=self.hparams.lr * self.trainer.world_size, momentum=0.9)
        # The Trainer's own count, since a recovery and each of SISA's stages run the whole schedule in their length.
        steps = int(self.trainer.estimated_stepping_batches)
        if steps < 1:
            raise UnlearningError("The schedule needs its length. Give the data's `rows`, or the Trainer `max_steps`.")
        rising = int(self.hparams.warmup * steps)

        def factor(step: int) -> float:
            if step < rising:
                return (step + 1) / rising
            return (1 + math.cos(math.pi * (step - rising) / max(steps - rising, 1))) / 2

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Backbone(nn.Module):
    """A pretrained network without its classifier, in channels-last. It must never have seen a row to be forgotten.

    Args:
        weights: The file of a state dict under torchvision's names, or the name of torchvision's own weights, such as
            `IMAGENET1K_V2`. Those saw ImageNet, and are public only with respect to other images.
        architecture: The name of a torchvision model whose classifier is `fc`.
    """

    def __init__(self, weights: str, architecture: str = "resnet50") -> None:
        super().__init__()
        published = models.get_model_weights(architecture).__members__
        self.network = models.get_model(architecture, weights=published.get(weights))
        self.network.fc = nn.Identity()
        if weights in published:
            warnings.warn(
                f"The weights {weights} were trained on ImageNet, so they are not public with respect to ImageNet's "
                "own rows. A request changes the head alone: if these images are ImageNet's, the backbone keeps what "
                "it learnt from them, and the certificate's assumption about it is false.",
                stacklevel=2,
            )
        elif Path(weights).is_file():
            state = torch.load(weights, map_location="cpu", weights_only=True)
            self.network.load_state_dict({name: value for name, value in state.items() if not name.startswith("fc.")})
        else:
            raise ValueError(
                f"There is no file {weights}. Give the state dict of a {architecture} that never saw your images as "
                f"`weights`, or, if they are not ImageNet's, one of {', '.join(published)}."
            )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous(memory_format=torch.channels_last))


class LayerProbe(LinearProbe):
    """A linear head on several layers of a `Backbone`.

    Args:
        weights: With `architecture`, as for `Backbone`.
        num_classes: The head's outputs.
        image_size: The side of the images, by which the layers are chosen.
        max_features: As for `LayerFeatures`. The cache takes two bytes for each of them and each image.
    """

    def __init__(
        self,
        weights: str,
        architecture: str = "resnet50",
        num_classes: int = 1000,
        image_size: int = 224,
        max_features: int | None = None,
    ) -> None:
        example = torch.zeros(1, 3, image_size, image_size)
        features = LayerFeatures(Backbone(weights, architecture), example=example, max_features=max_features)
        super().__init__(features, features.num_features, num_classes)
