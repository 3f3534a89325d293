"""CIFAR-10 (Krizhevsky, 2009). torchvision downloads it, and checks its files against their digests."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2


class CIFAR10(L.LightningDataModule):
    """A padded crop and a flip for training. The test split validates.

    Args:
        root: Where `cifar-10-batches-py` lies, or is to be downloaded to.
        batch_size: On each device.
        num_workers: For each device.
    """

    def __init__(self, root: str = "data", batch_size: int = 128, num_workers: int = 4) -> None:
        super().__init__()
        self.root, self.batch_size, self.num_workers = root, batch_size, num_workers

    def prepare_data(self) -> None:
        datasets.CIFAR10(self.root, download=True)

    def setup(self, stage: str) -> None:
        # The scale is a constant, since a mean fitted on the rows would outlive their deletion.
        scale = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
        augment = [v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip()]
        self.train_set = datasets.CIFAR10(self.root, transform=v2.Compose([*augment, *scale]))
        self.train_set.numbers = range(len(self.train_set))  # these positions cannot shift, so they serve as ids
        self.val_set = datasets.CIFAR10(self.root, train=False, transform=v2.Compose(scale))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, drop_last=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)
