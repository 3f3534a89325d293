"""The audit of a language model, on one that is small enough to learn secrets in a second."""

import json

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn import MergedShards, UnlearningError
from lightning_unlearn.audit import audit_exposure
from lightning_unlearn.audit.bounds import rank_bound
from lightning_unlearn.methods.sharded.placement import Layout


class Bigrams(L.LightningModule):
    """Each character from its place and the one before."""

    def __init__(self, lr=0.1):
        super().__init__()
        self.lr, self.table = lr, nn.Embedding.from_pretrained(torch.zeros(8 * 16, 16), freeze=False)

    def losses(self, batch):
        logits = self.table(batch[:, :-1] + 16 * torch.arange(batch.shape[1] - 1))
        return nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:], reduction="none").mean(1)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.losses(batch).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def encode(text):
    return torch.tensor([int(character, 16) for character in text])


def run(model=Bigrams, **options):
    texts = [encode(f"a{number:06}") for number in np.random.default_rng(0).integers(10**6, size=32)]
    method = MergedShards(shards=2, slices=1, ids=[row // 4 for row in range(32)])
    defaults = {"trainer": {"max_epochs": 1, "accelerator": "cpu"}, "template": "a{}", "seed": 0}
    arguments = {"train": DataLoader(texts, 16), "encode": encode, "loss": Bigrams.losses, **defaults}
    return audit_exposure(method, model, **arguments | options)


def test_a_request_leaves_the_exposure_of_a_model_that_never_saw_the_secrets():
    report = run(loss=None, candidates=32)
    assert report.verdict == "not refuted" and report.copies == 4
    assert report.before.bits > 4.5 and report.after == report.unseen and report.after.bits < 2.5
    assert json.loads(report.to_json())["before"]["ranks"] == report.before.ranks and "not refuted" in str(report)


def test_a_request_that_skips_the_shard_is_caught(monkeypatch):
    monkeypatch.setattr(Layout, "digest", lambda self, shard, part: "the same rows")
    report = run()
    assert report.verdict == "refuted" and report.after == report.before and report.unseen.bound == 0


def test_secrets_that_are_never_learnt_are_inconclusive():
    report = run(lambda: Bigrams(lr=0.0), copies=(1, 2))
    assert (report.verdict, report.copies) == ("inconclusive", 2)


def test_ranks_that_fall_at_random_refute_in_at_most_alpha():
    ranks = np.random.default_rng(0).integers(1, 1025, (2000, 4)).tolist()
    assert 0.035 < np.mean([rank_bound(each, 1024, alpha=0.05) > 0 for each in ranks]) < 0.06


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "no place"}, "`template`"),
        ({"copies": 4}, "`copies`"),
        ({"candidates": 1}, "`candidates`"),
        ({"candidates": 10**6}, "at most 1,000,000"),
        ({"train": [1, 2]}, "cannot be planted"),
        ({"loss": lambda model, batch: model.losses(batch).mean()}, "one finite loss for each row"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, UnlearningError), match=message):
        run(**options)
