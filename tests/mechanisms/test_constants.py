import pytest
import torch
from torch import nn

from lightning_unlearn.mechanisms.constants import constant_entries, held_still


class Words(nn.Embedding):
    pass


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag, Words])
@pytest.mark.parametrize("padding", [0, -2])
def test_the_entries_are_those_that_no_gradient_reaches(kind, padding):
    layer = kind(5, 3, padding_idx=padding)
    layer(torch.arange(5)[None]).sum().backward()
    ((parameter, index),) = constant_entries(nn.Sequential(layer, nn.Linear(3, 2), nn.Embedding(4, 2))).items()
    assert parameter is layer.weight
    assert (parameter.grad == 0).all(dim=1).nonzero().tolist() == [[index]]
    assert not constant_entries(layer.requires_grad_(False))


@pytest.mark.parametrize(
    ("other", "constant"),
    [
        (lambda: nn.Linear(3, 5), False),
        (lambda: nn.Embedding(5, 3), False),
        (lambda: nn.Embedding(5, 3, padding_idx=1), False),
        (lambda: nn.Embedding(5, 3, padding_idx=0), True),
    ],
)
def test_a_tied_row_is_constant_only_if_no_owner_trains_it(other, constant):
    model = nn.ModuleList([nn.Embedding(5, 3, padding_idx=0), other()])
    model[1].weight = model[0].weight
    assert bool(constant_entries(model)) == constant


def test_only_the_constants_are_held_still():
    layer = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, padding_idx=1)
    with held_still(constant_entries(layer)):
        layer.weight.detach().mul_(2)
    assert layer.weight.tolist() == [[2], [1], [2]]
