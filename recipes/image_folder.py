"""ImageNet, or any images in its layout: `train/CLASS/FILE` and `val/CLASS/FILE`. A row's id is `CLASS/FILE`.

A folder of the shards `*train*.tar` and `*val*.tar` is read as `image_shards` describes.
"""

from pathlib import Path
from typing import BinaryIO

import lightning as L
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_unlearn import UnlearningError
from lightning_unlearn.errors import first_few


class ImageNet(L.LightningDataModule):
    """A random resized crop and a flip for training, and the centre for validation.

    Args:
        root: The folder that holds `train` and `val`, or the shards.
        batch_size: On each device.
        image_size: The side of a crop.
        augment: Turn it off for a linear head, which reads each image once.
        mean: With `std`, the scale of each channel. Use constants, or a public backbone's: statistics of your own
            rows would outlive their deletion.
        num_workers: For each device.
        crop: The share of an image's shorter side that the centre crop keeps.
        rows: How many training images the shards hold, for a model whose schedule needs the length of an epoch.
    """

    def __init__(
        self,
        root: str = "data/imagenet",
        batch_size: int = 256,
        image_size: int = 224,
        augment: bool = True,
        mean: tuple[float, float, float] = (0.5, 0.5, 0.5),
        std: tuple[float, float, float] = (0.25, 0.25, 0.25),
        num_workers: int = 12,
        crop: float = 0.875,
        rows: int | None = None,
    ) -> None:
        super().__init__()
        self.root, self.batch_size, self.augment, self.num_workers = Path(root), batch_size, augment, num_workers
        self.rows = rows
        scale = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
        self.centre = v2.Compose([v2.Resize(round(image_size / crop)), v2.CenterCrop(image_size), *scale])
        self.random = v2.Compose([v2.RandomResizedCrop(image_size), v2.RandomHorizontalFlip(), *scale])

    def setup(self, stage: str) -> None:
        transform = self.random if self.augment else self.centre
        self.streams = not (self.root / "train").is_dir() and any(self.root.glob("*.tar"))
        if self.streams:
            self.train_set = self._stream("train", transform, shuffle=self.augment)
            self.val_set = self._stream("val", self.centre, shuffle=False)
            if self.rows is not None:
                self.train_set.with_length(self.rows // self.trainer.world_size, silent=True)
            return
        self.train_set = self._index("train", transform)
        self.val_set = self._index("val", self.centre)
        if odd := sorted(set(self.train_set.classes) ^ set(self.val_set.classes)):
            raise UnlearningError(
                f"Only one of train and val in {self.root} has the class folders {first_few(odd)}, so their labels "
                "would differ. Keep every class folder in both, even an empty one."
            )

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.train_set, shuffle=not self.streams, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val_set)

    def _index(self, split: str, transform: v2.Compose) -> ImageFolder:
        folder = self.root / split
        if not folder.is_dir() or not any(path.is_dir() for path in folder.iterdir()):
            raise UnlearningError(f"Expected one folder of images for each class in {folder}. Check `root`.")
        return ImageFolder(folder, transform, loader=read_image, allow_empty=True)  # a class may lose its last image

    def _stream(self, split: str, transform: v2.Compose, shuffle: bool) -> Dataset:
        from recipes.image_shards import image_stream  # which needs the extra `stream`

        if not (shards := sorted(map(str, self.root.glob(f"*{split}*.tar")))):
            raise UnlearningError(f"Expected the shards *{split}*.tar in {self.root}. Check `root`.")
        return image_stream(shards, transform, shuffle=shuffle, ranks=self.trainer.world_size)

    def _loader(self, images: Dataset, **options: bool) -> DataLoader:
        workers = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        return DataLoader(images, self.batch_size, pin_memory=torch.cuda.is_available(), **workers, **options)


def read_image(path: str, content: BinaryIO | None = None) -> Image.Image:
    """Decode a file to RGB. Pillow's own error for a truncated one does not say which it is."""
    try:
        with Image.open(content or path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnlearningError(
            f"Cannot read the image {path}: {error}. Restore it and run the command again. If it is gone for good, "
            "delete it and name it in a request."
        ) from error
