"""Certified machine unlearning for PyTorch Lightning.

Names are imported on first use, so that the accountant and the certificate need no torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from lightning_unlearn import records
from lightning_unlearn._old_paths import OldPaths
from lightning_unlearn._version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_unlearn.data.request_files import read_ids as read_ids
    from lightning_unlearn.data.stream import Stream as Stream
    from lightning_unlearn.engine.callback import UnlearningCallback as UnlearningCallback
    from lightning_unlearn.engine.trainer import Trainer as Trainer
    from lightning_unlearn.errors import UnlearningError as UnlearningError
    from lightning_unlearn.methods.anchored.noisy_finetune import NoisyFinetune as NoisyFinetune
    from lightning_unlearn.methods.anchored.retrain import Retrain as Retrain
    from lightning_unlearn.methods.ferrari.method import Ferrari as Ferrari
    from lightning_unlearn.methods.heads.certified_removal import CertifiedRemoval as CertifiedRemoval
    from lightning_unlearn.methods.heads.descent_to_delete import DescentToDelete as DescentToDelete
    from lightning_unlearn.methods.heads.naive_bayes import NaiveBayes as NaiveBayes
    from lightning_unlearn.methods.heads.nearest_centroid import NearestCentroid as NearestCentroid
    from lightning_unlearn.methods.heads.newton import Newton as Newton
    from lightning_unlearn.methods.heads.ridge import Ridge as Ridge
    from lightning_unlearn.methods.langevin import Langevin as Langevin
    from lightning_unlearn.methods.private.private_training import PrivateTraining as PrivateTraining
    from lightning_unlearn.methods.sharded.merged import MergedShards as MergedShards
    from lightning_unlearn.methods.sharded.sisa import SISA as SISA
    from lightning_unlearn.modules.layer_features.module import LayerFeatures as LayerFeatures
    from lightning_unlearn.modules.linear_probe import LinearProbe as LinearProbe
    from lightning_unlearn.modules.sharded import ShardedModule as ShardedModule
    from lightning_unlearn.modules.unlearnable import UnlearnableModule as UnlearnableModule
    from lightning_unlearn.records.certificate import Certificate as Certificate
    from lightning_unlearn.records.queue import RequestQueue as RequestQueue
    from lightning_unlearn.releases.folder import export as export
    from lightning_unlearn.releases.folder import verify_export as verify_export

_HOMES = {
    "Certificate": "records.certificate",
    "CertifiedRemoval": "methods.heads.certified_removal",
    "DescentToDelete": "methods.heads.descent_to_delete",
    "Ferrari": "methods.ferrari.method",
    "Langevin": "methods.langevin",
    "LayerFeatures": "modules.layer_features.module",
    "LinearProbe": "modules.linear_probe",
    "MergedShards": "methods.sharded.merged",
    "NaiveBayes": "methods.heads.naive_bayes",
    "NearestCentroid": "methods.heads.nearest_centroid",
    "Newton": "methods.heads.newton",
    "NoisyFinetune": "methods.anchored.noisy_finetune",
    "PrivateTraining": "methods.private.private_training",
    "RequestQueue": "records.queue",
    "Retrain": "methods.anchored.retrain",
    "Ridge": "methods.heads.ridge",
    "SISA": "methods.sharded.sisa",
    "ShardedModule": "modules.sharded",
    "Stream": "data.stream",
    "Trainer": "engine.trainer",
    "UnlearnableModule": "modules.unlearnable",
    "UnlearningCallback": "engine.callback",
    "UnlearningError": "errors",
    "export": "releases.folder",
    "read_ids": "data.request_files",
    "verify_export": "releases.folder",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _digest_model(model: Any, layout: str | None) -> str:
    from lightning_unlearn.store.checkpoints import digest_of

    return digest_of(model, layout)


records.digest_model = _digest_model
sys.meta_path.append(OldPaths())
if "torch" in sys.modules:  # so that `torch.load` reads every clean checkpoint
    importlib.import_module(f"{__name__}.store")
