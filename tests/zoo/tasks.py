"""Small tasks that a tiny model learns in twenty steps, as modules and rows."""

from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from lightning_unlearn import UnlearnableModule

SIDE, WORDS, LENGTH, USERS = 16, 8, 6, 6
ADAM = partial(torch.optim.Adam, lr=0.01)


def image(number):
    pixels = torch.randn(3, SIDE, SIDE) / 2
    pixels[number % 2] += 1
    return pixels, number % 2


def sentence(number):
    words = torch.randint(3, WORDS, (LENGTH,))
    words[::2] = 1 + number % 2
    return {"input_ids": words, "attention_mask": torch.ones_like(words)}, number % 2


def continuation(number):
    words = 1 + (int(torch.randint(WORDS, ())) + torch.arange(LENGTH + 1)) % (WORDS - 1)
    return {"input_ids": words[:-1], "attention_mask": torch.ones(LENGTH, dtype=torch.long)}, words[1:]


def translation(number):
    inputs, targets = continuation(number)
    return inputs | {"decoder_input_ids": inputs["input_ids"]}, targets


def rating(number):
    user, item = torch.randint(USERS, (2,))
    return torch.stack([user, item]), ((user + item) % 2).float()


def point(number):
    return torch.randn(2) / 4 + 2, 0


def scene(number):
    left, top = torch.randint(SIDE // 2, (2,)).tolist()
    pixels = torch.rand(3, SIDE, SIDE) / 4
    pixels[:, top : top + 8, left : left + 8] += 0.75
    return pixels, torch.tensor([left, top, left + 8.0, top + 8.0])


def logits(result):
    return getattr(result, "logits", result)


def classifier(network):
    return UnlearnableModule(network, optimizer=ADAM, output=logits)


def language_model(network):
    return UnlearnableModule(network, lambda out, words: F.cross_entropy(out.mT, words), ADAM, output=logits)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(WORDS, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.lstm(self.words(input_ids))[0].mean(1))


class Factorisation(nn.Module):
    """Its embeddings start small, which no `reset_parameters()` knows."""

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 32), nn.Embedding(USERS, 32)
        for table in self.children():
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def recommender(network):
    return UnlearnableModule(network, F.binary_cross_entropy_with_logits, partial(torch.optim.Adam, lr=0.05))


class Detector(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(list(images))

    def training_step(self, batch, batch_idx):
        targets = [{"boxes": box[None], "labels": torch.zeros(1, dtype=torch.long)} for box in batch[1]]
        return sum(self.network(list(batch[0]), targets).values())

    def error(self, batch):
        return self.train().training_step(batch, 0)  # only then does it give losses

    def configure_optimizers(self):
        return ADAM(self.parameters())


def adversaries():
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 1))
    return nn.ModuleDict({"generator": nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)), "critic": critic})


class GAN(L.LightningModule):
    def __init__(self, networks):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = networks.values()

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch, batch_idx):
        fake = self(torch.randn_like(batch[0]))
        losses = (
            lambda: -self.critic(fake).mean(),
            lambda: self.critic(fake.detach()).mean() - self.critic(batch[0]).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    def error(self, batch):
        return (self(batch[0] - 2).mean(0) - batch[0].mean(0)).norm()

    def configure_optimizers(self):
        return torch.optim.SGD(self.generator.parameters(), 0.04), torch.optim.SGD(self.critic.parameters(), 0.5)


@torch.no_grad()
def error(model, batch):
    """A model's error on held-out rows."""
    if isinstance(model, UnlearnableModule):
        return float(model.loss(model.eval()(batch[0]), batch[1]))
    return float(model.error(batch))
