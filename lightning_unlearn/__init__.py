"""Certified machine unlearning for PyTorch Lightning.

Names are imported on first use, so that the accountant and the certificate need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_unlearn.data.request_files import read_ids as read_ids
    from lightning_unlearn.engine.callback import UnlearningCallback as UnlearningCallback
    from lightning_unlearn.engine.trainer import Trainer as Trainer
    from lightning_unlearn.errors import UnlearningError as UnlearningError
    from lightning_unlearn.methods.certified_removal import CertifiedRemoval as CertifiedRemoval
    from lightning_unlearn.methods.descent_to_delete import DescentToDelete as DescentToDelete
    from lightning_unlearn.methods.ferrari import Ferrari as Ferrari
    from lightning_unlearn.methods.langevin import Langevin as Langevin
    from lightning_unlearn.methods.naive_bayes import NaiveBayes as NaiveBayes
    from lightning_unlearn.methods.nearest_centroid import NearestCentroid as NearestCentroid
    from lightning_unlearn.methods.newton import Newton as Newton
    from lightning_unlearn.methods.noisy_finetune import NoisyFinetune as NoisyFinetune
    from lightning_unlearn.methods.private_training import PrivateTraining as PrivateTraining
    from lightning_unlearn.methods.retrain import Retrain as Retrain
    from lightning_unlearn.methods.ridge import Ridge as Ridge
    from lightning_unlearn.methods.sisa import SISA as SISA
    from lightning_unlearn.modules.linear_probe import LinearProbe as LinearProbe
    from lightning_unlearn.modules.sharded import ShardedModule as ShardedModule
    from lightning_unlearn.modules.unlearnable import UnlearnableModule as UnlearnableModule
    from lightning_unlearn.records.certificate import Certificate as Certificate

_HOMES = {
    "Certificate": "records.certificate",
    "CertifiedRemoval": "methods.certified_removal",
    "DescentToDelete": "methods.descent_to_delete",
    "Ferrari": "methods.ferrari",
    "Langevin": "methods.langevin",
    "LinearProbe": "modules.linear_probe",
    "NaiveBayes": "methods.naive_bayes",
    "NearestCentroid": "methods.nearest_centroid",
    "Newton": "methods.newton",
    "NoisyFinetune": "methods.noisy_finetune",
    "PrivateTraining": "methods.private_training",
    "Retrain": "methods.retrain",
    "Ridge": "methods.ridge",
    "SISA": "methods.sisa",
    "ShardedModule": "modules.sharded",
    "Trainer": "engine.trainer",
    "UnlearnableModule": "modules.unlearnable",
    "UnlearningCallback": "engine.callback",
    "UnlearningError": "errors",
    "read_ids": "data.request_files",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
