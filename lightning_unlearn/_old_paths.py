"""The module paths of release 0.1, which programs, configs and pickles name. Each leads to today's module."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_KEPT_THEIR_NAMES = {  # from an old package and a family, to the modules that went from one to the other
    ("engine", "anchored"): "anchors coverage noisy_steps training",
    ("engine", "ferrari"): "sample",
    ("engine", "heads"): "feature_pass",
    ("engine", "private"): "row_probe",
    ("data", "anchored"): "batches",
    ("data", "heads"): "collating",
    ("data", "private"): "poisson",
    ("mechanisms", "anchored"): "noisy_descent",
    ("mechanisms", "ferrari"): "scores sensitivity",
    ("mechanisms", "heads"): "curvature objectives solvers summaries",
    ("mechanisms", "private"): "private_gradient row_checks row_gradients",
    ("methods", "anchored"): "noisy_finetune retrain",
    (
        "methods",
        "heads",
    ): "certified_removal descent_to_delete langevin_convex naive_bayes nearest_centroid newton ridge",
    ("methods", "private"): "langevin_network private_training",
    ("methods", "sharded"): "sisa",
    ("store", "heads"): "features row_index",
    ("store", "sharded"): "stages",
}
MOVED = {
    f"{package}.{name}": f"methods.{family}.{name}"
    for (package, family), names in _KEPT_THEIR_NAMES.items()
    for name in names.split()
} | {
    "data.seeded": "methods.sharded.batches",
    "data.shards": "methods.sharded.placement",
    "engine.anchored": "methods.anchored.base",
    "engine.chain_store": "methods.private.chain",
    "engine.chain_walk": "methods.private.walk",
    "engine.descent_method": "methods.private.descent",
    "engine.feature_task": "methods.ferrari.task",
    "engine.head_method": "methods.heads.base",
    "engine.head_store": "methods.heads.store",
    "engine.head_task": "methods.heads.task",
    "engine.private_checks": "methods.private.checks",
    "engine.private_method": "methods.private.base",
    "engine.private_steps": "methods.private.steps",
    "engine.snapshot": "store.state",
    "engine.solved_head": "methods.heads.solved",
    "engine.stage_recipe": "methods.sharded.recipe",
    "engine.stage_replay": "methods.sharded.replay",
    "engine.stage_trainer": "methods.sharded.trainer",
    "engine.summed_head": "methods.heads.summed",
    "methods.langevin_options": "mechanisms.langevin_options",
    "store.tensors": "store.state",
}
_ROOT = "lightning_unlearn."


class OldPaths:
    """A finder and loader for `sys.meta_path`. Both paths give one module, so a patch of either reaches the other."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own blank module will do, since it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ROOT + MOVED[module.__name__.removeprefix(_ROOT)])
