"""The small network of the Fashion-MNIST recipe and benchmarks. It knows nothing of unlearning."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class SmallCNN(L.LightningModule):
    def __init__(self, width=8, lr=0.01):
        super().__init__()
        self.lr = lr
        blocks = [
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())
            for inputs, outputs in ((1, width), (width, 2 * width))
        ]
        self.layers = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2 * width * 7 * 7, 10))
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr, fused=True)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@torch.no_grad()
def accuracy(model, dataset):
    """The percentage of rows that a classifier on the CPU gets right, in eval mode."""
    was_training = model.training
    model.eval()
    hits = sum((model(inputs).argmax(1) == labels).sum().item() for inputs, labels in DataLoader(dataset, 250))
    model.train(was_training)
    return 100 * hits / len(dataset)
