"""How a certificate names the user's old checkpoints, whose names may hold figures of the old model."""

import re

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._namespaces import either
from lightning_unlearn.engine.run import Run
from lightning_unlearn.store.checkpoints import index_of

_NUMBER = r"(?:(?<![^\W_])-)?(?:\d+(?:[.,]\d+)?(?:e[-+]?\d+)?|(?<![a-z])(?:nan|inf)(?![a-z]))"
_METRIC = re.compile(rf"(?<==)(?<!epoch=)(?<!step=){_NUMBER}|(?:(?<![^\W_])-)?\d+[.,]\d+(?:e[-+]?\d+)?")
_USUAL = re.compile(r"epoch=\d+-step=\d+(-v\d+)?\.ckpt")
_COUNTED = re.compile(r"(trained-|hpc_ckpt_)\d+\.ckpt")  # numbered by requests and by signals


def steers_by_metrics(trainer: Trainer) -> bool:
    """Whether a metric may decide which checkpoints are kept, what they are called, or when training ends."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, either(ModelCheckpoint)):
            fields = set(re.findall(r"\{([^:}]*)", callback.filename or "")) - {"epoch", "step"}
            if callback.monitor or fields:
                return True
    return trainer.should_stop or any(isinstance(callback, either(EarlyStopping)) for callback in callbacks_of(trainer))


def leftover_name(run: Run, path: str) -> str:
    """A checkpoint's relative path, as the certificate gives it."""
    facts, steered = run.history.facts, run.history.facts.steered
    if not facts.watched and _USUAL.fullmatch(path.rpartition("/")[2]):  # the file names the callbacks that wrote it
        index = index_of(run.lineage.folder / path)
        steered = b"'monitor': '" in index or b"'monitor': None" not in index
    return without_figures(path, steered)


def without_figures(path: str, steered: bool) -> str:
    """A glob pattern for the path, with `*` for each figure. After a `steered` training, epochs and steps are too.

    >>> without_figures("../version_3/epoch=4-val_loss=0.1234.ckpt", steered=False)
    '../version_3/epoch=4-val_loss=*.ckpt'
    >>> without_figures("../version_3/epoch=4-val/acc=93.ckpt", steered=True)
    '../version_3/epoch=*-val/acc=*.ckpt'
    """
    *folders, name = _METRIC.sub("*", path).split("/")
    if steered and not _COUNTED.fullmatch(name):
        folders, name = [re.sub(rf"(?<==){_NUMBER}", "*", part) for part in folders], re.sub(_NUMBER, "*", name)
    return "/".join([*folders, name])
