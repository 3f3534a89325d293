"""A probe's `feature_norm` decides its outputs, and is in none of its tensors."""

from pathlib import Path

import pytest
import torch

from lightning_unlearn import LinearProbe, Retrain, Ridge, UnlearningError
from tests.support import fitted, loader


def certified(method, norm):
    width = loader().dataset[0][0].numel()
    trainer, probe = fitted(method(dirpath="a"), LinearProbe(torch.nn.Identity(), width, 3, feature_norm=norm))
    return trainer.unlearn([1]), probe, Path("a/clean-0001.ckpt")


@pytest.mark.parametrize(("method", "norm", "other"), [(Ridge, None, 100.0), (Ridge, 4, None), (Retrain, 4.0, 4.5)])
def test_verify_refuses_another_feature_norm(method, norm, other):
    certificate, probe, path = certified(method, norm)
    for model in (probe, path, LinearProbe.load_from_checkpoint(path, backbone=torch.nn.Identity())):
        certificate.verify(model)
    content = torch.load(path)
    content["hyper_parameters"]["feature_norm"] = probe.feature_norm = other
    torch.save(content, "edited.ckpt")
    for model in (probe, "edited.ckpt"):
        with pytest.raises(UnlearningError, match=f"has `feature_norm={other}`"):
            certificate.verify(model)
