"""A forgotten row must leave nothing in the others' features, not even its length through their padding."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LayerFeatures, LinearProbe, Ridge, UnlearningError
from tests.support import fitted


class Text(nn.Module):
    def __init__(self, positions=True, mask=True, causal=False):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places, self.flags = nn.Embedding(50, 16), nn.Embedding(20, 16), (positions, mask, causal)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        (positions, mask, causal), length = self.flags, ids.shape[1]
        tokens = self.words(ids) + positions * self.places(torch.arange(length))
        ahead = torch.ones(length, length, dtype=torch.bool).triu(1) if causal else None
        return self.encoder(tokens, ahead, src_key_padding_mask=ids == 0 if mask else None)


def fit_text(backbone, side):
    """The first half of every batch holds a longest row, and a batch has as many rows as tokens."""
    rows = [(torch.randint(2, 50, (length,)), length % 3) for length in [8, 5, 6, 3, 8, 4, 7, 5] * 3]

    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side=side), torch.tensor(labels)

    features = LayerFeatures(backbone, example=collate(rows[:2])[0])
    fitted(Ridge(), probe := LinearProbe(features, features.num_features, 3), DataLoader(rows, 8, collate_fn=collate))
    return probe.raw_features(collate(rows[:8])[0]), probe.raw_features(collate(rows[3:4])[0])


@pytest.mark.parametrize(("options", "side"), [({}, "left"), ({"mask": False}, "right")])
def test_padding_that_reaches_the_features_is_refused(options, side):
    with pytest.raises(UnlearningError, match="other rows of its batch"):
        fit_text(Text(**options), side)


@pytest.mark.parametrize(("options", "side"), [({}, "right"), ({"positions": False, "causal": True}, "left")])
def test_padding_that_is_kept_out_is_served(options, side):
    together, alone = fit_text(Text(**options), side)
    assert_close(together[3:4], alone, atol=1e-5, rtol=0)


class Shifted(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, rows):
        return (rows + self.shift(rows)).squeeze()


def fit_shifted(shift):
    rows = TensorDataset(torch.randn(32, 6, generator=torch.Generator().manual_seed(0)), torch.arange(32) % 3)
    return fitted(Ridge(), LinearProbe(Shifted(shift), 6, 3), DataLoader(rows, 8))


@pytest.mark.parametrize(
    "shift", [lambda rows: 0.02 * rows.mean(dim=0).flip(0), len, lambda rows: torch.arange(len(rows))[:, None]]
)
def test_a_slight_share_of_the_other_rows_or_their_number_is_refused(shift):
    with pytest.raises(UnlearningError, match="other rows of its batch"):
        fit_shifted(shift)


def test_rounding_that_follows_the_batchs_size_is_not_taken_for_one():
    trainer, model = fit_shifted(lambda rows: 0.002 * len(rows))
    trainer.unlearn([1]).verify(model)


def test_a_backbone_that_is_random_in_eval_mode_is_refused():
    with pytest.raises(ValueError, match="other features each time"):
        LayerFeatures(nn.Sequential(Shifted(torch.randn_like), nn.Linear(6, 4)), {"1": 1}, example=torch.zeros(2, 6))
