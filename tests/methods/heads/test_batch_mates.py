"""A forgotten row must leave nothing in the others' features, not even its length through their padding."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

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


def marked_rows():
    """The last feature is 0 in all but row 26."""
    inputs = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
    inputs[:, -1] = torch.arange(48) == 26
    return TensorDataset(inputs, torch.arange(48) % 3)


def test_mixup_with_a_generator_of_its_own_gets_one_row_at_a_time():
    def mixup(rows, generator=np.random.default_rng(0)):  # noqa: B008
        (inputs, labels), share = default_collate(rows), generator.uniform(0.6, 1)
        return share * inputs + (1 - share) * inputs.roll(1, 0), labels

    trainer, model = fitted(Ridge(), LinearProbe(nn.Identity(), 6, 3), DataLoader(marked_rows(), 8, collate_fn=mixup))
    assert model.head.weight[:, 5].any()
    trainer.unlearn([26])
    assert not model.head.weight[:, 5].any()


class RunningMean(nn.Module):
    mean = 0

    def forward(self, rows):
        self.mean = 0.9 * self.mean + 0.1 * rows.mean(dim=0)
        return rows - self.mean


def test_a_backbone_that_remembers_earlier_batches_is_refused():
    with pytest.raises(UnlearningError, match="or of earlier ones"):
        fitted(Ridge(), LinearProbe(RunningMean(), 6, 3), DataLoader(marked_rows(), 8))


def test_the_batch_of_a_rare_long_row_is_checked():
    def padded(batch):
        texts, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(texts, batch_first=True).mT, torch.stack(labels)

    rows = [(row.expand(40 if row[-1] else 4, -1), label) for row, label in marked_rows()]
    with pytest.raises(UnlearningError, match="other rows of its batch"):
        fitted(Ridge(), LinearProbe(nn.AdaptiveAvgPool1d(1), 6, 3), DataLoader(rows, 8, collate_fn=padded))
