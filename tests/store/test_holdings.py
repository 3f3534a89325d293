import pytest
import torch
from torch import nn

from lightning_unlearn import LinearProbe, UnlearningError
from lightning_unlearn.store.checkpoints import STAMP, Stamp, digest_of, left_out
from lightning_unlearn.store.holdings import layout_of
from lightning_unlearn.store.state import Digests


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))


def adapted():
    layer = nn.Linear(2, 2)
    layer.lora_a, layer.lora_b = nn.Parameter(torch.ones(1, 2)), nn.Parameter(torch.ones(2, 1))
    return layer


def probe():
    backbone = nn.Linear(2, 2)
    backbone.register_buffer("positions", torch.arange(2), persistent=False)
    return LinearProbe(backbone, 2, 2, expansion=2)


def stamped(model, *prefixes):
    """A checkpoint of some tensors, whose stamp has the true digests of all others. Returns the names of the first."""
    checkpoint = {"state_dict": {k: v for k, v in model.state_dict().items() if k.startswith(prefixes)}}
    Stamp("0" * 32, 1, "lineage").mark(checkpoint, Digests.of(model))
    torch.save(checkpoint, "model.ckpt")
    return list(checkpoint["state_dict"])


@pytest.mark.parametrize(
    ("make", "held"),
    [
        (network, ()),
        (network, ("2.bias",)),
        (network, ("0.weight",)),
        (network, ("1.running", "1.num")),
        (adapted, ("bias",)),
        (probe, ("backbone.",)),
        (probe, ("head.spread",)),
    ],
)
def test_a_stamp_cannot_stand_in_for_the_trained_weights(make, held):
    stamped(make(), *held)
    with pytest.raises(UnlearningError, match=r"model\.ckpt does not hold the trained weights"):
        digest_of("model.ckpt")


@pytest.mark.parametrize(
    ("make", "held"),
    [(network, ("2.",)), (network, ("0.bias", "1.bias", "2.bias")), (adapted, ("lora",)), (probe, ("head.",))],
)
def test_frozen_tensors_may_be_left_out(make, held):
    names = stamped(model := make(), *held)
    assert digest_of("model.ckpt") == digest_of("model.ckpt", layout_of(names)) == digest_of(model)
    assert left_out("model.ckpt") == sorted(Digests.of(model).each.keys() - names)


def test_a_layout_tells_a_trained_layer_from_a_frozen_one():
    stamped(model := network(), "2.")
    with pytest.raises(UnlearningError, match=r"lacks '0\.bias'"):
        digest_of("model.ckpt", layout_of(model.state_dict()))


@pytest.mark.parametrize(("make", "clean"), [(probe, "head."), (adapted, "lora")])
def test_a_checkpoint_may_hold_more_than_the_clean_one(make, clean):
    layout = layout_of(stamped(model := make(), clean))
    stamped(model, "")
    assert digest_of("model.ckpt", layout) == digest_of(model)


@pytest.mark.parametrize("content", [{"state_dict": None}, {STAMP: 1}, {STAMP: {"absent": ["a"]}}, {1: 2}])
def test_a_malformed_checkpoint_is_refused(content):
    torch.save(content, "model.ckpt")
    with pytest.raises(UnlearningError, match="wrong form"):
        digest_of("model.ckpt")
