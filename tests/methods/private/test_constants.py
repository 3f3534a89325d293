"""Padding rows stay as they are, and coupling that only noise or time brings out is found."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from lightning_unlearn.methods.private.row_gradients import RowGradients
from tests.methods.private.problems import BUDGET, ROWS, Bag, Classifier, flat, loader, sentences
from tests.methods.private.test_langevin_network import DECLARED
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`", "ignore:In CPU autocast")

private = partial(PrivateTraining, **BUDGET)
langevin = partial(Langevin, **BUDGET, weight_decay=0.1, radius=2.0)


class Words(nn.Embedding):
    pass


@pytest.mark.parametrize(
    ("method", "words", "padding"),
    [
        (private, nn.Embedding, 0.0),
        (private, Words, 3.0),
        (private, nn.EmbeddingBag, 3.0),
        (langevin, nn.Embedding, 3.0),
        (partial(langevin, **DECLARED), nn.Embedding, 0.0),
    ],
)
def test_the_padding_row_keeps_its_bits_through_a_fit_and_a_replay(method, words, padding):
    model, trainer = Bag(words, masked=bool(padding) and words is not nn.EmbeddingBag), trainer_for(method())
    model.words.weight.detach()[0] = padding
    start = model.words.weight.detach().clone()
    trainer.fit(model, sentences())
    assert (model.words.weight != start).sum(dim=1).tolist() == [0] + [4] * 19
    certificate = trainer.unlearn([0] if method is private else range(9))
    assert certificate.parameters["steps"] > 0
    assert (model.words.weight != start).sum(dim=1).tolist() == [0] + [4] * 19
    if method is langevin:  # the ball is for the other weights, and the last noise may leave them inside it
        assert 1.5 < flat(model)[4:].norm().item() < 2.001


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("offsets", [None, [0, 3, 3]])
def test_each_bags_gradient_is_that_of_its_own_words(mode, offsets):
    layer, words = nn.EmbeddingBag(5, 2, mode=mode, padding_idx=1), torch.tensor([[2, 2, 1], [0, 1, 4], [3, 2, 3]])
    inputs = (words,) if offsets is None else (words.flatten(), torch.tensor(offsets))
    expected = [torch.autograd.grad(layer(*inputs)[row].square().sum(), layer.weight)[0] for row in range(3)]
    gradients = RowGradients(layer)
    gradients.expect(3)
    layer(*inputs).square().sum().backward()
    torch.testing.assert_close(gradients.take()[0], torch.stack(expected))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8, bias=False)
        self.after = nn.Linear(8, 8, bias=False)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.after.weight)

    def forward(self, inputs):
        return inputs + self.after(self.gate(inputs - inputs.mean(0).detach()))


def bias_on_the_padding():
    model = Bag()
    model.middle = nn.Linear(4, 4)
    nn.init.zeros_(model.middle.bias)
    nn.init.zeros_(model.out.weight)  # so that no gradient shows the padding yet
    return model


def padding_that_is_not_zero():
    model = Bag()
    model.words.weight.detach()[0] = 1
    return model


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (lambda: Classifier(Gated()), loader),
        (bias_on_the_padding, sentences),
        (padding_that_is_not_zero, lambda: sentences([9 if row == 3 else 4 for row in range(ROWS)])),
    ],
    ids=["zero gate", "zero bias", "one long row"],
)
def test_coupling_that_the_start_or_a_few_rows_would_hide_is_refused_before_any_step(model, data):
    refused = model()
    with pytest.raises(UnlearningError, match="other rows of its batch"):
        trainer_for(private()).fit(refused, data())
    assert torch.equal(flat(refused), flat(model()))


class MixesLater(Classifier):
    def training_step(self, batch, batch_idx):
        inputs = batch[0] + batch[0].mean(0) * self.current_epoch
        return F.cross_entropy(self.net(inputs), batch[1])


class Skips(Classifier):
    def training_step(self, batch, batch_idx):
        return None if self.global_step == 3 else super().training_step(batch, batch_idx)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize(("model", "message"), [(MixesLater, "other rows"), (Skips, "returned no loss")])
def test_coupling_that_begins_in_training_voids_its_snapshots_too(model, message):
    model, trainer = model(), trainer_for(langevin())
    with pytest.raises(UnlearningError, match=message):
        trainer.fit(model, loader())
    with pytest.raises(UnlearningError, match=f"No bound covers.*{message}"):
        trainer.unlearn([0])
