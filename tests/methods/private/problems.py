"""Small modules whose private training can be followed from outside."""

from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
ROWS = 60


def loader(batch_size=10, rows=ROWS, **options):
    """Each row is its inputs, its label and its own position."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(rows, 5, generator=generator)
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long(), torch.arange(rows)), batch_size, **options)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Classifier(L.LightningModule):
    """A user's own module. `served` holds the positions in each batch that it was given to train on."""

    def __init__(self, middle=None, loss=F.cross_entropy, optimizer=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(5, 8), middle or nn.Tanh(), nn.Linear(8, 2))
        self.loss, self.optimizer = loss, optimizer or partial(torch.optim.SGD, lr=0.1, momentum=0.5)
        self.served = []

    def on_train_batch_start(self, batch, batch_idx):
        self.served.append(batch[2].tolist())

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Quadratic(L.LightningModule):
    """A row's loss is `curvature`·‖θ − label‖²/2, so each of θ's values is a run of its own, and Gaussian."""

    def __init__(self, curvature=0.0, size=20_000):
        super().__init__()
        self.curvature, self.theta = curvature, nn.Linear(1, size, bias=False)
        nn.init.zeros_(self.theta.weight)

    def training_step(self, batch, batch_idx):
        labels = batch[1][:, None].float()
        return self.curvature * (self.theta(torch.ones_like(labels)) - labels).square().sum(dim=1).mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def sentences(lengths=None):
    """Rows of several lengths, padded with 0 to the longest of each batch."""
    generator = torch.Generator().manual_seed(0)
    lengths = lengths or [2 + row % 6 for row in range(ROWS)]
    rows = [(torch.randint(1, 20, (length,), generator=generator), row % 2) for row, length in enumerate(lengths)]
    return DataLoader(rows, 20, collate_fn=pad)


def pad(rows):
    words, labels = zip(*rows, strict=True)
    return nn.utils.rnn.pad_sequence(list(words), batch_first=True), torch.tensor(labels)


class Bag(L.LightningModule):
    """Adds up its words. Unless it is `masked`, it counts on the padding's being zero."""

    def __init__(self, words=nn.Embedding, masked=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.middle, self.out = words(20, 4, padding_idx=0), nn.Identity(), nn.Linear(4, 2)
        self.masked = masked

    def training_step(self, batch, batch_idx):
        hidden = self.middle(self.words(batch[0]))
        hidden = hidden * (batch[0] != 0)[..., None] if self.masked else hidden
        return F.cross_entropy(self.out(hidden.sum(1) if hidden.ndim == 3 else hidden), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0.1)


def held_out():
    return DataLoader(
        TensorDataset(*(-part[:20] if part.ndim > 1 else part[:20] for part in loader().dataset.tensors)), 20
    )


class At(L.Callback):
    """Does something to the Trainer once it has taken that many steps."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.step = None
            self.action(trainer)


def stop(trainer):
    trainer.should_stop = True


def crash(trainer):
    raise OSError("The node went down.")
